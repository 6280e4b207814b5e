"""Which program a campaign tries under each number."""

from __future__ import annotations

import enum

from kernelpy.testing.programs import generator
from kernelpy.testing.programs.arrays import generator as arrays
from kernelpy.testing.programs.reducible import ReducibleProgram


class Family(enum.Enum):
    MIXED = enum.auto()  # general programs, with an array program in every four
    ARRAYS = enum.auto()
    SMOOTH = enum.auto()  # whose gradients are checked


def generate(
    seed: int, number: int, length: int = generator.LONGEST, family: Family = Family.MIXED
) -> ReducibleProgram:
    """A program has the same number in the mixed series as in its own."""
    if family is Family.ARRAYS or (family is Family.MIXED and number % 4 == 2):
        return arrays.generate(seed, number, length)
    return generator.generate(seed, number, length, gradients=family is Family.SMOOTH)
