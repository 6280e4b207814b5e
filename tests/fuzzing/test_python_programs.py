"""Generated programs under `k.python`."""

import math

import pytest

from kernelpy.testing.programs.comparison import Comparison, results_on
from kernelpy.testing.programs.program import Grade
from kernelpy.testing.programs.series import Family, generate

MOST_THREADS = 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "device_name", "exact"),
    [
        (Family.MIXED, "reference", Grade.IEEE),
        (Family.TILES, "reference", Grade.PORTABLE),
        (Family.COMPLEX, "cpu", Grade.PORTABLE),  # whose maths functions have other bits than the interpreter's
    ],
)
def test_cpython_agrees_with_a_device(family, device_name, exact):
    programs = (generate(0, number, 3, family).program() for number in range(200))
    small = (program for program in programs if math.prod(program.grid) <= MOST_THREADS)
    for program in (next(small), next(small)):
        blocks = program.blocks()
        program.kernel.python[program.grid](*program.bound_to(blocks))
        Comparison(program)._compare("k.python", blocks, device_name, results_on(device_name, program), exact)
