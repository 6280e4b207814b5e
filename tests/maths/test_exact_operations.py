"""Remainders, floor division, integer powers and `fma_exact` leave no room for error."""

import itertools
import operator

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.mathlib import primitives, software_fma
from tests.maths.functions import every_binade, run
from tests.maths.test_special_values import special_values
from tests.support.devices import only_on, require

every_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_integer = pytest.mark.parametrize("dtype", [np.dtype(kind + size) for kind in "iu" for size in "1248"], ids=str)


def all_pairs(values):
    return np.array(list(itertools.product(values, repeat=2)), values.dtype).T.copy()


def divisions(dtype, count=4000):
    """Pairs with any quotient, with a modest one, and with one that is whole or very nearly."""
    rng = np.random.default_rng(0)
    b = every_binade(rng, dtype, count)
    quotients = 2 ** rng.uniform(-2, np.finfo(dtype).nmant + 4, count) * rng.choice([-1, 1], count)
    with np.errstate(all="ignore"):
        modest, multiples = (b * quotients).astype(dtype), (b * np.rint(quotients)).astype(dtype)
    dividends = every_binade(rng, dtype, count), modest, multiples, np.nextafter(multiples, dtype(0))
    return np.hstack([all_pairs(special_values(dtype)), *([a, b] for a in dividends)])


def assert_same_bits(results, expected):
    np.testing.assert_array_equal(results, expected)
    np.testing.assert_array_equal(np.signbit(results) | np.isnan(results), np.signbit(expected) | np.isnan(expected))


@pytest.mark.parametrize("function", [np.fmod, operator.mod, operator.floordiv], ids=lambda function: function.__name__)
@every_float
@only_on("reference", "cpu", "cuda")
def test_float_division_gives_the_bits_of_numpy(device, dtype, function):
    a, b = divisions(dtype)
    with np.errstate(all="ignore"):
        assert_same_bits(run(function, device, a, b), function(a, b))


@pytest.mark.parametrize("function", [np.fmod, operator.mod], ids=lambda function: function.__name__)
@every_float
@only_on("webgpu")
def test_normal_remainders_are_exact_on_webgpu(device, dtype, function):
    require(device, np.dtype(dtype))
    a, b = divisions(dtype)
    with np.errstate(all="ignore"):
        values = abs(np.array([a, b, np.fmod(a, b), function(a, b)]))
    is_normal = (np.isfinite(values) & ((values == 0) | (values >= np.finfo(dtype).smallest_normal))).all(axis=0)
    a, b = a[is_normal], b[is_normal]
    np.testing.assert_array_equal(run(function, device, a, b), function(a, b))


def integer_pairs(dtype):
    info = np.iinfo(dtype)
    edges = [n for n in (info.min, info.min + 1, *range(-4, 9), 31, 64, info.max - 1, info.max) if n >= info.min]
    drawn = np.random.default_rng(0).integers(info.min, info.max, 12, dtype)
    return all_pairs(np.concatenate([np.array(edges, dtype), drawn]))


def wrapped(numbers, dtype):
    return np.array([n % 2**64 for n in numbers], np.uint64).astype(dtype)


@every_integer
def test_integer_power_wraps_and_truncates(device, dtype):
    require(device, dtype)
    x, y = integer_pairs(dtype)
    powers = [pow(a, b, 2**64) if b >= 0 or abs(a) == 1 else 0 for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    np.testing.assert_array_equal(run(operator.pow, device, x, y), wrapped(powers, dtype))


@every_integer
def test_integer_fmod_has_the_sign_of_the_dividend_and_never_traps(device, dtype):
    require(device, dtype)
    x, y = integer_pairs(dtype)
    remainders = [b and abs(a) % abs(b) * (-1 if a < 0 else 1) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    np.testing.assert_array_equal(run(kp.fmod, device, x, y), wrapped(remainders, dtype))


@pytest.mark.parametrize("fma", [primitives.fma_exact, software_fma.fma_exact], ids=["op", "definition"])
@every_float
def test_fma_exact_finds_the_rounding_error_of_a_product(device, dtype, fma):
    require(device, np.dtype(dtype))
    digits = np.finfo(dtype).nmant + 1
    a, b = np.random.default_rng(0).integers(1 - 2**digits, 2**digits, (2, 2000)).astype(dtype)
    errors = [int(x) * int(y) - int(x * y) for x, y in zip(a, b, strict=True)]
    np.testing.assert_array_equal(run(lambda x, y: fma(x, y, -primitives.fence(x * y)), device, a, b), errors)
