"""A sum or a product has its true value, or raises. It wraps only in a dtype that the caller chose."""

import math

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.support.adapters import without_64_bits
from tests.support.devices import only_on, require
from tests.support.values import assert_same

LARGEST = 2**31 - 1


@pytest.fixture
def without_i64(device):
    return without_64_bits(device)


def test_integers_give_numpys_value_and_dtype(device):
    require(device, kp.i64)
    x = np.int32([[LARGEST, LARGEST, 2], [-LARGEST, 3, -LARGEST]])
    for ours, theirs in (kp.lib.sum, np.sum), (kp.lib.prod, np.prod), (kp.lib.cumsum, np.cumsum):
        assert_same(ours(x, 1, device=device), theirs(x, 1, np.int64))
    assert_same(kp.lib.cumprod(np.full(6, 255, np.uint8), device=device), 255 ** np.arange(1, 7, dtype=np.uint64))


@only_on("cpu", "cuda")
def test_the_sum_of_a_white_image(device):
    assert kp.lib.sum(np.full((4200, 4200), 255, np.uint8), device=device) == 4200 * 4200 * 255


@only_on("webgpu")
def test_an_adapter_without_i64_gives_the_exact_32_bit_value_or_raises(without_i64):
    x = np.int32([[LARGEST, -2, -LARGEST], [-1, 65536, 32768]])
    assert_same(kp.lib.sum(x, 1, device=without_i64), np.int32([-2, 98303]))
    assert_same(kp.lib.cumprod(x[1], device=without_i64), np.int32([-1, -65536, -(2**31)]))
    assert_same(kp.lib.cumsum(np.uint8([255, 255]), device=without_i64), np.uint32([255, 510]))
    for function in kp.lib.sum, kp.lib.prod, kp.lib.cumsum, kp.lib.cumprod:
        with pytest.raises(OverflowError, match=r"does not fit in i32.*dtype="):
            function(np.int32([LARGEST, 2]), device=without_i64)
    assert kp.lib.sum(np.int32([LARGEST, 1]), dtype=kp.i32, device=without_i64) == -(2**31)


@pytest.mark.parametrize(
    ("shape", "axis"), [pytest.param((20_001,), 0, marks=pytest.mark.slow), ((2, 150, 3), 1)], ids=str
)
def test_parts_of_a_checked_sum_may_overflow(device, shape, axis):
    x = np.full(shape, LARGEST, np.int32)
    np.moveaxis(x, axis, 0)[1::2] *= -1  # a thread that takes every 32nd meets only one sign
    options = {"dtype": kp.i32, "checked": True, "device": device}
    assert_same(kp.lib.sum(x, axis, keepdims=True, **options), x.sum(axis, np.int32, keepdims=True))
    assert_same(kp.lib.cumsum(x, axis, **options), x.cumsum(axis, np.int32))
    np.moveaxis(x, axis, 0)[-3:] = LARGEST
    for function in kp.lib.sum, kp.lib.cumsum:
        with pytest.raises(OverflowError):
            function(x, axis, **options)


@pytest.mark.parametrize("dtype", [kp.i8, kp.u32, kp.i64], ids=str)
def test_the_ends_of_a_checked_dtype(device, dtype):
    require(device, dtype)

    def of(function, *values):
        return function(np.array(values, dtype.dtype), dtype=dtype, checked=True, device=device)

    root = 2 ** (dtype.bits // 2)
    assert of(kp.lib.sum, dtype.max - 1, 1, 0, 0) == dtype.max
    assert of(kp.lib.sum, dtype.min, 0, 0, 0) == dtype.min
    assert of(kp.lib.prod, dtype.max, 1, 1, 1) == dtype.max
    assert of(kp.lib.prod, dtype.max, dtype.max, dtype.max, 0) == 0
    for function, *values in (kp.lib.sum, dtype.max, 1, 0, 0), (kp.lib.prod, root, root, 1, 1):  # the second wraps to 0
        with pytest.raises(OverflowError):
            of(function, *values)
    if dtype.min:
        for function, *values in (kp.lib.sum, dtype.min, -1, 0, 0), (kp.lib.prod, dtype.min, -1, 1, 1):
            with pytest.raises(OverflowError):
                of(function, *values)


@pytest.mark.parametrize(
    ("dtype", "exponent"), [(kp.f32, 100), pytest.param(kp.f64, 1000, marks=pytest.mark.slow)], ids=str
)
def test_a_part_of_a_product_of_floats_does_not_overflow(device, dtype, exponent):
    require(device, dtype)
    large = 2.0**exponent
    x = np.array([large, -1 / large] * 5000 + [3 * large], dtype.dtype)
    assert kp.lib.prod(x, device=device) == 3 * large
    assert_same(kp.lib.cumprod(x, device=device), x.cumprod())


@only_on("reference", "cpu", "cuda")
def test_products_at_the_ends_of_the_range(device):
    inf, tiny = math.inf, 2.0**-149
    x = np.float32([[1e38, 1e38, 0], [inf, tiny, -1], [inf, 0, 1], [1e38, 4, 1], [tiny, 2**100, 2**50], [tiny, 6, 0.5]])
    assert_same(kp.lib.prod(x, 1, device=device), [0, -inf, math.nan, inf, 2, 3 * tiny])


def test_a_tensor_keeps_the_standards_dtype_and_is_exact_or_raises(device):
    x = T.arange(100_000, device=device)
    assert (total := x[:60_000].sum()).dtype is T.int32
    assert total.item() == 1_799_970_000
    assert T.sum(x, dtype=T.int32).item() == 4_999_950_000 - 2**32
    assert T.sum(T.full(3, 200, dtype=T.uint8, device=device)).dtype is T.uint32
    assert T.mean(x).item() == pytest.approx(49_999.5)
    with pytest.raises(OverflowError, match="does not fit in i32"):
        x.sum().item()
    for function in T.prod, T.cumulative_sum, T.cumulative_prod:
        with pytest.raises(OverflowError, match="does not fit in i32"):
            function(T.asarray([LARGEST, 2], device=device)).numpy()
