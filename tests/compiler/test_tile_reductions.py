"""On a GPU, a tile is reduced by shuffles within a warp, and by one exchange through shared memory between warps."""

from functools import partial

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.backends.webgpu import emitter
from kernelpy.backends.webgpu.shader.lowering import to_shader
from kernelpy.backends.webgpu.shader.shader_ir import Dialect
from kernelpy.ir import ops
from kernelpy.passes.tiles.layouts import Axis
from kernelpy.passes.tiles.products import MultiplyingTiles, to_registers
from tests.support.compiling import count, interpreted, lowered, translation
from tests.support.devices import only_on, require
from tests.support.values import for_dtypes, small_numbers


@kp.kernel
def total(x, out, shape: kp.Const, axis: kp.Const):
    tile.store(out, 0, tile.sum(tile.load(x, (0, 0), shape), axis))


def arguments(shape, axis, dtype=np.float32):
    return small_numbers(shape, dtype), np.zeros(shape[1 - axis], dtype), shape, axis


@pytest.mark.parametrize(
    ("shape", "axis", "shuffles", "barriers"),
    [((1, 4096), 1, 5, 2), ((1, 128), 1, 5, 0), ((32, 128), 1, 2 * 4, 0), ((32, 128), 0, 8 * 1, 2)],
    ids=str,
)
def test_cuda_shuffles_and_then_exchanges_at_most_once(shape, axis, shuffles, barriers):
    program = lowered(total, *arguments(shape, axis))
    assert (count(program, ops.SUBGROUP_SHUFFLE), count(program, ops.BARRIER)) == (shuffles, barriers)


@pytest.mark.parametrize(("width", "shuffles", "barriers"), [(32, 5, 2), (8, 3, 2), (1, 0, 8)])
def test_a_shader_shuffles_as_far_as_its_subgroups_reach(width, shuffles, barriers):
    shader = to_shader(translation(total, *arguments((1, 4096), 1)), Dialect(shuffle_width=width))
    text = emitter.emit(shader).code
    assert (text.count("subgroupShuffle("), text.count("workgroupBarrier(")) == (shuffles, barriers)


@pytest.mark.parametrize("width", [1, 32])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(2, 700), (20, 37), (300, 3)], ids=str)
def test_the_exchange_is_right_and_has_no_race(shape, axis, width):
    results, expected = interpreted(partial(to_registers, shuffle_width=width), total, 1, *arguments(shape, axis))
    np.testing.assert_array_equal(results["out"], expected["out"])


@pytest.mark.parametrize("axis", [0, 1])
def test_the_layout_of_three_warpgroups_is_reduced_by_shuffles_too(axis):
    def lower(program):
        layout = Axis(96, run=1, band=8, repeats=2), Axis(4, run=2, band=4)
        spread = MultiplyingTiles(program, layout, shuffle_width=32).run()
        assert count(spread, ops.SUBGROUP_SHUFFLE)
        return spread

    results, expected = interpreted(lower, total, 1, *arguments((192, 12), axis))
    np.testing.assert_array_equal(results["out"], expected["out"])


@only_on("cuda", "webgpu")
@for_dtypes(kp.i64, kp.f64)
def test_a_wide_number_is_shuffled_whole(device, dtype):
    require(device, dtype)
    x, out, *rest = arguments((3, 200), 1, dtype)
    x = x * (2**33 + 1)
    total[1](x, out, *rest, device=device)
    np.testing.assert_array_equal(out, x.sum(1))


@only_on("cuda", "webgpu")
@pytest.mark.parametrize("fast_math", [False, True])
def test_every_thread_gets_the_same_bits(device, fast_math):
    @kp.kernel(fast_math=fast_math)
    def spread_dot(x, y, out):
        at = kp.global_id(), 0
        dot = tile.sum(tile.load(x, at, (1, 32)) * tile.load(y, at, (1, 32)), 1)
        tile.store(out, at, dot + tile.zeros(32))

    x, y, out = np.random.default_rng(0).normal(size=(3, 50, 32)).astype(np.float32)
    spread_dot[50](x, y, out, device=device)
    np.testing.assert_array_equal(out, out[:, :1].repeat(32, 1))
    np.testing.assert_allclose(out[:, 0], (x * y).sum(1), atol=1e-5)
