"""Skips a mask by position wherever it lets the whole tile through, as a causal mask does for most tiles of keys.

y = select(first + rows >= start + columns, x, -inf)   ->   y = x
                                                            if not first >= start + last column: y = select(...)
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Instr, Program, Value, const
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.passes.dead_code import remove_dead_code

_MIN_ELEMENTS = 4096  # of a tile that is worth a branch
_MAX_DEPTH = 8


class _Span(NamedTuple):
    """Each element of a tile of integers is `base` plus a number from `low` to `high`, with wrapping."""

    base: Value
    low: int
    high: int


def skip_open_masks(program: Program) -> Program:
    return remove_dead_code(_SkipMasks(program).run())


class _SkipMasks(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.SELECT or not args[0].shape or math.prod(instr.shape) < _MIN_ELEMENTS:
            return super().instr(instr, args)
        b, bounds = self.b, _Bounds(self.b)
        if (is_open := bounds.holds_everywhere(args[0], _MAX_DEPTH)) is None:
            return super().instr(instr, args)
        chosen = b.declare(instr.name, args[1], instr.shape)
        with b.when(b.emit(ops.NOT, is_open)):
            b.write(chosen, b.emit(ops.SELECT, Hoister(self.program, b, bounds.parts).value(args[0]), *args[1:]))
        return b.read(chosen)


class _Bounds:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.parts: set[Value] = set()  # of the mask, which only the branch needs

    def holds_everywhere(self, mask: Value, depth: int) -> Value | None:
        """A single condition that implies every element of the mask."""
        if not mask.shape:
            return mask
        if not isinstance(mask, Instr) or not depth:
            return None
        self.parts.add(mask)
        if mask.op is ops.AND:
            left, right = (self.holds_everywhere(part, depth - 1) for part in mask.args)
            return self.b.all_of([left, right]) if left and right else None
        if mask.op not in (ops.LT, ops.LE) or mask.args[0].dtype.kind != "i":
            return None
        lower, upper = (self.span(side, depth) for side in mask.args)
        if not (lower and upper):
            return None
        ends = self.b.emit(ops.ADD, lower.base, lower.high), self.b.emit(ops.ADD, upper.base, upper.low)
        return self.b.all_of([*self.cannot_wrap(lower), *self.cannot_wrap(upper), self.b.emit(mask.op, *ends)])

    def cannot_wrap(self, span: _Span) -> list[Value]:
        b, dtype = self.b, span.base.dtype
        return [b.emit(ops.LE, dtype.min - span.low, span.base), b.emit(ops.LE, span.base, dtype.max - span.high)]

    def span(self, number: Value, depth: int) -> _Span | None:
        if not number.shape:
            return _Span(number, 0, 0)
        if not isinstance(number, Instr) or not depth:
            return None
        self.parts.add(number)
        if number.op is ops.TILE_INDEX:
            return _Span(const(number.dtype, 0), 0, sum(number.shape) - 2)
        if number.op not in (ops.ADD, ops.SUB, ops.MUL):
            return None
        x, y = (self.span(operand, depth - 1) for operand in number.args)
        if not (x and y):
            return None
        if number.op is ops.ADD:
            low, high = x.low + y.low, x.high + y.high
        elif number.op is ops.SUB:
            low, high = x.low - y.high, x.high - y.low
        elif isinstance(factor := number.args[1], Const):
            low, high = sorted((x.low * factor.value, x.high * factor.value))
        else:
            return None
        return _Span(self.b.emit(number.op, x.base, y.base), low, high) if high - low <= number.dtype.max else None
