"""The CPU turns tiles in registers, and reads a left factor where it lies. Both must stop at an array's edges."""

import itertools

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from tests.support.devices import only_on
from tests.support.values import assert_same, for_dtypes, padded, signed

pytestmark = only_on("cpu")


@for_dtypes(kp.bool, kp.i8, kp.f16, kp.f32, kp.f64)
def test_a_transpose_of_ragged_squares(device, dtype):
    @kp.kernel
    def turn(x, out):
        tile.store(out, (0, 0), tile.load(x, (-1, 2), (37, 70)).T)

    x, out = signed((40, 60), dtype), np.ones((70, 37), dtype)
    turn[1](x, out, device=device)
    assert_same(out, padded(x, (-1, 2), (37, 70)).T)


@pytest.mark.parametrize("origin", [(0, 0), (-7, -3), (30, 15), (-40, 0), (50, 0), (0, -30), (0, 25)], ids=str)
def test_a_held_factor_times_a_streamed_one(device, origin):
    """Attention's shape, which is turned."""

    @kp.kernel
    def scores(a, b, out, row, column):
        held, total = tile.load(a, (0, 0), (32, 24)), tile.full((32, 29), 3, kp.f32)
        for _ in range(len(a) // 16):
            total = total * 2 + held @ tile.load(b, (row, column), (29, 24)).T
        tile.store(out, (0, 0), total)

    a, out = signed((32, 24), kp.f32), np.zeros((32, 29), np.float32)
    surroundings = np.full((145, 120), np.nan, np.float32)
    b = surroundings[50:95, 50:70]
    b[:] = signed(b.shape, kp.f32, seed=1)
    scores[1](a, b, out, *origin, device=device)
    assert_same(out, 12 + 3 * (a @ padded(b, origin, (29, 24)).T))


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("is_turned", [False, True])
def test_factors_of_different_depths(device, rows, is_turned):
    """Only so much of the shallower is packed, and the first launch leaves large numbers beyond that."""

    @kp.kernel
    def multiply(a, b, out):
        right = tile.load(b, (0, 0), (128, 128))
        tile.store(out, (0, 0), tile.load(a, (0, 0), (rows, 128)) @ (right.T if is_turned else right))

    out = np.zeros((rows, 128), np.float32)
    for left, right in [(128, 128), (5, 128), (128, 5)]:
        a, b = np.full((rows, left), left, np.float32), np.ones((right, 128), np.float32)
        multiply[1](a, b.T.copy() if is_turned else b, out, device=device)
        assert_same(out, np.full_like(out, left * min(left, right)))


@pytest.mark.parametrize("shape", [(48, 32, 512), (13, 20, 530)], ids=str)
def test_few_rows_of_a_flat_tile_times_a_wide_one(device, shape):
    """The number of rows chooses the way. A launch on NaNs comes first, so that what it packed would show."""
    height, depth, width = shape

    @kp.kernel
    def multiply(a, b, out, step, column):
        product = tile.load(a, (0, step), (height, depth)) @ tile.load(b, (step, column), (depth, width))
        tile.store(out, (0, 0), tile.columns(width) + product)

    out = np.zeros((height, width), np.float32)
    for rows, steps, origin in itertools.product((1, 5, 8, 12, 13, 48), (3, 40), [(0, 0), (-2, -9), (1, 300)]):
        multiply[1](*(np.full(x, np.nan, np.float32) for x in ((height, 40), (40, 600))), out, 0, 0, device=device)
        a, b = signed((rows, steps), kp.f32), signed((steps, 600), kp.f32, seed=1)
        multiply[1](a, b, out, *origin, device=device)
        expected = padded(a, (0, origin[0]), (height, depth)) @ padded(b, origin, (depth, width))
        assert_same(out, expected + np.arange(width, dtype=np.float32))


@pytest.mark.parametrize("shape", [(16, 512, 64), (5, 530, 7)], ids=str)
def test_few_rows_of_a_deep_tile_times_a_transposed_one(device, shape):
    """A launch on NaNs comes first, so that what it packed would show."""
    height, depth, width = shape

    @kp.kernel
    def multiply(a, b, out, row, step):
        product = tile.load(a, (row, step), (height, depth)) @ tile.load(b, (row, step), (width, depth)).T
        tile.store(out, (0, 0), tile.columns(width) + product)

    out = np.zeros((height, width), np.float32)
    for rows, steps, origin in itertools.product((1, 5, 7, 16), (3, 600), [(0, 0), (-2, -9), (6, 300)]):
        multiply[1](*np.full((2, 70, 600), np.nan, np.float32), out, 0, 0, device=device)
        a, b = signed((rows, steps), kp.f32), signed((66, steps), kp.f32, seed=1)
        multiply[1](a, b, out, *origin, device=device)
        expected = padded(a, origin, (height, depth)) @ padded(b, origin, (width, depth)).T
        assert_same(out, expected + np.arange(width, dtype=np.float32))


def test_a_load_sees_no_later_store(device):
    @kp.kernel
    def move(x, y, z):
        shape = 3, 150
        tile.store(x, (1, 1), tile.load(x, (0, 0), shape) + 1)
        before = tile.load(y, (0, 0), shape)
        tile.store(y, (0, 0), tile.zeros(shape))
        tile.store(y, (0, 0), before + 1)
        tile.store(z, (0, 0), tile.load(z, (0, 0), shape) + 1)

    arrays = signed((3, 4, 151), kp.f32)
    expected, corners = arrays.copy(), arrays[:, :3, :150] + 1
    expected[0, 1:, 1:], expected[1:, :3, :150] = corners[0], corners[1:]
    move[1](*arrays, device=device)
    assert_same(arrays, expected)


@pytest.mark.parametrize("fill", [0, 2])
def test_a_held_right_factor_that_hangs_over_an_edge(device, fill):
    @kp.kernel
    def multiply(a, b, out, column):
        held = tile.load(b, (0, column), (24, 200), fill=fill)
        tile.store(out, (0, 0), tile.sum(held, 0) + 1 + tile.load(a, (0, 0), (30, 24)) @ held)

    a, b, out = signed((30, 24), kp.f32), signed((24, 130), kp.f32, seed=1), np.zeros((30, 200), np.float32)
    for column in (-70, 0, 65, 66, 130):
        multiply[1](a, b, out, column, device=device)
        held = padded(b - fill, (0, column), (24, 200)) + fill
        assert_same(out, held.sum(0) + 1 + a @ held)
