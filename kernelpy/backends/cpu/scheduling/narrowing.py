"""Does integer arithmetic in 16 bits where that gives the same result, which doubles the lanes of each instruction.

    u8((i32(a) + 2 * i32(b) + i32(c)) >> 2)   ->   u8((u16(a) + 2 * u16(b) + u16(c)) >> 2)

The low bits of a sum or a product depend only on the low bits of its operands. Other ops need the whole of theirs to
fit.
"""

from __future__ import annotations

from kernelpy.analysis.ranges import Ranges
from kernelpy.analysis.slopes import Slopes
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import DType, bool_, i16, u16

_MODULAR = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.AND, ops.OR, ops.XOR, ops.NOT)
_ON_WHOLE_VALUES = (ops.MIN, ops.MAX, ops.LT, ops.LE, ops.EQ, ops.NE, ops.ABS)
_SHIFTS = (ops.SHL_WRAPPING, ops.SHR_WRAPPING)


def narrow_integers(program: Program, slopes: Slopes) -> Program:
    return _Narrow(program, slopes).run()


def is_narrow_load(instr: Instr) -> bool:
    return instr.op is ops.LOAD and instr.dtype.is_integer and instr.dtype.bits <= 16


class _Narrow(Rewriter):
    def __init__(self, program: Program, slopes: Slopes) -> None:
        super().__init__(program)
        self.slopes, self.ranges = slopes, Ranges(program)
        self.low_bits: dict[Value, Value] = {}  # of an old value, in either 16-bit type

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        self.ranges.define(instr)
        is_candidate = instr.op.effect is Effect.NONE and instr in self.slopes and instr.args[-1].dtype.kind in "biu"
        narrow = self.narrowed(instr, args) if is_candidate and instr.dtype.kind in "biu" else None
        if narrow is None:
            return super().instr(instr, args)
        if instr.dtype is bool_:
            return narrow
        if instr.dtype.bits <= 16:
            return self.b.cast(narrow, instr.dtype)
        self.low_bits[instr] = narrow
        dtype = self.fitting(instr)
        return self.b.cast(self.b.cast(narrow, dtype), instr.dtype) if dtype else super().instr(instr, args)

    def narrowed(self, instr: Instr, args: tuple[Value, ...]) -> Value | None:
        b, op, old = self.b, instr.op, instr.args
        if op is ops.CAST:
            if instr.dtype is bool_:
                return None
            return b.cast(args[0], u16) if old[0].dtype.bits <= 16 < instr.dtype.bits else self.low_bits.get(old[0])
        numbers = old[1:] if op is ops.SELECT else old
        if numbers[0].dtype.bits <= 16 or not all(x in self.low_bits or x not in self.slopes for x in numbers):
            return None
        dtype = self.type_for(instr)
        if dtype is None:
            return None
        narrow = [b.cast(self.low_bits.get(x) or self.value(x), dtype) for x in numbers]
        return b.emit(op, *args[: len(old) - len(numbers)], *narrow)

    def type_for(self, instr: Instr) -> DType | None:
        op, last = instr.op, instr.args[-1]
        if op in _MODULAR or op is ops.SELECT:
            return u16
        if op in _SHIFTS and isinstance(last, Const) and 0 <= last.value < 16:
            return u16 if op is ops.SHL_WRAPPING else self.fitting(instr.args[0])
        if op is ops.FLOORDIV and isinstance(last, Const) and last.value > 0:
            return self.fitting(*instr.args)
        return self.fitting(*instr.args, instr) if op in _ON_WHOLE_VALUES else None

    def fitting(self, *values: Value) -> DType | None:
        ends = [end for value in values for end in self.ranges.interval(value)]
        return next((dtype for dtype in (u16, i16) if dtype.min <= min(ends) and max(ends) <= dtype.max), None)
