"""Interval arithmetic: where the result of an integer op lies if nothing wraps, given where its operands do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from kernelpy.analysis import symbolic
from kernelpy.analysis.symbolic import INFINITY, Term, add, floor_divide, high, low, maximum, minimum, multiply, negate
from kernelpy.ir import ops
from kernelpy.ir.nodes import Value
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType

_MAX_NODES = 64  # in the expression for one end; a larger expression would be slow to test at a launch


class Interval(NamedTuple):
    """Both ends are included. If they cross, the code that has the value does not run."""

    low: Term
    high: Term

    @staticmethod
    def of(dtype: DType) -> Interval:
        return Interval(dtype.min, dtype.max)

    @property
    def is_non_negative(self) -> bool:
        return low(self.low) >= 0

    def at_any_launch(self) -> tuple[int, int]:
        return low(self.low), high(self.high)

    def lies_within(self, least: int, most: int) -> bool:
        return least <= low(self.low) and high(self.high) <= most


def hull(intervals: Iterable[Interval]) -> Interval:
    return reduce(lambda a, b: _compact(minimum(a.low, b.low), maximum(a.high, b.high)), intervals)


def result_interval(op: Op, operands: Sequence[Interval], bits: int) -> Interval | None:
    """Returns None for an op that has no rule. `bits` is the result's width, which limits the count of a shift."""
    if op in (ops.SHL_WRAPPING, ops.SHR_WRAPPING):
        if not operands[1].lies_within(0, bits - 1):
            return None
        op = ops.SHL if op is ops.SHL_WRAPPING else ops.SHR
    if op in (ops.POPCOUNT, ops.CLZ, ops.CTZ):
        return Interval(0, bits)
    if op is ops.QUOT:
        return _floor_quotient(*operands) if all(x.is_non_negative for x in operands) else None
    return _compact(*_RULES[op](*operands)) if op in _RULES else None


def implied_gaps(op: Op, a: Value, b: Value, holds: bool) -> list[tuple[Value, Value, int]]:
    """What the outcome of a comparison shows. Each `(x, y, gap)` says that `x - y <= gap`."""
    if op in (ops.LT, ops.LE):
        gap = -1 if (op is ops.LT) == holds else 0
        return [(a, b, gap) if holds else (b, a, gap)]
    return [(a, b, 0), (b, a, 0)] if op is (ops.EQ if holds else ops.NE) else []


def _compact(least: Term, most: Term) -> Interval:
    def compact(end: Term, constant: int) -> Term:
        if isinstance(end, int) or end.size > _MAX_NODES:
            return (
                symbolic.unknown(end, depth)
                if (depth := symbolic.depth(end))
                else max(-INFINITY, min(constant, INFINITY))
            )
        return end

    return Interval(compact(least, low(least)), compact(most, high(most)))


def _spanning(terms: Iterable[Term]) -> Interval:
    distinct = list(dict.fromkeys(terms))
    return Interval(reduce(minimum, distinct), reduce(maximum, distinct))


def _sum(a: Interval, b: Interval) -> Interval:
    return Interval(add(a.low, b.low), add(a.high, b.high))


def _negation(a: Interval) -> Interval:
    return Interval(negate(a.high), negate(a.low))


def _magnitude(a: Interval) -> Interval:
    return a if a.is_non_negative else Interval(0, maximum(negate(a.low), a.high))


def product(a: Interval, b: Interval) -> Interval:
    if not a.is_non_negative:
        a, b = b, a
    if not a.is_non_negative:
        return _spanning(multiply(x, y) for x in a for y in b)

    def scaled(end: Term, extreme: Callable[[Term, Term], Term], if_positive: Term, if_negative: Term) -> Term:
        if low(end) >= 0 or high(end) <= 0:
            return multiply(if_positive if low(end) >= 0 else if_negative, end)
        return extreme(multiply(a.low, end), multiply(a.high, end))

    if b.is_non_negative:
        return Interval(multiply(a.low, b.low), multiply(a.high, b.high))
    return Interval(scaled(b.low, minimum, a.low, a.high), scaled(b.high, maximum, a.high, a.low))


def _floor_quotient(a: Interval, b: Interval) -> Interval:
    if b.low == b.high:
        ends = [floor_divide(end, b.low) for end in a]
        return Interval(*ends) if b.is_non_negative else _spanning(ends)
    if b.is_non_negative:
        least = maximum(b.low, 1)
        return Interval(floor_divide(minimum(a.low, 0), least), floor_divide(maximum(a.high, 0), least))
    most = _magnitude(a).high
    return Interval(negate(most), most)


def _remainder(a: Interval, b: Interval) -> Interval:
    most = maximum(add(b.high, -1), 0)
    is_shorter = a.is_non_negative and high(a.high) < high(most)
    return Interval(minimum(add(b.low, 1), 0), minimum(most, a.high) if is_shorter else most)


def _towards_zero(a: Interval, *_: Interval) -> Interval:
    return Interval(minimum(a.low, 0), maximum(a.high, 0))


def _conjunction(a: Interval, b: Interval) -> Interval:
    non_negative = [x.high for x in (a, b) if x.is_non_negative]
    return Interval(0, min(non_negative, key=high)) if non_negative else _bitwise(a, b)


def _bitwise(a: Interval, b: Interval) -> Interval:
    """The result has no more bits than the longer operand."""
    both = hull((a, b))
    most = maximum(both.high, add(negate(both.low), -1))
    ones = 2 ** most.bit_length() - 1 if isinstance(most, int) else multiply(most, 2)
    return Interval(0 if both.is_non_negative else add(negate(ones), -1), ones)


def _left_shift(a: Interval, count: Interval) -> Interval:
    least = symbolic.power(2, count.low) if count.is_non_negative else 0  # a negative count gives 0
    return product(a, Interval(least, symbolic.power(2, count.high)))


def _right_shift(a: Interval, count: Interval) -> Interval:
    if isinstance(count.low, int) and 0 <= count.low < 64:
        shifted = Interval(*(floor_divide(end, 1 << count.low) for end in a))
        return shifted if count.low == count.high else _towards_zero(shifted)
    return _towards_zero(a)


def _power(base: Interval, exponent: Interval) -> Interval:
    size = maximum(_magnitude(base).high, 1)
    if isinstance(exponent.high, int) and 1 <= exponent.high <= 8:
        most = reduce(multiply, [size] * exponent.high)
    else:
        most = symbolic.power(min(high(size), INFINITY), exponent.high)
    return Interval(0 if base.is_non_negative else negate(most), most)


_RULES: dict[Op, Callable[..., Interval]] = {
    ops.ADD: _sum,
    ops.SUB: lambda a, b: _sum(a, _negation(b)),
    ops.MUL: product,
    ops.NEG: _negation,
    ops.ABS: _magnitude,
    ops.NOT: lambda a: _sum(_negation(a), Interval(-1, -1)),
    ops.FLOORDIV: _floor_quotient,
    ops.MOD: _remainder,
    ops.FMOD: _towards_zero,
    ops.POW: _power,
    ops.MIN: lambda a, b: Interval(minimum(a.low, b.low), minimum(a.high, b.high)),
    ops.MAX: lambda a, b: Interval(maximum(a.low, b.low), maximum(a.high, b.high)),
    ops.AND: _conjunction,
    ops.OR: _bitwise,
    ops.XOR: _bitwise,
    ops.SHL: _left_shift,
    ops.SHR: _right_shift,
    ops.SELECT: lambda condition, a, b: hull((a, b)),
    ops.CAST: lambda a: a,
}
