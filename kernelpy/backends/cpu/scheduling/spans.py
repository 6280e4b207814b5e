"""Bounds each integer of a region by linear expressions in values that can be computed before the region.

In the loop `for d in range(n)` of the thread at `x`, the index `x + d - r` lies between `x - r` and `x + n - 1 - r`.

The program's arithmetic wraps, and these expressions do not. They agree modulo the size of the type, so they are equal
wherever the expression fits that type, which is one more constraint to test.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelpy.analysis.effects import is_repeatable
from kernelpy.analysis.ranges import Ranges
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, For, Instr, Value
from kernelpy.ir.types import DType, i64

# Within these limits, no expression overflows an i64.
_MAX_VALUE = 1 << 40
_MAX_FACTOR = 1 << 16
_MAX_TERMS = 8


class Linear(NamedTuple):
    terms: tuple[tuple[Value, int], ...] = ()  # each value, with its factor
    constant: int = 0

    def plus(self, other: Linear) -> Linear:
        factors = dict(self.terms)
        for value, factor in other.terms:
            factors[value] = factors.get(value, 0) + factor
        return Linear(tuple(term for term in factors.items() if term[1]), self.constant + other.constant)

    def times(self, n: int) -> Linear:
        return Linear(tuple((value, factor * n) for value, factor in self.terms if n), self.constant * n)

    @property
    def is_modest(self) -> bool:
        has_small_factors = all(abs(factor) <= _MAX_FACTOR for _, factor in self.terms)
        return has_small_factors and len(self.terms) <= _MAX_TERMS and abs(self.constant) <= _MAX_VALUE


class Constraint(NamedTuple):
    """`slope * x + rest >= 0`, where `x` is the position that is being split."""

    slope: int
    rest: Linear


class Span(NamedTuple):
    """From `slope * x + low` to `slope * x + high`, as long as the provisos hold."""

    slope: int
    low: Linear
    high: Linear
    provisos: tuple[Constraint, ...] = ()

    @staticmethod
    def between(low: int, high: int) -> Span:
        return Span(0, Linear((), low), Linear((), high))

    def plus(self, other: Span) -> Span:
        provisos = tuple(dict.fromkeys(self.provisos + other.provisos))
        return Span(self.slope + other.slope, self.low.plus(other.low), self.high.plus(other.high), provisos)

    def times(self, n: int) -> Span:
        low, high = (self.low, self.high) if n >= 0 else (self.high, self.low)
        return Span(self.slope * n, low.times(n), high.times(n), self.provisos)

    def minus(self, other: Span) -> Span:
        return self.plus(other.times(-1))

    def at_least(self, n: int) -> tuple[Constraint, ...]:
        return *self.provisos, Constraint(self.slope, self.low.plus(Linear((), -n)))

    def at_most(self, n: int) -> tuple[Constraint, ...]:
        return self.times(-1).at_least(-n)

    @property
    def is_modest(self) -> bool:
        return abs(self.slope) <= _MAX_FACTOR and self.low.is_modest and self.high.is_modest


class Spans:
    """It is told of each value that the region defines, in order. Any other value is known before the region."""

    def __init__(self, ranges: Ranges, position: Value | None, varying: Iterable[Value] = ()) -> None:
        self._ranges, self._position = ranges, position
        self._spans: dict[Value, Span | None] = {}
        self._varying = set(varying)
        self.invariants: set[Value] = set()  # defined in the region, but computable before it
        if position is not None:
            self._varying.add(position)
            self._spans[position] = Span(1, Linear(), Linear())

    def __contains__(self, value: Value) -> bool:
        return value in self._varying or value in self.invariants

    def varies(self, value: Value) -> bool:
        return value in self._varying

    def define(self, instr: Instr) -> None:
        is_invariant = is_repeatable(instr) and self._varying.isdisjoint(instr.args)
        (self.invariants if is_invariant else self._varying).add(instr)
        if instr.dtype.is_integer:
            span = self._of_result(instr)
            self._spans[instr] = span if span and span.is_modest else self._of_unknown(instr)

    def enter(self, loop: For) -> None:
        self._varying.add(loop.index)
        self._spans[loop.index] = None
        start, stop, (least_step, most_step) = (
            *map(self.exactly, (loop.start, loop.stop)),
            self._ranges.interval(loop.step),
        )
        if start and stop and start.slope == stop.slope and (least_step >= 0 or most_step <= 0):
            last = stop.plus(Span.between(-1, -1) if least_step >= 0 else Span.between(1, 1))
            low, high = (start.low, last.high) if least_step >= 0 else (last.low, start.high)
            self._spans[loop.index] = Span(start.slope, low, high, start.provisos + stop.provisos)

    def of(self, value: Value) -> Span | None:
        """A span that equals `value` modulo the size of its type."""
        return self._spans[value] if value in self._spans else self._of_unknown(value)

    def exactly(self, value: Value) -> Span | None:
        span = self.of(value)
        return span and span._replace(provisos=tuple(self.unproved(_fitting(span, value.dtype))))

    def unproved(self, constraints: Iterable[Constraint]) -> Iterator[Constraint]:
        for constraint in dict.fromkeys(constraints):
            slope, (terms, least) = constraint
            for value, factor in (*terms, *([(self._position, slope)] if self._position else [])):
                low, high = self._ranges.interval(value)
                ends = (low, high) if high <= i64.max else (i64.min, i64.max)  # a constraint is computed in i64
                least += min(factor * end for end in ends)
            if least < 0:
                yield constraint

    def _of_unknown(self, value: Value) -> Span | None:
        low, high = self._ranges.interval(value)
        is_modest = max(-low, high) <= _MAX_VALUE
        if isinstance(value, Const) or value in self._varying:
            return Span.between(low, high) if is_modest and high - low <= _MAX_FACTOR else None
        span = Span(0, Linear(((value, 1),)), Linear(((value, 1),)))
        return span if is_modest else span._replace(provisos=span.at_least(-_MAX_VALUE) + span.at_most(_MAX_VALUE))

    def _of_result(self, instr: Instr) -> Span | None:
        op, args = instr.op, instr.args
        if op not in (ops.ADD, ops.SUB, ops.NEG, ops.MUL, ops.SHL_WRAPPING, ops.CAST) or not args[0].dtype.is_integer:
            return None
        a, b = self.of(args[0]), self.of(args[-1])
        if a is None or b is None:
            return None
        if op is ops.CAST:
            return a if instr.dtype.bits <= args[0].dtype.bits else self.exactly(args[0])
        if op in (ops.ADD, ops.SUB, ops.NEG):
            return a.plus(b) if op is ops.ADD else a.minus(b) if op is ops.SUB else a.times(-1)
        if isinstance(factor := args[1], Const):
            return a.times(factor.value if op is ops.MUL else 1 << factor.value % instr.dtype.bits)
        return None


def _fitting(span: Span, dtype: DType) -> tuple[Constraint, ...]:
    """A modest span always fits an i64."""
    least, most = span.at_least(dtype.min), span.at_most(dtype.max)
    return least + most if dtype.bits < 64 else least if dtype.kind == "u" else span.provisos
