"""Which program a campaign tries under each number."""

from __future__ import annotations

import enum
from dataclasses import replace

from kernelpy.testing.programs import complex_numbers, generator, vectors, whole_rows
from kernelpy.testing.programs.arrays import generator as arrays
from kernelpy.testing.programs.arrays import strided
from kernelpy.testing.programs.reducible import ReducibleProgram
from kernelpy.testing.programs.tiles import generator as tiles
from kernelpy.testing.programs.tiles import products, smooth


class Family(enum.Enum):
    MIXED = enum.auto()  # in every sixteen: nine general programs, four of arrays, two strided, and one of tiles
    ARRAYS = enum.auto()
    STRIDED = enum.auto()
    TILES = enum.auto()
    COMPLEX = enum.auto()  # in the mixed series, they take the place of every other program with tiles
    ROWS = enum.auto()  # operations on whole rows, which there take the place of one general program in eighteen
    VECTORS = enum.auto()  # changes to vectors, and decompositions: one in sixty-four there
    SMOOTH = enum.auto()  # whose gradients are checked; every other one has tiles


def generate(
    seed: int, number: int, length: int = generator.LONGEST, family: Family = Family.MIXED
) -> ReducibleProgram:
    """A program has the same number in the mixed series as in its own."""
    if family is Family.MIXED:
        family = Family.ARRAYS if number % 4 == 2 else Family.STRIDED if number % 8 == 5 else family
        family = Family.TILES if number % 16 == 15 else family
        family = Family.COMPLEX if number % 32 == 31 else family
        family = Family.ROWS if number % 32 == 24 else family
        family = Family.VECTORS if number % 64 == 40 else family
    if family is Family.VECTORS:
        return vectors.generate(seed, number, length)
    if family is Family.ROWS:
        return whole_rows.generate(seed, number, length)
    if family is Family.COMPLEX:
        return complex_numbers.generate(seed, number, length)
    if family is Family.TILES:
        return products.generate(seed, number) if number % 5 == 4 else tiles.generate(seed, number, length)
    if family is Family.SMOOTH and number % 2:
        return smooth.generate(seed, number, length)
    if family in (Family.ARRAYS, Family.STRIDED):
        program = (arrays if family is Family.ARRAYS else strided).generate(seed, number, length)
    else:
        program = generator.generate(seed, number, length, gradients=family is Family.SMOOTH)
    return ReducibleProgram(replace(program.marked, fills_gpu=family is Family.STRIDED or number % 3 == 0))
