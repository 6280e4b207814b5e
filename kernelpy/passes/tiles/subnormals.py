"""Keeps the subnormals of a bf16 product on a CPU, whose instructions for such products flush them."""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Value, const
from kernelpy.ir.tiles import Dot
from kernelpy.ir.types import f32, i32, u16
from kernelpy.passes.tiles.indices import Index

_LEAST_EXPONENTS = 2 * (127 + 7) - 126  # biased, of two bf16 whose product's last bit is still a normal f32


class SubnormalGuard:
    """Tracks the least magnitude in each factor, other than zero."""

    def __init__(self, b: Builder, dot: Dot) -> None:
        self.b, self.factors = b, dot.factors
        self.least = {factor: b.declare("least", const(u16, u16.max)) for factor in dot.factors}

    def note(self, factor: Value, bits: Value) -> None:
        b, least = self.b, self.least[factor]
        below = b.emit(ops.SUB, b.emit(ops.AND, bits, 0x7FFF), 1)  # a zero wraps to the greatest
        b.write(least, b.emit(ops.MIN, b.read(least), below))

    def may_meet_one(self) -> Value:
        """Whether an element noted so far, or a sum of their products, could be subnormal."""
        b = self.b
        sizes = (b.emit(ops.GROUP_MIN, b.read(self.least[factor])) for factor in self.factors)
        left, right = (Index(b, b.cast(size, i32)) // (1 << 7) for size in sizes)
        return b.emit(ops.OR, left.min(right) < 1, left + right < _LEAST_EXPONENTS)


def multiply_add_pairs(b: Builder, left: Value, right: Value, total: Value) -> Value:
    """Adds the products of the bf16 in two words, by FMAs, which flush nothing."""
    for op, operand in ((ops.SHL_WRAPPING, 16), (ops.AND, -1 << 16)):
        x, y = (b.emit(ops.BITCAST, b.emit(op, word, operand), dtype=f32) for word in (left, right))
        total = b.emit(ops.FMA, x, y, total)
    return total
