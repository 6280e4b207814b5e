"""Each test joins many functions into few kernels, since compiling them is what takes the time."""

import itertools
import math

import array_api_strict as strict
import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.support.pytorch import torch
from tests.support.tensors import check_against_torch, normal

# Each takes x in (0.1, 0.9), and y of either sign.
SMOOTH = {
    "arithmetic": lambda m, x, y: (x + y) * (x - y) / +x + -y * m.square(y) + m.reciprocal(x) * m.real(m.conj(y)),
    "roots": lambda m, x, y: m.sqrt(x) * y + m.rsqrt(x) + m.hypot(x, y) + m.pow(x, y) + y**3 + 2**y,
    "logarithms": lambda m, x, y: m.log(x) + m.log1p(x) + m.log2(x) * m.log10(x) + m.logaddexp(x, y),
    "exponentials": lambda m, x, y: m.exp(y) * m.expm1(x) + m.erf(y) + m.sinh(x) + m.cosh(y) + m.tanh(y),
    "circular": lambda m, x, y: m.sin(y) * m.cos(x) + m.tan(x) + m.atan(y) + m.atan2(x, y),
    "inverse": lambda m, x, y: m.asin(x) * m.acos(x) + m.asinh(y) + m.acosh(x + 1) + m.atanh(x),
    "pieces": lambda m, x, y: (
        m.abs(y) * m.maximum(x, y) + m.minimum(x, y) * m.copysign(x, y) + m.where(y > 0, x, y) * m.clip(y, -0.5, 0.5)
    ),
    "steps": lambda m, x, y: (m.floor(y) + m.ceil(y) + m.trunc(y) + m.round(y) + m.sign(y)) * m.remainder(y, x),
}


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.slow
def test_values_and_derivatives(device, name):
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, 19).astype(np.float32), normal(19)
    ours, theirs = (lambda x, y, m=m: SMOOTH[name](m, x, y) for m in (T, torch))
    order = 2 if device == "cpu" else 0  # the gradients are made of these same functions
    check_against_torch(device, ours, theirs, x, y, order=order, unfused=order > 0)


def test_gradients_at_ties_and_zeros():
    def function(m):
        return lambda x, y: m.maximum(x, y) + 2 * m.minimum(x, y) + m.abs(x) + x**y + m.clip(x, 1, 2)

    x, y = np.array([[0, 0, 0, 1, 2, 3], [0, 1, 2, 1, 0, 3]], np.float32)
    check_against_torch(kp.device("cpu"), function(T), function(torch), x, y, unfused=False)


SPECIAL = [math.nan, *(sign * each for each in (0.0, 1e-40, 0.5, 1, 2, 2.5, 3, 3e38, math.inf) for sign in (1, -1))]
UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor log log1p log2 log10 negative reciprocal
    round sign sin sinh sqrt square tan tanh trunc isfinite isinf isnan signbit"""
BINARY = "add atan2 copysign divide hypot logaddexp multiply nextafter pow remainder subtract equal less_equal"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_special_values(name):
    count = 1 + (name in BINARY.split())
    operands = np.array(list(itertools.product(SPECIAL, repeat=count)), np.float32).T.copy()
    ours, theirs = (np.from_dlpack(getattr(m, name)(*map(m.asarray, operands))) for m in (T, strict))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-44, strict=True)
    np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))


def test_floor_divide_by_and_of_infinity_is_the_standards():
    x, y = T.asarray([math.inf, -math.inf, 1, 1, 7]), T.asarray([2, 2, math.inf, -math.inf, -2])
    assert str((x // y).tolist()) == "[inf, -inf, 0.0, -0.0, -4.0]"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_integers_wrap_in_their_own_width(device):
    def function(x, y):
        return (x * y + x // y - x % y + abs(x) ** 3) ^ (~x & y | x << (y & 7)) ^ (-x >> 2)

    x, y = np.array(list(itertools.product([-128, -7, -1, 0, 1, 100, 127], repeat=2)), np.int8).T.copy()
    result = function(T.asarray(x, device=device), T.asarray(y, device=device))
    np.testing.assert_array_equal(result.numpy(), function(x, y), strict=True)
