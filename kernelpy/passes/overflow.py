"""Emits the checks that an integer operation gives Python's value. They have no branches, so they work on tiles too."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.analysis.widths import DIVISIONS, Limits
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Message, Value
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, f32

_SHOWN = {
    ops.ADD: "{} + {}",
    ops.SUB: "{} - {}",
    ops.MUL: "{} * {}",
    ops.FLOORDIV: "{} // {}",
    ops.SHL: "{} << {}",
    ops.POW: "{} ** {}",
    ops.NEG: "-({})",
    ops.ABS: "abs({})",
}


def overflow_hint(dtype: DType) -> str:
    wider = " Cast to kp.i64 for more room." * (dtype.bits < 64)
    return f"This Python integer has {dtype.bits} bits.{wider} To wrap, as a hash does, cast first: kp.u32(i)."


def check_result(b: Builder, op: Op, args: Sequence[Value], result: Value, limits: Limits) -> None:
    message = Message(f"{_SHOWN[op]} is too large. {overflow_hint(result.dtype)}", OverflowError)
    b.emit(ops.CHECK, _is_exact(b, op, args, result, limits), *args, target=message)


def check_domain(b: Builder, op: Op, right: Value) -> None:
    """Raises where Python would, or where its result would be no integer.

    The message leaves out the left operand, which in an atomic update is not known yet.
    """
    if op in DIVISIONS:
        b.emit(ops.CHECK, b.emit(ops.NE, right, 0), target=Message("an integer is divided by zero", ZeroDivisionError))
        return
    text = "a power of {} is not an integer. Make the base a float." if op is ops.POW else "a shift by {} is negative"
    b.emit(ops.CHECK, b.emit(ops.LE, 0, right), right, target=Message(text, ValueError))


def _is_exact(b: Builder, op: Op, args: Sequence[Value], result: Value, limits: Limits) -> Value:
    x, y, dtype = args[0], args[-1], result.dtype
    if op in (ops.ADD, ops.SUB):
        # `x + y <= most` is tested as `x <= most - max(y, 0)`, which cannot wrap, and folds if `y` is a constant.
        undo, (lowering, raising) = (ops.SUB, (ops.MIN, ops.MAX)) if op is ops.ADD else (ops.ADD, (ops.MAX, ops.MIN))
        tests = []
        if limits.least is not None:
            tests.append(b.emit(ops.LE, b.emit(undo, limits.least, b.emit(lowering, y, 0)), x))
        if limits.most is not None:
            tests.append(b.emit(ops.LE, x, b.emit(undo, limits.most, b.emit(raising, y, 0))))
        return b.all_of(tests)
    if op in (ops.NEG, ops.ABS):
        return b.emit(ops.NE, x, dtype.min)
    if op is ops.FLOORDIV:
        return b.emit(ops.OR, b.emit(ops.NE, x, dtype.min), b.emit(ops.NE, y, -1))
    if op is ops.SHL:
        return b.emit(ops.EQ, b.emit(ops.SHR, result, y), x)
    return _is_exact_product(b, op, x, y, result)


def _is_exact_product(b: Builder, op: Op, x: Value, y: Value, result: Value) -> Value:
    """An estimate in f32 catches an overflow of more than one bit. An overflow of one bit flips the result's sign."""
    size, count = (b.emit(ops.ABS, b.cast(operand, f32)) for operand in (x, y))
    if op is ops.MUL:
        rough = b.emit(ops.MUL, size, count)
        is_short = b.emit(ops.LT, rough, 1.5 * 2.0 ** (result.dtype.bits - 1))
        is_negative = b.emit(ops.LT, b.emit(ops.XOR, x, y), 0)
    else:
        bits = b.emit(ops.MUL, b.emit(ops.LOG2, b.emit(ops.MAX, size, 1)), b.cast(y, f32))
        is_short = b.emit(ops.LT, bits, result.dtype.bits - 0.5)
        is_negative = b.emit(ops.AND, b.emit(ops.LT, x, 0), b.emit(ops.NE, b.emit(ops.AND, y, 1), 0))
    has_its_sign = b.emit(ops.OR, b.emit(ops.EQ, b.emit(ops.LT, result, 0), is_negative), b.emit(ops.EQ, result, 0))
    return b.emit(ops.AND, is_short, has_its_sign)
