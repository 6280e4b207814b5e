"""C99's special cases, and the results that people expect to be exact."""

import itertools
import math

import numpy as np
import pytest

import kernelpy as kp
from tests.maths.functions import FUNCTIONS, run, ulps
from tests.support.devices import only_on, require

every_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def special_values(dtype):
    info = np.finfo(dtype)
    ordinary = [0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3, 44, 200, 2 / info.eps - 1, 2 / info.eps]
    sizes = np.array([0, info.smallest_subnormal, info.smallest_normal, *ordinary, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
@every_float
@only_on("reference", "cpu", "cuda")  # WebGPU promises nothing of arithmetic on infinities, NaN or the sign of zero
def test_special_values(device, dtype, function):
    operands = np.array(list(itertools.product(special_values(dtype), repeat=function.arity))).T.copy()
    results, expected = function.on(device, operands), function.in_double(operands)
    wrong_sign = (np.signbit(results) != np.signbit(expected)) & ~np.isnan(expected)
    is_pythons = device.family == "reference" and function.name == "lgamma"  # whose error near 1 and 2 is absolute
    floors = 4 if is_pythons else function.floor(operands[0])
    wrong = wrong_sign | (ulps(results, expected, floors) > 4) | ((expected == 0) & (results != 0))
    assert not wrong.any(), f"{operands.T[wrong]} gave {results[wrong]}"


@every_float
@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (kp.exp, [[0]], [1]),
        (kp.exp2, [range(-126, 128)], 2.0 ** np.arange(-126, 128)),
        (kp.log, [[1]], [0]),
        (kp.log2, [2.0 ** np.arange(-126, 128)], range(-126, 128)),
        (kp.cos, [[0]], [1]),
        (kp.tanh, [[0, 44, 60, -200]], [0, 1, 1, -1]),
        (kp.erf, [[0, 6, -1e30]], [0, 1, -1]),
        (kp.lgamma, [[1, 2]], [0, 0]),
        (kp.pow, [[-3, -3, 0, 0, 1, -1, 7], [2, 3, 0, 2, 1e30, 1e30, 0]], [9, -27, 1, 0, 1, 1, 1]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_exact_on_every_device(device, dtype, function, operands, expected):
    require(device, np.dtype(dtype))
    np.testing.assert_array_equal(run(function, device, *np.array(operands, dtype)), expected)


@every_float
@only_on("cpu", "cuda")
def test_whole_powers_and_roots_are_exact(device, dtype):
    powers = [(x, y, x**y) for x in range(-300, 300) for y in range(24) if abs(x**y) < 2**24]
    x, y, power = np.array(powers, dtype).T.copy()
    np.testing.assert_array_equal(run(kp.pow, device, x, y), power)
    np.testing.assert_array_equal(run(kp.pow, device, power[y == 2], 1 / y[y == 2]), abs(x[y == 2]))
    np.testing.assert_array_equal(run(kp.cbrt, device, power[y == 3]), x[y == 3])
    np.testing.assert_array_equal(run(kp.hypot, device, 3 * x, 4 * x), abs(5 * x))
    factorials = [math.factorial(n) for n in range(14 if dtype is np.float32 else 23)]
    assert run(kp.gamma, device, np.arange(len(factorials), dtype=dtype) + 1).tolist() == factorials
    decades = np.arange(11 if dtype is np.float32 else 23)
    np.testing.assert_array_equal(run(kp.log10, device, np.array([10 ** int(n) for n in decades], dtype)), decades)
