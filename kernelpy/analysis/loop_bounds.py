"""Bounds a variable that a loop carries, from what one iteration does to it.

The body is analysed once with an unknown `U` for the variable's upper bound. Say that `total` then leaves the body at
most `U + 255`, and the loop runs at most `n` times: `total` never exceeds its first value plus `255 * n`. Lower bounds
are the mirror image, for which `sign` is -1.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from kernelpy.analysis.symbolic import Expression, Term, add, depth, high, low, maximum, minimum, multiply


class _Growth(NamedTuple):
    """After one iteration, the variable is at most one of `caps`, or at most the unknown plus one of `steps`."""

    caps: tuple[Term, ...] = ()
    steps: tuple[Term, ...] = ()


def loop_bound(sign: int, unknown: Expression, first: Term, later: Iterable[Term], count: Term | None) -> Term | None:
    """A bound for every iteration, if one is found. `count` is the most iterations, where that is known."""
    extreme = maximum if sign > 0 else minimum
    growth = _either(_growth(sign, unknown, term) for term in later)
    if growth is None:
        return None
    bound, step = reduce(extreme, (first, *growth.caps)), reduce(extreme, (0, *growth.steps))
    return bound if step == 0 else None if count is None else add(bound, multiply(count, step))


def _either(growths: Iterable[_Growth | None]) -> _Growth | None:
    total = _Growth()
    for growth in growths:
        if growth is None:
            return None
        total = _Growth(total.caps + growth.caps, total.steps + growth.steps)
    return total


def _growth(sign: int, unknown: Expression, term: Term) -> _Growth | None:
    def is_known(term: Term) -> bool:
        return depth(term) < unknown.depth

    if is_known(term):
        return _Growth(caps=(term,))
    assert isinstance(term, Expression)
    if term.op == "unknown":
        return _Growth(steps=(0,)) if term == unknown else None
    (a, b), (outer, inner) = term.operands, ("max", "min")[::sign]
    parts = [_growth(sign, unknown, operand) for operand in term.operands]
    if term.op == outer:
        return _either(parts)
    if term.op == inner:  # either operand is a bound, and one that does not grow is the better
        return min(filter(None, parts), key=lambda part: len(part.steps), default=None)
    if term.op == "+" and is_known(a) != is_known(b):
        growth, amount = (parts[1], a) if is_known(a) else (parts[0], b)
        return growth and _Growth(*(tuple(add(each, amount) for each in terms) for terms in growth))
    if term.op == "//" and is_known(b) and low(b) >= 0 and high(b) > 0:  # it moves towards 0
        return _either([parts[0], _Growth(caps=(0,))])
    return None
