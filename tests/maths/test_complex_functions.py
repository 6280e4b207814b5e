"""Complex functions against NumPy's in a wider type: over the whole range, on the cuts, and at the special values."""

import cmath
import itertools
import math

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.running import tabulate
from tests.support.values import assert_same, for_dtypes

NAMES = "sqrt exp log log2 log10 sinh cosh tanh sin cos tan arcsin arccos arctan arcsinh arccosh arctanh".split()
ANNEX_G = [getattr(np, name) for name in NAMES]
FUNCTIONS = [*ANNEX_G, np.expm1, np.log1p, np.sign, np.abs, np.angle, np.reciprocal]
EPSILONS = 4  # in the magnitude of the error, relative to that of the result


def every_function(z):
    return [function(z) for function in FUNCTIONS]


def exact(function, z):
    """NumPy's `expm1` and `log1p` lose their digits near 0, where a series has them."""
    wide = z.astype(np.clongdouble)
    with np.errstate(all="ignore"):
        if function not in (np.expm1, np.log1p):
            return function(wide).astype(np.clongdouble)
        is_exp = function is np.expm1
        series = sum(wide**n / math.factorial(n) if is_exp else -((-wide) ** n) / n for n in range(20, 0, -1))
        shifted = wide.copy()
        shifted.real += 1
        return np.where(abs(wide) < 0.05, series, np.exp(wide) - 1 if is_exp else np.log(shifted))


def samples(dtype, has_extremes):
    random, limits = np.random.default_rng(0), np.finfo(dtype.dtype)
    low, high = (limits.minexp - limits.nmant, limits.maxexp - 0.01) if has_extremes else (-40, 40)
    spans = (-3, 3), (-30, 10), (low, high), (low, low + 30), (high - 3, high)
    sizes = np.concatenate([2 ** random.uniform(*span, (2, 500)) for span in spans], axis=1)
    anywhere = dtype(*sizes * random.choice([-1, 1], sizes.shape))
    near = [centre + anywhere[500:1000] * 1e-3 for centre in (1, -1, 1j, -1j, math.pi / 2, 0.5j * math.pi)]
    overflowing = math.log(limits.max) + dtype(*random.uniform(-2, 2, (2, 200))) if has_extremes else anywhere[:0]
    on_axes = [dtype(*parts) for x in [anywhere.real[::10]] for zero in (0.0, -0.0) for parts in ((x, zero), (zero, x))]
    return np.concatenate([anywhere, *near, overflowing, 1j * overflowing, *on_axes])


def assert_accurate(device, actual, expected, label, *operands, epsilons=EPSILONS):
    """WebGPU has no subnormals, and its division and its root are less exact."""
    limits, is_webgpu = np.finfo(actual.dtype), device.family == "webgpu"
    with np.errstate(all="ignore"):
        fits = np.maximum(abs(expected.real), abs(expected.imag)) < limits.max * (1 - 8 * limits.eps)
        floor = limits.tiny / limits.eps if is_webgpu else 2 * limits.tiny
        errors = abs(actual - expected) / np.maximum(abs(expected), floor) / limits.eps
    worst = np.argmax(errors := np.where(fits, errors, 0))
    found = f"{label}{tuple(x[worst] for x in operands)} is {actual[worst]}, not {expected[worst]}"
    assert errors[worst] <= epsilons * (1 + is_webgpu), found


@for_dtypes(kp.c64, pytest.param(kp.c128, marks=pytest.mark.slow))
def test_accuracy_and_special_values(device, dtype):
    require(device, dtype)
    if np.finfo(np.longdouble).eps >= np.finfo(dtype.dtype).eps:
        pytest.skip("NumPy has no wider type here")
    z = samples(dtype, has_extremes=device.family != "webgpu")
    for function, actual in zip(FUNCTIONS, tabulate(device, every_function, len(FUNCTIONS), dtype, z), strict=True):
        assert_accurate(device, actual, exact(function, z), function.__name__, z)
    if device.family != "webgpu":  # there, arithmetic on these is the driver's
        assert_special_values(device, dtype)


def assert_special_values(device, dtype):
    edges = [sign * size for size in (0.0, 0.5, 1.0, 2.0, 30.0, math.inf) for sign in (1, -1)] + [math.nan]
    z = dtype([complex(*parts) for parts in itertools.product(edges, repeat=2)])
    results = dict(zip(FUNCTIONS, tabulate(device, every_function, len(FUNCTIONS), dtype, z), strict=True))
    # C leaves the sign of a zero or an infinity open where it would follow from a NaN or an infinite angle.
    is_open = np.isnan(z) | (np.isinf(z) & ((z.real == 0) | (z.imag == 0) | (np.isinf(z.real) & np.isinf(z.imag))))
    for function in (*ANNEX_G, np.log1p, np.sign, np.abs):
        actual, expected = (kp.view_as_real(dtype(x)) for x in (results[function], exact(function, z)))
        if function is np.log1p:  # the series has no signed zeros
            expected[z == 0, 0] = actual[z == 0, 0] = 0
            expected[:, 1] = np.copysign(expected[:, 1], z.imag)
        if function is np.arccosh:  # C17 corrected this one, and not every C library has followed
            expected[(z.real == 0) & np.isnan(z), 1] = math.pi / 2
        if function is np.sign:  # as the array API standard has it
            expected[np.isnan(z)] = math.nan
        has_angle = function.__name__ in ("exp", "sinh", "cosh", "tanh", "sin", "cos", "tan")
        is_signed = ~(is_open if has_angle else np.isnan(z) | (function is np.sign))[:, None] & ~np.isnan(expected)
        is_right = np.isclose(abs(actual), abs(expected), 1e-5, 1e-37, equal_nan=True)
        is_right &= (np.signbit(actual) == np.signbit(expected)) | ~is_signed
        assert not z[~is_right.all(1)].tolist(), function.__name__


def quotient_and_powers(z, w):
    return z / w, z**w, z**0.5, z**-3, z**1.5, np.exp2(w), cmath.rect(*cmath.polar(z))


@for_dtypes(kp.c64, pytest.param(kp.c128, marks=pytest.mark.slow))
def test_quotients_and_powers(device, dtype):
    require(device, dtype)
    z = samples(dtype, has_extremes=device.family != "webgpu")
    z = z[z != 0]
    for w in (np.random.default_rng(1).permutation(z), z.conj(), z):
        actual = tabulate(device, quotient_and_powers, 7, dtype, z, w)[0]
        assert_accurate(device, actual, z.astype(np.clongdouble) / w, "divide", z, w, epsilons=2)
    z, w = np.append(z[:500], dtype([0, 0, 0, 1j, -8])), np.append(z[500:0:-1] / 2, dtype([0, 2, 0.5 + 1j, -3, 1 / 3]))
    z[:21], w[:21] = 1 + 1j, np.arange(-10, 11)
    actual = tabulate(device, quotient_and_powers, 7, dtype, z, w)[1:]
    assert actual[0, 10:21].tolist() == [(1 + 1j) ** n for n in range(11)]
    z, w = z.astype(np.clongdouble), w.astype(np.clongdouble)
    with np.errstate(all="ignore"):
        expected = z**w, np.sqrt(z), z**-3, z**1.5, 2**w, z
    for row, pair in enumerate(zip(actual, expected, strict=True)):
        assert_accurate(device, *pair, f"item {row}", z, w, epsilons=16)


def test_a_wider_default_float_widens_no_result():
    def are_narrow(z, wide):
        return [value.dtype.real == kp.f32 for value in (*every_function(z), *quotient_and_powers(z, z))]

    flags = tabulate("reference", are_narrow, len(FUNCTIONS) + 7, kp.bool, kp.c64([1j]), kp.f64([0]))
    assert flags.all()


def test_outside_kernels_they_are_numpys():
    z = kp.c64([1 + 2j, -4, 0])
    for function in (np.sqrt, np.exp, np.arccos, np.sign, np.abs, np.angle, np.conj, np.rint, np.isinf, np.isnan):
        assert_same(getattr(kp, function.__name__)(z), function(z))
    assert kp.sqrt(-4 + 0j) == 2j
    with pytest.raises(TypeError, match="does not take complex"):
        kp.erf(z)
