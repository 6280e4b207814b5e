"""A product whose factor is gathered, as a convolution's is, moves whole runs of it on each device."""

import re

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.analysis.contiguity import Contiguity
from kernelpy.ir import ops
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import instructions
from kernelpy.passes.reciprocals import multiply_by_reciprocals
from tests.support.compiling import count, interpreted, lowered, pack_bytes, translation
from tests.support.values import assert_same, signed


@kp.kernel(checked=False)
def convolve(x, weights, out, width: int, channels: kp.Const):
    """Along rows of this width, with three taps."""
    i = kp.global_id() * 128
    total = tile.zeros((128, 64))
    for k in range(0, 3 * channels, 64):
        pixel, column = i + tile.rows(128), k + tile.columns(64)
        shift = column // channels - 1
        is_inside = (pixel % width + shift >= 0) & (pixel % width + shift < width) & (shift < 2)
        patches = kp.where(is_inside, x[kp.where(is_inside, pixel + shift, 0), column % channels], 0)
        total += patches @ tile.load(weights, (k, 0), (64, 64))
    tile.store(out, (i, 0), total)


def arguments(dtype, channels):
    return *(np.zeros(shape, dtype) for shape in ((1024, channels), (3 * channels, 64), (1024, 64))), 32, channels


@pytest.mark.parametrize(("channels", "cache"), [(64, "cg"), (8, "ca")])
def test_the_producer_copies_packs_and_fills_in_the_zeros(channels, cache):
    text = convolve.source("cuda", *arguments(ml_dtypes.bfloat16, channels), grid=8)
    assert re.findall(r"cp\.async\.(c[ag])", text) == [cache] * (128 * 64 // 8 // 128)
    assert not re.search(r"\bx\[", text)  # no element is loaded singly


def test_a_checked_gather_under_masks_of_rows_and_columns_tests_no_index(device):
    @kp.kernel
    def multiply(x, weights, out, step):
        rows, columns = (kp.global_id() * 64 + tile.rows(64)) // step, tile.columns(64)
        has_row, has_column = rows < len(x), columns < x.shape[1]
        picked = x[kp.where(has_row, rows, 0), kp.where(has_column, columns, 0)]
        tile.store(out, (0, 0), kp.where(has_row & has_column, picked, 0) @ tile.load(weights, (0, 0), (64, 64)))

    x, weights, out = signed((20, 48), np.float16)[:, :43], np.eye(64, dtype=np.float16), np.ones((64, 64), np.float32)
    program = translation(multiply, x, weights, out, 2).optimised
    assert not count(program, ops.WRAP) and not count(program, ops.IN_RANGE)
    multiply[1](x, weights, out, 2, device=device)
    assert_same(out, np.pad(x.repeat(2, 0), [(0, 24), (0, 21)]).astype(np.float32))
    multiply[1](x, weights, out, -4, device=device)  # these rows count from the end
    assert_same(out[:, :43], x[np.arange(64) // -4].astype(np.float32))
    with pytest.raises(IndexError, match="is out of range for axis 0"):
        multiply[1](x, weights, out, -2, device=device)


def test_threads_without_tensor_cores_fetch_packs():
    assert pack_bytes(lowered(convolve, *arguments(np.float32, 64), grid=8))["load x"] == 16


def test_a_cpu_loads_each_row_as_vectors():
    @kp.kernel
    def multiply(x, rows, weights, out):
        picked = x[tile.load(rows, 0, (96, 1)), 64 + tile.columns(64)]
        tile.store(out, (0, 0), picked @ tile.load(weights, (0, 0), (64, 64)))

    x, weights, out = np.zeros((3, 128, 128), np.float32)
    assert "x: contiguous load" in str(multiply.explain(x, np.zeros(96, np.int32), weights, out, grid=1))


@pytest.mark.parametrize(
    ("expression", "is_constant", "counts"),
    [
        (lambda c, n: c + 8 * n, False, True),
        (lambda c, n: c + 4 * n, False, False),
        (lambda c, n: 8 * n - c, False, False),
        (lambda c, n: (c - 16) % 24, False, True),
        (lambda c, n: c % 12, False, False),
        (lambda c, n: c % -8, False, False),
        (lambda c, n: c & 27, False, False),
        (lambda c, n: c // 24 * n, True, False),
        (lambda c, n: c // -8, False, False),
        (lambda c, n: c >> 2, False, False),
        (lambda c, n: kp.i32(c < 8 * n), True, False),
        (lambda c, n: kp.i32(c <= 8 * n), False, False),
        (lambda c, n: kp.i32(c >= 8 * n), True, False),
        (lambda c, n: kp.where(c < 16, c, c + 8), False, True),
        (lambda c, n: kp.where(c < 12, c, c + 8), False, False),
    ],
)
def test_what_is_proved_of_runs_holds(expression, is_constant, counts):
    @kp.kernel
    def evaluate(out, n):
        tile.store(out, 0, expression(kp.i32(tile.columns(64)), n))

    out = np.zeros(64, np.int32)
    evaluate[1](out, np.int32(3), device="reference")
    runs = out.reshape(-1, 8)
    assert (runs == runs[:, :1]).all() == is_constant
    assert (runs == (runs[:, :1] & -8) + np.arange(8)).all() == counts
    program = translation(evaluate, out, np.int32(3)).optimised
    (stored,) = (Access.of(x.args).value for x in instructions(program.body) if x.op is ops.TILE_STORE)
    contiguity = Contiguity(program, 8)
    assert (contiguity.is_constant(stored), contiguity.counts(stored)) == (is_constant, counts)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_a_reciprocal_gives_the_quotient_and_the_remainder(dtype):
    @kp.kernel(checked=False)
    def divide(x, out, divisor):
        other = ~divisor
        for i in range(len(x)):
            out[i, 0], out[i, 1] = x[i] // divisor, x[i] % other

    edges = np.int64([0, 1, 2, 3, 7, 56, 641, 65537, 2**30, 2**31 - 2, 2**31 - 1, 2**31])
    x = np.concatenate([edges, -edges]).astype(dtype)
    assert not count(multiply_by_reciprocals(translation(divide, x, np.zeros((24, 2), dtype), x[1]).optimised), ops.MOD)
    for divisor in x:
        out = interpreted(multiply_by_reciprocals, divide, 1, x, np.zeros((24, 2), dtype), divisor)[0]["out"]
        with np.errstate(all="ignore"):
            assert_same(out, np.stack([x // divisor, x % ~divisor], 1))


@pytest.mark.parametrize(("least", "wraps"), [(0, 0), (-1, 1)])
def test_an_index_that_its_mask_keeps_in_range_never_counts_from_the_end(device, least, wraps):
    @kp.kernel
    def pick(x, indices, out):
        at = tile.load(indices, 0, 4)
        tile.store(out, 0, x[kp.where((at >= least) & (at < len(x)), at, 0)])

    x, indices, out = np.int32([5, 6, 7]), np.int32([-1, 2, 3, -2]), np.zeros(4, np.int32)
    assert count(translation(pick, x, indices, out).optimised, ops.WRAP) == wraps
    pick[1](x, indices, out, device=device)
    assert_same(out, [7 if wraps else 5, 7, 5, 5])
    with pytest.raises(IndexError, match="index 0 is out of range"):
        pick[1](x[:0], indices[1:], out, device=device)
