"""Sums, extremes, their positions, and prefix sums."""

import math

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.lib.along_axes import single_pass
from kernelpy.lib.operands import Place
from kernelpy.lib.reducers import summing
from tests.support.devices import only_on, require
from tests.support.values import assert_same, random_bits, small_numbers

# Short rows, rows of whole vectors, a row of several uneven segments, and columns of several segments.
SHAPES = [((70, 3), 1), ((9, 200), 1), ((20_001,), 0), ((2, 150, 67), 1)]


@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
def test_every_schedule(device, shape, axis):
    x = small_numbers(shape, below=3000) - 1500
    assert_same(kp.lib.sum(x, axis, dtype=kp.i32, keepdims=True, device=device), x.sum(axis, np.int32, keepdims=True))
    assert_same(kp.lib.cumsum(x, axis, dtype=kp.i32, device=device), x.cumsum(axis, np.int32))
    assert_same(kp.lib.argmax(x // 500, axis, device=device), np.asarray((x // 500).argmax(axis), np.int32))


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0)], ids=["row", "columns"])
def test_a_million_tenths(device, shape, axis):
    total = kp.lib.sum(np.full(shape, 0.1, np.float32), axis, device=device)
    np.testing.assert_allclose(total, 100_000, rtol=1e-6)


def test_nan_wins_and_zeros_have_an_order(device):
    x = np.float32([[2, math.nan, 9, -math.nan], [0, -0.0, 0, 0], [-0.0, -0.0, 0, -0.0], [-5, -2, -math.inf, -2]])
    assert_same(kp.lib.max(x, 1, device=device), [math.nan, 0, 0, -2])
    assert_same(kp.lib.min(x, 1, device=device), [math.nan, -0.0, -0.0, -math.inf])
    assert_same(kp.lib.argmax(x, 1, device=device), x.argmax(1).tolist())
    assert_same(kp.lib.argmin(x, 1, device=device), x.argmin(1).tolist())


def test_the_least_float_of_several_segments(device):
    x = np.random.default_rng(0).normal(size=(150, 67)).astype(np.float16)
    assert_same(kp.lib.min(x, 0, device=device), x.min(0))


@pytest.mark.parametrize(("dtype", "wide"), [(kp.bool, kp.i64), (kp.u8, kp.u64), (kp.i64, kp.i64)], ids=str)
def test_integer_sums_are_64_bits_wide(device, dtype, wide):
    require(device, wide)
    x = (small_numbers(20) % 3 == 0 if dtype == kp.bool else random_bits(20, dtype)).reshape(5, 4)
    assert_same(kp.lib.sum(x, 1, device=device), x.sum(1, wide.dtype))
    assert_same(kp.lib.max(x, 1, device=device), x.max(1))


def test_16_bit_floats_are_rounded_once(device):
    x = np.array([[256, 1, 1, 1]], kp.bf16)
    assert_same(kp.lib.sum(x, 1, device=device), [260])
    assert_same(kp.lib.cumsum(x, 1, device=device), x.astype(np.float32).cumsum(1).astype(kp.bf16))


@pytest.mark.parametrize(("shape", "axis"), [((9, 200), 1), ((20_001,), 0)], ids=str)
def test_products(device, shape, axis):
    x = 2 * small_numbers(shape, below=50) + 1  # odd, so that no product wraps to 0
    assert_same(kp.lib.prod(x, axis, dtype=kp.i32, keepdims=True, device=device), x.prod(axis, np.int32, keepdims=True))
    assert_same(kp.lib.cumprod(x, axis, dtype=kp.i32, device=device), x.cumprod(axis, np.int32))


@pytest.mark.parametrize(
    ("values", "given", "dtype"),
    [([2048, 1, 60_000, 60_000], kp.f16, kp.f32), ([255] * 5, kp.u8, kp.i64), ([1.9, 2.9, -3.5], kp.f32, kp.i8)],
    ids=str,
)
def test_a_sum_in_another_dtype(device, values, given, dtype):
    require(device, dtype)
    x = np.array([values], given)
    assert_same(kp.lib.sum(x, 1, dtype=dtype, device=device), x.sum(1, dtype.dtype))
    assert_same(kp.lib.cumsum(x, 1, dtype=dtype, device=device), x.cumsum(1, dtype.dtype))


def test_a_sum_cannot_give_bools():
    with pytest.raises(TypeError, match="any and all"):
        kp.lib.sum(np.ones(3), dtype=bool)


def test_empty_arrays(device):
    x = np.zeros((0, 3), np.float32)
    assert_same(kp.lib.prod(x, 0, device=device), [1, 1, 1])
    assert kp.lib.sum(x, device=device) == 0
    assert_same(kp.lib.sum(x, 0, device=device), [0, 0, 0])
    assert kp.lib.max(x, 1, device=device).shape == kp.lib.cumsum(x, device=device).shape == (0,)
    for function in (kp.lib.max, kp.lib.argmin):
        with pytest.raises(ValueError, match="no elements"):
            function(x, 0, device=device)


@only_on("reference", "cpu", "cuda")
@pytest.mark.parametrize("shape", [(1, 90_001), (2, 41_000)], ids=str)
def test_a_single_pass_through_three_levels(device, shape, monkeypatch):
    monkeypatch.setattr(single_pass, "_FAN_OUT", 2 if shape[0] > 1 else 3)
    x, place = small_numbers(shape, below=3000) - 1500, Place.of(device)
    sums = single_pass.scan(place, place.to_device(x), summing(kp.i32), kp.i32)
    assert_same(place.to_caller(sums), x.cumsum(1, np.int32))


@only_on("cuda")
def test_long_prefix_sums_are_accurate_and_repeat_exactly(device):
    x = np.random.default_rng(0).random(20_000_003, np.float32)
    on_device = kp.asarray(x, device=device)
    first, *others = (kp.lib.cumsum(on_device).numpy() for _ in range(4))
    np.testing.assert_allclose(first, x.cumsum(dtype=np.float64), rtol=1e-6)
    for other in others:
        assert_same(other, first)
