"""Integer expressions in the arguments of a launch, such as `(grid0 - 1) * width`, with which to bound a value.

A *term* is such an expression or a plain int. The functions that build terms simplify them, mostly by knowing the least
and the greatest value of each at any launch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import reduce
from typing import NamedTuple

INFINITY = 2**64  # no integer in a kernel is as large


class Expression(NamedTuple):
    op: str  # one of OPERATORS, "argument" or "unknown"
    operands: tuple[Term, ...]  # for an argument its slot, and for an unknown its number
    low: int
    high: int
    typical: int  # its value in a small launch
    size: int = 1  # in nodes
    depth: int = 0  # that of its deepest unknown


Term = int | Expression

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "**": operator.pow,
    "min": min,
    "max": max,
}


def argument(slot: int, low: int, high: int, typical: int) -> Expression:
    return Expression("argument", (slot,), low, high, typical)


def unknown(name: Hashable, depth: int) -> Expression:
    """A bound of a variable that is yet to be found, for the loop that is nested `depth` deep."""
    return Expression("unknown", (hash(name),), -INFINITY, INFINITY, 0, depth=depth)


def low(term: Term) -> int:
    return term if isinstance(term, int) else term.low


def high(term: Term) -> int:
    return term if isinstance(term, int) else term.high


def typical(term: Term) -> int:
    return term if isinstance(term, int) else term.typical


def depth(term: Term) -> int:
    return 0 if isinstance(term, int) else term.depth


def evaluate(term: Term, arguments: Mapping[int, int]) -> int:
    """The value of a term without unknowns, given the argument in each slot."""
    if isinstance(term, int):
        return term
    if term.op == "argument":
        return max(arguments[low(term.operands[0])], term.low)  # an empty grid counts as one thread
    return OPERATORS[term.op](*(evaluate(operand, arguments) for operand in term.operands))


def split_offset(term: Term) -> tuple[Term, int]:
    """`x + 3` as `(x, 3)`."""
    if isinstance(term, int):
        return 0, term
    if term.op == "+" and isinstance(offset := term.operands[1], int):
        return term.operands[0], offset
    return term, 0


def add(a: Term, b: Term) -> Term:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    (x, first), (y, second) = split_offset(a), split_offset(b)
    total = y if x == 0 else x if y == 0 else _monotonic("+", x, y)
    return _monotonic("+", total, first + second) if first + second else total


def negate(a: Term) -> Term:
    return multiply(a, -1)


def multiply(a: Term, b: Term) -> Term:
    if isinstance(a, int):
        a, b = b, a
    if isinstance(b, int):
        if isinstance(a, int):
            return a * b
        if b in (0, 1):
            return a if b else 0
        base, offset = split_offset(a)
        if offset:
            return add(multiply(base, b), offset * b)
        if a.op == "*" and isinstance(factor := a.operands[1], int):
            return multiply(a.operands[0], factor * b)
    return _monotonic("*", a, b)


def product(terms: Iterable[Term]) -> Term:
    return reduce(multiply, (1, *terms))


def floor_divide(a: Term, b: Term) -> Term:
    """As in a kernel, a divisor of 0 gives 0."""
    if a == 0 or b == 1:
        return a
    if low(b) > 0 or high(b) < 0:
        return _monotonic("//", a, b)
    most = max(-low(a), high(a))
    return _node("//", a, b, min(low(a), 0) if low(b) == 0 else -most, max(high(a), 0) if low(b) == 0 else most)


def power(base: int, exponent: Term) -> Term:
    """Of a base of at least 1. An exponent counts as 0 if it is negative, and as 65 if it is more than that."""
    return _monotonic("**", base, minimum(maximum(exponent, 0), 65))


def minimum(a: Term, b: Term) -> Term:
    return a if _is_at_most(a, b) else b if _is_at_most(b, a) else _monotonic("min", a, b)


def maximum(a: Term, b: Term) -> Term:
    return b if _is_at_most(a, b) else a if _is_at_most(b, a) else _monotonic("max", a, b)


def _is_at_most(a: Term, b: Term) -> bool:
    if high(a) <= low(b):
        return True
    (x, first), (y, second) = split_offset(a), split_offset(b)
    if first > second or isinstance(x, int) or isinstance(y, int):
        return False
    return x == y or (x.op == "min" and y in x.operands) or (y.op == "max" and x in y.operands)


def _monotonic(op: str, a: Term, b: Term) -> Term:
    """An operation whose extremes lie where those of its operands do."""
    corners = [OPERATORS[op](x, y) for x in (low(a), high(a)) for y in (low(b), high(b))]
    return _node(op, a, b, min(corners), max(corners))


def _node(op: str, a: Term, b: Term, least: int, most: int) -> Term:
    if least == most:
        return least
    size = 1 + sum(operand.size for operand in (a, b) if isinstance(operand, Expression))
    return Expression(op, (a, b), least, most, OPERATORS[op](typical(a), typical(b)), size, max(depth(a), depth(b)))
