"""Bounds an integer of the launch closely enough to size a local array by it. Later launches test the bounds."""

from __future__ import annotations

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.integer_bounds import argument_term
from kernelpy.ir.nodes import Param, Program

_MOST_EXACT = 16  # a longer array would not stay in registers anyway


def assumed_range(program: Program, assumptions: Assumptions, param: Param, limit: int = 0) -> tuple[int, int] | None:
    """A small number is taken as it is, and a larger one as lying between two powers of two.

    Given a limit, it tells only whether a size is within that, so that few launches need another compilation.
    """
    term = argument_term(program, param)
    if limit:
        return (0, limit) if param.is_size and assumptions.happens_to_be_at_most(term, limit) else None
    if (number := assumptions.value_of(term)) is None:
        return None
    most = number if number <= _MOST_EXACT else 1 << (number - 1).bit_length()
    least = number if number <= _MOST_EXACT else most // 2 + 1
    assumptions.happens_to_be_at_most(term, most)
    assumptions.happens_to_be_at_most(term, least - 1)
    return least, most
