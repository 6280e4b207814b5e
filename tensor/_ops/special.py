"""Special functions, with the derivatives of every order that their gradients need."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

import kernelpy as kp
from tensor._core.dtypes import working_dtype
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import autocast_f32
from tensor._ops.elementwise import abs, exp, square, where
from tensor._ops.mapping import FLOATS, Unary, unary

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # those of even index
_STEPS = 12  # up from a positive number, after which the asymptotic series has every digit of an f64
_NEAR_ZERO = 0.03


@cache
def _polygamma(order: int) -> Unary:
    """The derivative of `lgamma` of `order + 1`."""
    sign = (-1) ** (order + 1)
    factor = sign * math.factorial(order)
    series = [sign * b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    # Each derivative of pi * cot(pi * x) is a polynomial in the cotangent.
    reflection = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        reflection = reflection.deriv() * [-math.pi, 0, -math.pi]
    asymptotic, of_cotangent = tuple(series[::-1]), tuple(reflection.coef[::-1].tolist())

    def polygamma(given: Any) -> Any:
        x = working_dtype(given.dtype)(given)
        y = kp.where(x < 0, 1 - x, x)
        inverse = 1 / (y + _STEPS)
        total = kp.log(y + _STEPS) if order == 0 else factor / order * inverse**order
        total += inverse ** (order + 1) * (factor / 2 + inverse * _horner(inverse * inverse, asymptotic))
        total += factor * sum((1 / (y + step)) ** (order + 1) for step in range(_STEPS - 1, -1, -1))
        if x < 0:
            total = -sign * total - _horner(1 / kp.tan(math.pi * (x - kp.rint(x))), of_cotangent)
        return given.dtype(total)

    return unary("polygamma", polygamma, FLOATS, lambda g, x: g * _polygamma(order + 1)(x))


def _horner(x: Any, coefficients: tuple[float, ...]) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _over_x(first: Unary, x: Tensor, sign: int) -> Tensor:
    """`j1(x) / x` or `i1(x) / x`. Near 0 it is a series, since the derivative of the quotient would cancel."""
    is_near = abs(x) < _NEAR_ZERO
    near, far = sign * square(where(is_near, x, 0)), where(is_near, 1, x)
    return where(is_near, _horner(near, (1 / 18432, 1 / 384, 1 / 16, 1 / 2)), first(far) / far)


lgamma = unary("lgamma", kp.lgamma, FLOATS, lambda g, x: g * _polygamma(0)(x))
gamma = autocast_f32(unary("gamma", kp.gamma, FLOATS, lambda g, x, out: g * out * _polygamma(0)(x)))
erfinv = autocast_f32(unary("erfinv", kp.erfinv, FLOATS, lambda g, out: g * math.sqrt(math.pi / 4) * exp(square(out))))
j0: Unary = unary("j0", kp.j0, FLOATS, lambda g, x: -g * j1(x))
j1: Unary = unary("j1", kp.j1, FLOATS, lambda g, x: g * (j0(x) - _over_x(j1, x, -1)))
i0: Unary = unary("i0", kp.i0, FLOATS, lambda g, x: g * i1(x))
i1: Unary = unary("i1", kp.i1, FLOATS, lambda g, x: g * (i0(x) - _over_x(i1, x, 1)))
