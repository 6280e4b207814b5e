"""Which program a campaign tries under each number."""

from __future__ import annotations

import enum
from dataclasses import replace

from kernelpy.testing.programs import generator
from kernelpy.testing.programs.arrays import generator as arrays
from kernelpy.testing.programs.arrays import strided
from kernelpy.testing.programs.reducible import ReducibleProgram


class Family(enum.Enum):
    MIXED = enum.auto()  # general programs, with two array programs and a strided one in every eight
    ARRAYS = enum.auto()
    STRIDED = enum.auto()
    SMOOTH = enum.auto()  # whose gradients are checked


def generate(
    seed: int, number: int, length: int = generator.LONGEST, family: Family = Family.MIXED
) -> ReducibleProgram:
    """A program has the same number in the mixed series as in its own."""
    if family is Family.MIXED:
        family = Family.ARRAYS if number % 4 == 2 else Family.STRIDED if number % 8 == 5 else family
    if family in (Family.ARRAYS, Family.STRIDED):
        program = (arrays if family is Family.ARRAYS else strided).generate(seed, number, length)
    else:
        program = generator.generate(seed, number, length, gradients=family is Family.SMOOTH)
    return ReducibleProgram(replace(program.marked, fills_gpu=family is Family.STRIDED or number % 3 == 0))
