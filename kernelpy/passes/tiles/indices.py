"""Index arithmetic that reads as arithmetic."""

from __future__ import annotations

from collections.abc import Callable

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Instr, Value
from kernelpy.ir.types import i64, u32


def _operator(op: ops.Op) -> Callable[[Index, Index | int], Index]:
    return lambda x, y: Index(x.b, x.b.emit(op, x.value, y.value if isinstance(y, Index) else y))


class Index:
    """An integer whose operators emit instructions."""

    def __init__(self, b: Builder, value: Value) -> None:
        self.b = b
        self.value = value

    __sub__ = _operator(ops.SUB)
    __mul__ = _operator(ops.MUL)
    __floordiv__ = _operator(ops.FLOORDIV)
    __mod__ = _operator(ops.MOD)
    __and__ = _operator(ops.AND)
    __xor__ = _operator(ops.XOR)
    min = _operator(ops.MIN)
    max = _operator(ops.MAX)

    def __add__(self, other: Index | int) -> Index:
        """A constant stays the last term, so that neighbouring accesses share the rest."""
        total = self.value
        if isinstance(other, Index) and isinstance(total, Instr) and total.op is ops.ADD:
            rest, last = total.args
            if isinstance(last, Const):
                return Index(self.b, rest) + other + last.value  # type: ignore[no-any-return]
        return _operator(ops.ADD)(self, other)

    @property
    def wide(self) -> Index:
        """In 64 bits, which on a CPU makes the whole offset so. LLVM can then step a pointer, as no sum wraps."""
        return Index(self.b, self.b.cast(self.value, i64))

    @property
    def unsigned(self) -> Index:
        """As a u32, which a power of two divides by a shift."""
        return Index(self.b, self.b.cast(self.value, u32))

    def ceil_div(self, step: int) -> Index:
        return (self + (step - 1)) // step

    def round_up(self, step: int) -> Index:
        return self.ceil_div(step) * step

    def __lt__(self, other: Index | int) -> Value:
        return _operator(ops.LT)(self, other).value

    def equals(self, other: Index | int) -> Value:
        return _operator(ops.EQ)(self, other).value


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
