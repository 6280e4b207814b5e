"""The special functions of tensors, and their first two derivatives, against mpmath."""

import mpmath
import numpy as np
import pytest

import tensor as T
from tests.support.devices import only_on

ANYWHERE = -7.3, -2.5, -0.02, 0, 1e-4, 0.04, 1, 3.3, 21
NO_POLES = -7.3, -2.5, -0.02, 1e-4, 0.9, 2, 3.3, 21
CASES = {
    "lgamma": (lambda x: mpmath.log(abs(mpmath.gamma(x))), NO_POLES),
    "gamma": (mpmath.gamma, NO_POLES),
    "erfinv": (mpmath.erfinv, (-0.999, -0.3, 0, 0.7)),
    "j0": (mpmath.j0, ANYWHERE),
    "j1": (mpmath.j1, ANYWHERE),
    "i0": (lambda x: mpmath.besseli(0, x), ANYWHERE),
    "i1": (lambda x: mpmath.besseli(1, x), ANYWHERE),
}


def derivatives(name, x):
    def slope(function):
        return T.grad(lambda x: T.sum(function(x)))

    function = getattr(T, name)
    return function(x), slope(function)(x), slope(slope(function))(x)


@pytest.mark.parametrize("name", CASES)
@only_on("reference", "cuda")  # the others run the same functions in tests/maths
def test_values_and_derivatives(device, name):
    function, points = CASES[name]
    with mpmath.workdps(30):
        expected = np.array([[float(y) for y in mpmath.diffs(function, x, 2)] for x in points]).T
    results = derivatives(name, T.asarray(np.array(points), device=device))
    np.testing.assert_allclose([each.numpy() for each in results], expected, 1e-12, 1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_under_jit_in_single_precision(frozen):
    step = T.jit(lambda x: derivatives("lgamma", x), frozen=frozen)
    for shift in (0.25, 0.5, 0.75, 1.5):
        x = np.float32([-3, 0, 30]) + shift
        expected = [[float(y) for y in mpmath.diffs(CASES["lgamma"][0], float(each), 2)] for each in x]
        np.testing.assert_allclose([each.numpy() for each in step(T.asarray(x))], np.transpose(expected), 1e-5, 1e-6)
