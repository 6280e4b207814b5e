"""The fuzzer's array programs: what they cover, and that they have one right answer."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.ir.types import DTYPES
from kernelpy.testing.programs import Data, Fill, Grade, Program, check, generator
from kernelpy.testing.programs.arrays import strided
from kernelpy.testing.programs.series import Family, generate
from kernelpy.testing.programs.shrinking import smaller_failures
from tests.support.devices import only_on


def array_program(number):
    return generate(0, number, family=Family.ARRAYS)


@pytest.fixture(scope="module")
def batch():
    return [array_program(number).program() for number in range(300)]


@only_on("reference", "cpu", "cuda")
@pytest.mark.parametrize("number", range(8))
def test_a_device_agrees_with_its_oracle(device, number):
    check(array_program(number).program(), device)


def test_a_program_has_the_same_number_in_the_mixed_series_as_in_its_own():
    for number in range(8):
        own = {2: array_program, 5: partial(strided.generate, 0), 6: array_program}
        expected = own.get(number, partial(generator.generate, 0))(number).program()
        assert generate(0, number).program() == replace(expected, fills_gpu=number in (0, 3, 5, 6))


def test_every_program_has_outputs_and_all_are_compared_exactly(batch):
    for program in batch:
        grades = {data.grade for data in program.arrays.values()} - {None}
        assert grades and grades <= {Grade.PORTABLE, Grade.IEEE}


def test_any_axis_may_be_the_long_one(batch):
    found = {(len(program.grid), np.argmax(program.grid)) for program in batch if max(program.grid) >= 40}
    assert found == {(rank, axis) for rank in (1, 2, 3) for axis in range(rank)}


def test_a_batch_has_packed_channels_and_rows_and_every_dtype(batch):
    arrays = [data for program in batch for data in program.arrays.values()]
    packed = [data.shape for data in arrays if len(data.shape) > 1 and data.view(data.block()).flags.c_contiguous]
    assert {shape[-1] for shape in packed} >= {0, 1, 2, 3, 4, 5, 7, 9, 33, 64, 70, 150}
    assert {data.dtype for data in arrays} == set(DTYPES)


def test_a_printed_program_is_the_same_program(batch):
    names = dict(kp=kp, Data=Data, Fill=Fill, Grade=Grade, Program=Program)
    for program in batch[:20]:
        copy = eval(repr(program), names)
        assert (copy.source.strip(), copy.arguments) == (program.source.strip(), program.arguments)


def test_a_program_stays_well_formed_as_it_shrinks(batch):
    def has_clamp(program):
        """Hoisting a loop's body may leave its counter undefined."""
        counters = set(re.findall(r"\bc\d+\b", program.source))
        is_whole = all(f"for {counter} in" in program.source for counter in counters)
        return is_whole and bool(re.search(r"src\d+\[.*min\(max\(", program.source))

    number = next(n for n, program in enumerate(batch) if has_clamp(program) and program.source.count("\n") > 20)
    *_, smallest = smaller_failures(array_program(number), has_clamp)
    assert len(smallest.source) < len(batch[number].source) / 2
    check(smallest, "reference")
