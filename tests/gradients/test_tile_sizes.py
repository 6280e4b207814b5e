"""The stages of a backward pass have tiles and grids of their own. Small integers keep every sum exact."""

import re

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel, tile
from tests.gradients.test_tile_stages import empty, stages, writes
from tests.support.devices import only_on
from tests.support.tile_kernels import matmul

bfloat16 = ml_dtypes.bfloat16


@kernel
def banded(q, k, v, out, before, rows: kp.Const, keys: kp.Const, dim: kp.Const):
    """Only the bounds of its loop say which keys count."""
    first = kp.global_id() * rows
    query, total = tile.load(q, (first, 0), (rows, dim)), tile.zeros((rows, dim))
    for start in range(first - before, min(first + 1, len(k) - 9), keys):
        is_even = (first + tile.rows(rows) - start - tile.columns(keys)) % 2 == 0
        scores = kp.where(is_even, query @ tile.load(k, (start, 0), (keys, dim)).T, 0)
        total += scores.astype(v.dtype) @ tile.load(v, (start, 0), (keys, dim))
    tile.store(out, (first, 0), total)


def signs(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


def products(stage):
    return re.findall(r"f32\[(\d+, \d+)\] = tile_dot k=(\d+)", stage)


def assert_banded(device, dtype, length, before, rows, keys, dim):
    q, k, v, seed = arrays = signs(4, length, dim)
    query, key = np.indices((length, length))
    first = query // rows * rows
    start = key - (key - first + before) % keys
    is_seen = (first - before <= start) & (start < np.minimum(first + 1, length - 9)) & ((query - key) % 2 == 0)
    d_scores = is_seen * (seed @ v.T)
    expected = {"q": d_scores @ k, "k": d_scores.T @ q, "v": (is_seen * (q @ k.T)).T @ seed}
    grads, narrow = {name: np.ones_like(q) for name in expected}, arrays.astype(dtype)
    given = *narrow[:3], np.empty_like(narrow[0]), before, rows, keys, dim
    kp.vjp(banded)[-(-length // rows)](*given, grads={"out": narrow[3], **grads}, device=device)
    np.testing.assert_equal(grads, {name: x + 1 for name, x in expected.items()})


@pytest.mark.slow
def test_a_loop_that_starts_between_two_owners(device):
    for before in (-1, 5, 8):
        assert_banded(device, np.float32, 27, before, rows=4, keys=4, dim=2)


@pytest.mark.slow
@only_on("cpu", "cuda", "webgpu")
def test_owners_that_are_joined_and_split(device):
    for before in (128, 333):
        assert_banded(device, bfloat16, 1100, before, rows=128, keys=64, dim=32)


@pytest.mark.slow
@only_on("cpu", "cuda", "webgpu")
@pytest.mark.parametrize(("dtype", "rows", "keys", "dim"), [(np.float32, 4, 4, 2), (bfloat16, 128, 64, 32)])
def test_a_nan_reaches_only_the_keys_that_its_thread_loads(device, dtype, rows, keys, dim):
    length, before = 9 * rows, rows + 1
    q, k, v, seed = np.ones((4, length, dim), dtype)
    q[3 * rows] = np.nan
    grads = {name: np.zeros(q.shape, np.float32) for name in "qkv"}
    kp.vjp(banded)[9](q, k, v, q.copy(), before, rows, keys, dim, grads={"out": seed, **grads}, device=device)
    starts = range(3 * rows - before, 3 * rows + 1, keys)
    assert np.isnan(grads["k"]).any(1).nonzero()[0].tolist() == [*range(starts[0], starts[-1] + keys)]


def test_the_owners_of_halves_have_rows_for_two_warpgroups_and_shallow_products():
    def owners(length, dim):
        arrays = {name: empty(length, dim, dtype=bfloat16) for name in ("q", "k", "v", "out")}
        return stages(banded, length // 128, "out q k v", **arrays, before=700, rows=128, keys=64, dim=dim)[1:]

    (long,), (short,) = owners(2**14, 128), owners(2**10, 128)
    assert sorted(products(long)) == [("128, 128", "64")] * 2 + [("64, 128", "128")] * 2
    assert writes(long) == [("store", "d_k"), ("store", "d_v")]
    assert writes(short) == [("atomic_add", "d_k"), ("atomic_add", "d_v")]
    assert [len(writes(stage)) for stage in owners(2**14, 256)] == [1, 1]


def test_the_gradients_of_a_large_product_have_the_largest_tiles():
    arrays = {name: empty(4096, 4096, dtype=bfloat16) for name in ("a", "b", "out")}
    found = stages(matmul, (32, 32), "out a b", **arrays, side=128, depth=32)
    assert [products(stage) for stage in found] == [[("256, 128", "64")], [("128, 256", "64")]]


@kernel
def scaled(x, gain, out):
    tile.store(out, (kp.global_id(), 0), tile.load(x, (kp.global_id(), 0), (1, 8)) * tile.load(gain, 0, 8))


def test_a_tile_that_every_thread_reads_is_summed_over_several():
    (only,) = stages(scaled, 9000, "out x gain", x=empty(9000, 8), gain=empty(8), out=empty(9000, 8))
    assert re.search(r"tile_load @gain.*\n  loop for .*\n  tile_atomic_add @\w+_gain", only, re.DOTALL)


@pytest.mark.slow
@only_on("cpu", "cuda", "webgpu")
@pytest.mark.parametrize("rows", [515, 70_001])
def test_and_that_sum_is_right(device, rows):
    (x, seed), gain = signs(2, rows, 7), signs(7)
    grads = {"x": np.zeros_like(x), "gain": np.ones_like(gain)}
    kp.vjp(scaled)[rows](x, gain, np.empty_like(x), grads={"out": seed, **grads}, device=device)
    np.testing.assert_equal(grads, {"x": seed * gain, "gain": (seed * x).sum(0) + 1})


@pytest.mark.slow
def test_a_row_that_is_not_finite_reaches_a_factor_only_through_a_gradient(device):
    @kernel
    def normed(x, weights, out):
        rows = tile.load(x, (kp.global_id() * 4, 0), (4, 2))
        rows /= tile.sum(rows, 1)  # 0 / 0 beyond the edge
        for start in range(0, weights.shape[1], 2):
            tile.store(out, (kp.global_id() * 4, start), rows @ tile.load(weights, (0, start), (2, 2)))

    x, seed = np.float32([[1, 1], [0, 0], [3, 1]]), np.float32([[2, 2, 2], [0, 0, 1], [4, 0, 4]])
    gradient = np.zeros((2, 3), np.float32)
    kp.vjp(normed)[2](x, signs(2, 3), np.empty_like(seed), grads={"out": seed, "weights": gradient}, device=device)
    np.testing.assert_equal(gradient, [[4, 1, np.nan], [2, 1, np.nan]])


@pytest.mark.parametrize(("step", "summed"), [(128, set()), (1, {"x", "y"})])
def test_only_tiles_that_overlap_many_times_need_partial_sums(step, summed):
    @kernel
    def nested(x, y, out):
        first, total = kp.global_id() * 128, tile.zeros((128, 1))
        for start in range(0, len(y), step):
            dots = tile.zeros((128, 128))
            for d in range(0, x.shape[1], 8):
                dots += tile.load(x, (first, d), (128, 8)) @ tile.load(y, (start, d), (128, 8)).T
            total += tile.sum(dots * dots, 1)
        tile.store(out, first, total)

    (only,) = stages(nested, 128, "out x y", x=empty(2**14, 64), y=empty(2**14, 64), out=empty(2**14))
    assert set(re.findall(r"@sums_(\w)\b", only)) == summed
    assert not re.search(r"tile_atomic_add @\w+, is_transposed=True", only)
