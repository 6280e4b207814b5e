"""Softmax and layer norm."""

import math

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import assert_same


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def softmax(x, axis):
    weights = np.exp(x.astype(np.float64))
    return weights / weights.sum(axis, keepdims=True)


def standardised(x, eps):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


# In a workgroup's registers, or a CPU's cache; in columns; and too long for either.
@pytest.mark.parametrize(("shape", "axis"), [((3, 1000), 1), ((20, 7), 0), ((70, 67), 0)], ids=str)
def test_softmax(device, shape, axis):
    x = normal(*shape)
    np.testing.assert_allclose(kp.lib.softmax(x, axis, device=device), softmax(x, axis), rtol=2e-6)


def test_softmax_of_extreme_rows(device):
    inf, nan = math.inf, math.nan
    x = np.float32([[-inf, 0, 0], [1.1e12, 0.3e12, 0], [-inf, -inf, -inf], [nan, 1, 2], [2, 1, nan], [0, inf, 0]])
    assert_same(kp.lib.softmax(x, device=device), [[0, 0.5, 0.5], [1, 0, 0], *[[nan] * 3] * 4])


@pytest.mark.parametrize(("shape", "axis"), [((3, 1000), 1), ((70, 67), 0)], ids=str)
def test_log_softmax_beside_a_large_offset(device, shape, axis):
    x = normal(*shape) + 4096
    expected = np.log(softmax(x - 4096, axis))
    np.testing.assert_allclose(kp.lib.log_softmax(x, axis, device=device), expected, rtol=1e-6, atol=1e-6)


def test_log_softmax_of_extreme_rows(device):
    inf, nan = math.inf, math.nan
    x = np.float32([[-inf, 0, -500], [-inf, -inf, -inf], [nan, 1, 2], [2, 1, nan], [0, inf, 0]])
    assert_same(kp.lib.log_softmax(x, device=device), [[-inf, 0, -500], *[[nan] * 3] * 4])


def test_softmax_of_16_bit_floats_is_rounded_once(device):
    x = normal(20, 7).astype(np.float16)
    result = kp.lib.softmax(x, 0, device=device)
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, softmax(x, 0), rtol=2**-11 + 2e-6)


@pytest.mark.parametrize("shape", [(9, 77), (1, 70_001)], ids=str)
def test_layer_norm(device, shape):
    x, (weight, bias) = normal(*shape), normal(2, shape[-1])
    expected = standardised(x, 0.1) * weight + bias
    np.testing.assert_allclose(kp.lib.layer_norm(x, weight, bias, 0.1, device=device), expected, rtol=1e-6, atol=1e-6)


def test_layer_norm_takes_an_eps_that_f32_cannot_hold(device):
    found = kp.lib.layer_norm(np.float32([[3, 3], [1, 5]]), eps=1e-50, device=device)
    np.testing.assert_allclose(found, [[0, 0], [-1, 1]], rtol=1e-6)


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(device):
    x = np.float32([[10_000, 10_001, 10_002, 10_005]])
    np.testing.assert_allclose(kp.lib.layer_norm(x, device=device), standardised(x, 1e-5), rtol=1e-6)


@pytest.mark.parametrize("length", [77, 1000, 70_001])
def test_layer_norm_of_a_constant_is_zero_though_its_mean_rounds(device, length):
    x = np.full((2, length), [[1000.1], [-3.3]], np.float32)
    np.testing.assert_allclose(kp.lib.layer_norm(x, device=device), 0, atol=1e-7)


def test_layer_norm_is_nan_and_not_zero_if_the_variance_overflows(device):
    assert np.isnan(kp.lib.layer_norm(np.float32([[1e20, -1e20, 0, 0]]), device=device)).all()


@pytest.mark.parametrize("dtype", [kp.i32, kp.u64], ids=str)
def test_integers_keep_differences_that_f32_would_round_away(device, dtype):
    require(device, dtype)
    small = np.array([[0, 1, 2, 5]], dtype.dtype)
    x = small + dtype(dtype.max - 9)
    np.testing.assert_allclose(kp.lib.softmax(x, device=device), softmax(small, 1), rtol=2e-6)
    np.testing.assert_allclose(kp.lib.layer_norm(x, device=device), standardised(small, 1e-5), rtol=1e-6, atol=1e-7)


def test_a_weight_must_match_the_last_axis():
    with pytest.raises(ValueError, match=r"weight has the shape \(2,\)"):
        kp.lib.layer_norm(normal(2, 3), normal(2))
