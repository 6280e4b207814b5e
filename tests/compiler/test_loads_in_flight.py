"""A GPU's loops load ahead of what they compute, and nothing waits for a load before it must."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.ir import ops
from kernelpy.ir.nodes import Space
from kernelpy.ir.traversal import instructions, loops, with_controls
from kernelpy.ir.types import pack, u32
from kernelpy.passes.packing.read_ahead import read_ahead
from kernelpy.passes.tiles.products import to_registers
from tests.support.compiling import interpreted, lowered, pack_bytes
from tests.support.devices import only_on
from tests.support.values import assert_same, for_dtypes, small_numbers

WIDTH = 256


@kp.kernel
def add_rows(x, out, start, stop, step):
    total = tile.zeros(WIDTH)
    for row in range(start, stop, step):
        values = tile.load(x[row], 0, WIDTH, fill=1).astype(kp.f32)
        total += values * tile.max(values, 1)
    tile.store(out, 0, total)


@kp.kernel
def running_rows(x):
    for row in range(1, len(x)):
        tile.store(x, (row, 0), tile.load(x, (row - 1, 0), (1, WIDTH)) + 1)


def packs_by_depth(program):
    """How many loops lie around each load of a pack of an argument."""
    around = set(loops(program.body))
    loads = (pair for pair in with_controls(program.body) if pair[0].op is ops.LOAD_PACK)
    return [len(around.intersection(controls)) for load, controls in loads if load.buffer.space is Space.GLOBAL]


def test_a_tile_is_loaded_an_iteration_ahead():
    assert packs_by_depth(lowered(add_rows, np.zeros((5, WIDTH), "f"), np.zeros(WIDTH, "f"), 0, 5, 1)) == [0, 1]


def test_a_tile_that_the_loop_may_write_is_not(device):
    x = np.zeros((4, WIDTH), np.float32)
    assert packs_by_depth(lowered(running_rows, x)) == [1]
    running_rows[1](x, device=device)
    assert_same(x[:, 7], [0, 1, 2, 3])


@for_dtypes(kp.f16, kp.bf16)
def test_narrow_elements_stay_in_their_words_until_they_are_used(dtype):
    program = lowered(add_rows, np.zeros((5, WIDTH), dtype), np.zeros(WIDTH, "f"), 0, 5, 1)
    assert pack_bytes(program)["load x"] == 16
    loads = [x for x in instructions(program.body) if x.op is ops.LOAD_PACK and x.buffer.space is Space.GLOBAL]
    assert [load.dtype for load in loads] == [pack(u32, 4)] * 2
    words = [x for x in instructions(program.body) if x.op is ops.UNPACK and x.args[0] in loads]
    assert {user.op for user in instructions(program.body) if set(words) & set(user.args)} == {ops.WRITE}


@only_on("cuda", "webgpu")
@for_dtypes(kp.f16, kp.bf16, kp.f32)
def test_prefetched_tiles_are_right(device, dtype):
    for width, rows in [(WIDTH, (0, 5, 1)), (WIDTH, (4, -6, -3)), (WIDTH, (9, 9, 1)), (WIDTH - 8, (1, 2, 2**30))]:
        x, (out, expected) = small_numbers((5, width), dtype), np.ones((2, WIDTH), np.float32)
        add_rows[1](x, out, *rows, device=device)
        add_rows[1](x, expected, *rows, device="reference")
        assert_same(out, expected)


def test_a_prefetch_does_not_read_a_row_before_its_check():
    """The loop ends before it would fail. The interpreter refuses any access out of range."""

    @kp.kernel
    def first_rows(x, out, count):
        for row in range(100):
            if row == count:
                break
            tile.store(out, (row, 0), tile.load(x[row], 0, WIDTH))

    x = small_numbers((3, WIDTH), np.float32)
    assert packs_by_depth(lowered(first_rows, x, x.copy(), 3)) == [0, 1]
    assert_same(interpreted(to_registers, first_rows, 1, x, np.zeros_like(x), 3)[0]["out"], x)


def loads_of_x(program):
    return sum(instr.op is ops.LOAD and instr.buffer.name == "x" for instr in instructions(program.body))


@kp.kernel(workgroup=32)
def by_one_thread(x, out, is_alone: kp.Const):
    if kp.local_id() == 0 if is_alone else kp.global_id() < len(out):
        total = 0.0
        for j in range(0, len(x), 3):
            total = total * 0.5 + x[j]
        out[kp.global_id()] = total


def test_a_loop_that_few_threads_enter_keeps_many_loads_in_flight():
    x, out = np.zeros((2, 64), np.float32)
    first, in_the_loop, in_a_short_loop = 24, 24, 1
    assert loads_of_x(lowered(by_one_thread, x, out, True, grid=32)) == first + in_the_loop + in_a_short_loop
    assert loads_of_x(lowered(by_one_thread, x, out, False, grid=32)) == 1


@kp.kernel(workgroup=32)
def digest(x, wanted, out, start, stop, step):
    t, total = kp.global_id(), kp.i32(0)
    if wanted[t]:
        for j in range(start + t, stop, step):
            total = total * 31 + x[j] + kp.i32(j)
    out[t] = total


def digesting(*bounds):
    return small_numbers(200, np.int32), np.arange(32) % 5 > 0, np.zeros(32, np.int32), *bounds


RANGES = [(0, 55, 1), (-20, 200, 3), (160, 40, -2)]  # between them the threads have every remainder


@pytest.mark.parametrize("bounds", RANGES, ids=str)
def test_reading_ahead_keeps_the_order_and_stays_in_range(bounds):
    def rewrite(program):
        program = read_ahead(program)
        assert loads_of_x(program) > 24
        return program

    results, expected = interpreted(rewrite, digest, 32, *digesting(*bounds))
    assert_same(results["out"], expected["out"])


@only_on("cuda", "webgpu")
def test_reading_ahead_is_right_and_reports_the_first_bad_index(device):
    for bounds in RANGES:
        actual, expected = digesting(*bounds), digesting(*bounds)
        digest[32](*actual, device=device)
        digest[32](*expected, device="reference")
        assert_same(actual[2], expected[2])
    with pytest.raises(IndexError, match="index 200 is out of range"):
        digest[32](*digesting(0, 230, 1), device=device)
