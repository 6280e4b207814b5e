"""What a compiled kernel takes for granted about its integer arguments, and each launch must test.

To compute `i * width` in 32 bits, the compiler asks whether `(grid0 - 1) * width` is at most 2**31 - 1. The answer is
that of the launch being compiled for, and is recorded. A launch with another answer gets another specialisation.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelpy.analysis.symbolic import Expression, Term, evaluate, high, low, split_offset, typical


class Assumption(NamedTuple):
    """`sign * expression <= limit`."""

    sign: int
    expression: Expression
    limit: int

    def holds(self, arguments: Mapping[int, int]) -> bool:
        return self.sign * evaluate(self.expression, arguments) <= self.limit


class Assumptions:
    def __init__(self, arguments: Mapping[int, int] | None) -> None:
        """`arguments` has the integer in each slot. Without them, nothing is assumed."""
        self._arguments = arguments
        self._limits: dict[tuple[int, Expression], int] = {}

    def is_at_most(self, term: Term, limit: int) -> bool:
        return self._ask(1, term, limit)

    def is_at_least(self, term: Term, limit: int) -> bool:
        return self._ask(-1, term, -limit)

    def happens_to_be_at_most(self, term: Term, limit: int) -> bool:
        """As `is_at_most`, but worth a test however rarely it holds."""
        if isinstance(term, int) or self._arguments is None:
            return high(term) <= limit
        return self._test(1, term, limit)

    def value_of(self, term: Term) -> int | None:
        """At this launch, if there is one. Nothing is recorded."""
        return None if self._arguments is None else evaluate(term, self._arguments)

    def could_assume_at_most(self, term: Term, limit: int) -> bool:
        """Whether that holds at this launch. Nothing is recorded."""
        return self._arguments is not None and evaluate(term, self._arguments) <= limit

    def assume_at_most(self, term: Term, limit: int) -> None:
        base, offset = split_offset(term)
        assert isinstance(base, Expression) and self.could_assume_at_most(term, limit)
        self._record(1, base, limit - offset)

    def recorded(self) -> tuple[Assumption, ...]:
        """Those that do not follow from the others."""
        every = [Assumption(sign, expression, limit) for (sign, expression), limit in self._limits.items()]
        implied = {
            (weaker.sign, weaker.expression)
            for assumption in every
            for weaker in _consequences(assumption)
            if weaker.limit <= self._limits.get((weaker.sign, weaker.expression), weaker.limit)
        }
        return tuple(each for each in every if (each.sign, each.expression) not in implied)

    def _ask(self, sign: int, term: Term, limit: int) -> bool:
        if max(sign * low(term), sign * high(term)) <= limit:
            return True
        # A bound that even a small launch exceeds comes from an array's elements, and is not worth a test.
        if isinstance(term, int) or self._arguments is None or sign * typical(term) > limit:
            return False
        base, offset = split_offset(term)
        assert isinstance(base, Expression)
        limit -= sign * offset
        first, factor = base.operands[0], base.operands[-1]
        if base.op == "*" and isinstance(factor, int):
            return self._ask(sign if factor > 0 else -sign, first, limit // abs(factor))
        if base.op == "//" and isinstance(factor, int) and factor > 0:
            return self._ask(sign, first, limit * factor + (factor - 1) * (sign > 0))
        if base.op == ("max" if sign > 0 else "min"):
            return all(self._ask(sign, operand, limit) for operand in base.operands)
        return self._test(sign, base, limit)

    def _test(self, sign: int, expression: Expression, limit: int) -> bool:
        assert self._arguments is not None
        holds = Assumption(sign, expression, limit).holds(self._arguments)
        self._record(*((sign, expression, limit) if holds else (-sign, expression, -limit - 1)))
        return holds

    def _record(self, sign: int, expression: Expression, limit: int) -> None:
        self._limits[sign, expression] = min(limit, self._limits.get((sign, expression), limit))


def _consequences(assumption: Assumption) -> Iterator[Assumption]:
    """What follows for its parts: if `x + y` is at most a limit and `y` is never negative, then so is `x`."""
    sign, expression, limit = assumption
    if expression.op not in ("+", "*", "max" if sign > 0 else "min"):
        return
    for part, other in (expression.operands, expression.operands[::-1]):
        if isinstance(part, int) or (expression.op == "*" and (low(other) < 1 or limit < 0)):
            continue
        least = min(sign * low(other), sign * high(other))
        own = limit - least if expression.op == "+" else limit // low(other) if expression.op == "*" else limit
        yield (weaker := Assumption(sign, part, own))
        yield from _consequences(weaker)
