"""A GPU combines updates in the warp and in shared memory before they reach an array."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.ir import ops
from kernelpy.testing.programs.schedules import on_a_tiny_gpu
from tests.support.compiling import count, lowered
from tests.support.devices import only_on

LARGE = 2**20
on_gpus = only_on("cuda", "webgpu", "vulkan")


def histogram(x, bins):
    bins[x[kp.global_id()]] += 1


def total(x, out):
    out[0] += x[kp.global_id()]


def row_sums(x, out):
    out[kp.global_id(0)] += x[kp.global_id(0), kp.global_id(1)]


def moments(x, out):
    for k in range(len(out)):
        out[k] += x[kp.global_id()] + k


def ranks(x, bins, out):
    out[kp.global_id()] = kp.atomic_add(bins, x[kp.global_id()], 1)


def places(function, *shapes, grid):
    program = lowered(kp.kernel(function), *(np.zeros(shape, np.int32) for shape in shapes), grid=grid)
    return [*program.combined_in.values()]


@pytest.mark.parametrize(
    ("function", "shapes", "grid", "expected"),
    [
        (histogram, (8, 256), LARGE, ("shared memory",)),
        (histogram, (8, 100_000), LARGE, ("the warp",)),
        (histogram, (8, 256), 1000, ("the warp",)),
        (total, (8, 1), LARGE, ("the warp", "shared memory")),
        (row_sums, ((2, 8), 100_000), (LARGE, 8), ("the warp",)),
        (moments, (8, 5), LARGE, ("the warp", "shared memory")),
    ],
)
def test_where_updates_are_combined(function, shapes, grid, expected):
    assert places(function, *shapes, grid=grid) == [expected]


def test_an_update_whose_old_value_is_used_is_left_alone():
    assert places(ranks, 8, 256, 8, grid=LARGE) == []


def test_the_neighbours_of_a_sum_share_one_register():
    program = lowered(kp.kernel(total), np.zeros(8, np.int32), np.zeros(1, np.int32), grid=LARGE)
    assert program.coarsening == 4
    assert count(program, ops.ATOMIC_ADD) == 2  # one to the table, and one from it


def test_a_kernel_compiles_again_when_its_array_outgrows_the_table():
    kernel, x = kp.kernel(histogram), np.zeros(8, np.int32)
    assert "bins_table[1024]" in kernel.source("cuda", x, np.zeros(1024, np.int32), grid=LARGE)
    assert "bins_table[4096]" in kernel.source("cuda", x, np.zeros(1025, np.int32), grid=LARGE)


@on_gpus
def test_one_kernel_at_sizes_on_both_sides_of_each_limit(device):
    kernel = kp.kernel(histogram)
    for n, size in [(300_007, 1024), (300_007, 1025), (300_007, 20_000), (100, 7), (40_000, 7)] * 2:
        x = np.random.default_rng(n).integers(-size, size, n, np.int32)
        bins = kp.asarray(np.ones(size, np.int32), device=device)
        kernel[n](kp.asarray(x, device=device), bins)
        np.testing.assert_array_equal(bins.numpy(), 1 + np.bincount(x % size, minlength=size))


@on_gpus
@pytest.mark.parametrize("dtype", [kp.i32, kp.f32], ids=str)
@pytest.mark.parametrize("n", [1, 255, 2049])
def test_sums_over_a_ragged_grid(device, dtype, n):
    x = np.random.default_rng(n).integers(-9, 9, (3, n)).astype(dtype)
    outs = [np.ones(size, dtype) for size in (1, 3, 5)]
    with on_a_tiny_gpu():
        kp.kernel(total)[n](x[0], outs[0], device=device)
        kp.kernel(row_sums)[3, n](x, outs[1], device=device)
        kp.kernel(moments)[n](x[0], outs[2], device=device)
    for out, expected in zip(outs, (x[0].sum(), x.sum(1), x[0].sum() + n * np.arange(5)), strict=True):
        np.testing.assert_array_equal(out, 1 + expected)


@on_gpus
def test_equal_indices_that_are_not_adjacent_are_each_counted_once(device):
    x = np.tile(np.int32([5, 9, 5, 5, 9, 70_000, 5]), 37)
    kp.kernel(histogram)[len(x)](x, bins := np.zeros(70_001, np.int32), device=device)
    np.testing.assert_array_equal(bins, np.bincount(x))


@only_on("cuda")
def test_untouched_elements_and_subnormal_terms_keep_their_bits(device):
    def add(where, x, out):
        out[where[kp.global_id()]] += x[kp.global_id()]

    out = np.float32([-0.0, -0.0, -0.0, 0])
    with on_a_tiny_gpu():
        kp.kernel(add)[4](np.int32([1, 2, 3, 3]), np.float32([-0.0, 0, 1e-45, 1e-45]), out, device=device)
    assert out.tobytes() == np.float32([-0.0, -0.0, 0, 3e-45]).tobytes()


@on_gpus
def test_a_bad_index_is_reported_and_not_kept_in_the_table(device):
    x = np.zeros(3000, np.int32)
    x[2500] = 7
    with on_a_tiny_gpu(), pytest.raises(IndexError, match="index 7 is out of range for axis 0 of bins"):
        kp.kernel(histogram)[len(x)](x, np.zeros(7, np.int32), device=device)


@on_gpus
def test_explain_says_so(device):
    text = kp.kernel(histogram).explain(np.zeros(8, np.int32), np.zeros(9, np.int32), grid=LARGE, device=device)
    assert "bins: atomic update, combined in shared memory" in text
    assert "turns: at most 1024 workgroups" in text


def scale(x, w, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j] * w[j]


@pytest.mark.parametrize("target", ["cuda", "wgsl"])
def test_a_shared_weights_gradient_is_summed_in_a_table(target):
    x, out, d_out = np.zeros((3, 2, 512), np.float32)
    w, d_w = np.zeros((2, 512), np.float32)
    text = kp.vjp(kp.kernel(scale)).source(target, x, w, out, grads={"out": d_out, "w": d_w}, grid=(4096, 512))
    assert "sums_w_table" in text


@on_gpus
def test_that_gradient_keeps_its_digits(device):
    x, d_w = np.full((30_000, 12), 0.1, np.float32), np.ones(12, np.float32)
    with on_a_tiny_gpu():
        grads = {"out": np.ones_like(x), "w": d_w}
        kp.vjp(kp.kernel(scale))[x.shape](x, np.ones(12, np.float32), x.copy(), grads=grads, device=device)
    np.testing.assert_allclose(d_w, 3001, 2e-6)


def test_small_workgroups_are_more_at_a_time():
    program = lowered(kp.kernel(workgroup=32)(total), np.zeros(8, np.int32)[::-1], np.zeros(1, np.int32), grid=LARGE)
    assert program.resident_groups == 4096


def test_a_table_leaves_a_portable_shader_room_for_its_own_scratch():
    @kp.kernel(workgroup=256)
    def staged(x, bins, words: kp.Const):
        part = kp.shared(words, kp.i32)
        part[kp.local_id()] = x[kp.global_id()]
        kp.barrier()
        bins[part[255 - kp.local_id()]] += 1

    x, bins = np.zeros((2, 256), np.int32)
    assert "bins_table" in staged.source("wgsl", x, bins, 3000, grid=LARGE)
    assert "bins_table" not in staged.source("wgsl", x, bins, 3072, grid=LARGE)
