"""Smaller programs from larger ones: as a hypothesis strategy, and for a failure that is known already."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from hypothesis import strategies as st

from kernelpy.testing.programs.generator import generate
from kernelpy.testing.programs.program import Program
from kernelpy.testing.programs.reducible import ReducibleProgram

_MOSTLY_TRUE = st.sampled_from([False] + [True] * 31)


@st.composite
def programs(draw: st.DrawFn) -> Program:
    """Whole programs. A failure shrinks by losing statements and expressions."""
    whole = generate(0, draw(st.integers(0, 2**32)))
    dropped, reached = [], 0
    for part in whole.parts():
        if not draw(_MOSTLY_TRUE) and part.start >= reached:
            dropped.append(part)
            reached = part.stop
    for part in reversed(dropped):
        whole = whole.without(part)
    return whole.program()


def smaller_failures(failing: ReducibleProgram, fails: Callable[[Program], bool]) -> Iterator[Program]:
    """Ever smaller programs that still fail. Hypothesis cannot be handed a failure that it did not draw."""
    has_shrunk = True
    while has_shrunk:
        has_shrunk = False
        # Statements go first, since each takes its expressions with it.
        for is_statement in (True, False):
            position = 0
            while position < len(parts := [p for p in failing.parts() if (p.replacement == "pass") is is_statement]):
                candidates = itertools.chain([failing.without(parts[position])], failing.hoisting(parts[position]))
                smaller = next((candidate for candidate in candidates if fails(candidate.program())), None)
                if smaller is None:
                    position += 1
                else:
                    failing, has_shrunk = smaller, True
                    yield failing.program()
