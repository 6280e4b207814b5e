"""The peephole rules of `simplify`: cheaper ways to get exactly the value of one instruction.

i % 8  ->  i & 7        (i + 1) + 2  ->  i + 3        wrap(i, n)  ->  i, if `i` is never negative
"""

from __future__ import annotations

from collections.abc import Callable

from kernelpy.analysis.ranges import Ranges
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Instr, Value, const, is_const
from kernelpy.ir.ops import Op, Rule
from kernelpy.ir.types import DType, bool_

_COMMUTATIVE = (ops.ADD, ops.MUL, ops.AND, ops.OR, ops.XOR, ops.MIN, ops.MAX, ops.EQ, ops.NE)
_ZERO_CHANGES_NOTHING = (ops.ADD, ops.SUB, ops.OR, ops.XOR, ops.SHL, ops.SHR, ops.SHL_WRAPPING, ops.SHR_WRAPPING)
_WRAPPING = {ops.SHL: ops.SHL_WRAPPING, ops.SHR: ops.SHR_WRAPPING}


def rewrite(b: Builder, ranges: Ranges, op: Op, args: tuple[Value, ...], dtype: DType) -> Value | None:
    """A simpler value that equals `op(*args)`, or None."""
    if op is ops.SELECT:
        return _select(b, *args)
    if op is ops.CAST:
        return _cast(b, args[0], dtype)
    if op is ops.NOT or op is ops.BITCAST:
        inner = _operand_of(args[0], op)
        return inner if inner is not None and inner.dtype is dtype else None
    if op.arity != 2 or args[0].dtype.kind not in "biu":
        return None
    x, y = args
    if isinstance(x, Const) and op in _COMMUTATIVE:
        return b.emit(op, y, x)
    if x.dtype is bool_:
        return _logic(b, op, x, y)
    if op.rule is Rule.TEST:
        result = ranges.compare(op, x, y)
        is_bound = op is ops.IN_RANGE or (op is ops.LT and bool(x.shape))
        if result is None and is_bound and _guards(ranges, x, lambda index: ranges.compare(op, index, y)):
            assert isinstance(x, Instr)
            return b.emit(ops.OR, x.args[0], b.emit(op, x.args[2], y))
        return None if result is None else const(bool_, result)
    return (_with_constant(b, op, x, y.value) if isinstance(y, Const) else None) or _by_range(b, ranges, op, x, y)


def _guards(ranges: Ranges, value: Value, holds: Callable[[Value], bool | None]) -> bool:
    """Whether it is `where(is_inside, index, 0)`, or like it, with a condition that proves this of the index."""
    if not isinstance(value, Instr) or value.op is not ops.SELECT:
        return False
    condition, index, otherwise = value.args
    if not isinstance(otherwise, Const) or otherwise.value < 0:
        return False
    with ranges.scope():
        ranges.assume(condition, True)
        return bool(holds(index))


def where_it_fails(test: Value, detail: Value) -> Value:
    """What a check's detail is if `is_inside | ...` is false. The check then keeps no `where(is_inside, ...)` alive."""
    is_inside = _operand_of(test, ops.OR)
    is_guarded = isinstance(detail, Instr) and is_inside is not None and _operand_of(detail, ops.SELECT) is is_inside
    return detail.args[2] if isinstance(detail, Instr) and is_guarded else detail


def _operand_of(value: Value, op: Op) -> Value | None:
    return value.args[0] if isinstance(value, Instr) and value.op is op else None


def _select(b: Builder, condition: Value, x: Value, y: Value) -> Value | None:
    if isinstance(condition, Const) or x is y:
        return y if is_const(condition, False) else x
    # Only one arm of an inner select on the same condition can be reached.
    if isinstance(x, Instr) and _operand_of(x, ops.SELECT) is condition:
        return b.emit(ops.SELECT, condition, x.args[1], y)
    if isinstance(y, Instr) and _operand_of(y, ops.SELECT) is condition:
        return b.emit(ops.SELECT, condition, x, y.args[2])
    if x.dtype is bool_:
        if y is condition or is_const(y, False):
            return b.emit(ops.AND, condition, x)
        if x is condition or is_const(x, True):
            return b.emit(ops.OR, condition, y)
    return None


def _cast(b: Builder, x: Value, dtype: DType) -> Value | None:
    inner = _operand_of(x, ops.CAST)
    all_integers = inner is not None and all(t.is_integer for t in (inner.dtype, x.dtype, dtype))
    return b.cast(inner, dtype) if inner is not None and all_integers and dtype.bits <= x.dtype.bits else None


def _logic(b: Builder, op: Op, x: Value, y: Value) -> Value | None:
    if op in (ops.AND, ops.OR) and x is y:
        return x
    if not isinstance(y, Const):
        return None
    if op in (ops.AND, ops.OR):
        return x if y.value == (op is ops.AND) else y
    return x if y.value == (op is ops.EQ) else b.emit(ops.NOT, x)


def _with_constant(b: Builder, op: Op, x: Value, n: int) -> Value | None:
    if (n == 0 and op in _ZERO_CHANGES_NOTHING) or (n == 1 and op in (ops.MUL, ops.FLOORDIV, ops.QUOT)):
        return x
    if n == 0 and op in (ops.MUL, ops.AND, ops.FLOORDIV, ops.MOD):
        return const(x.dtype, 0)
    if n > 0 and n & (n - 1) == 0:
        if op is ops.FLOORDIV:
            return b.emit(ops.SHR_WRAPPING, x, n.bit_length() - 1)
        if op is ops.MOD:
            return b.emit(ops.AND, x, n - 1)
    if op in (ops.ADD, ops.SUB) and isinstance(x, Instr) and x.op in (ops.ADD, ops.SUB):
        base, step = x.args
        if isinstance(step, Const):
            total = (step.value if x.op is ops.ADD else -step.value) + (n if op is ops.ADD else -n)
            if abs(total) <= x.dtype.max:
                return b.emit(ops.ADD if total > 0 else ops.SUB, base, abs(total))
    return None


def _by_range(b: Builder, ranges: Ranges, op: Op, x: Value, y: Value) -> Value | None:
    if op is ops.WRAP:
        low, high = ranges.interval(x)
        if low >= 0 or _guards(ranges, x, lambda index: ranges.interval(index)[0] >= 0):
            return x
        return b.emit(ops.ADD, y, x) if high < 0 else None
    if op in _WRAPPING:
        low, high = ranges.interval(y)
        if op is ops.SHR and low >= x.dtype.bits:
            return b.emit(ops.SHR_WRAPPING, x, x.dtype.bits - 1) if x.dtype.kind == "i" else const(x.dtype, 0)
        return b.emit(_WRAPPING[op], x, y) if low >= 0 and high < x.dtype.bits else None
    if op in (ops.MIN, ops.MAX):
        for low_value, high_value in ((x, y), (y, x)):
            if ranges.at_most(low_value, high_value, 0):
                return low_value if op is ops.MIN else high_value
    return None
