"""GELU, which is `x * Phi(x)`, for the normal distribution function `Phi` or its approximation by `tanh`.

With `erfc` or `exp`, a result of 16 bits takes longer to compute than to store. So those take polynomials, which are
cheap enough to be the epilogue of a product. For `t = abs(x)`, they give the 32nd root of `Phi(-t)`, which is smooth,
and then even the tail is right to a unit in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.modes import is_grad_enabled
from tensor._core.tensor import Tensor
from tensor._ops import elements
from tensor._ops.elementwise import sigmoid
from tensor._ops.mapping import FLOATS, Unary, mapped, unary
from tensor.nn._operands import widened

# (1 + tanh(u)) / 2 is sigmoid(2 * u), which cancels nothing. Here 2 * u is x * (_LINEAR + _CUBIC * x**2).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_FLAT_BEYOND = 40  # where the slope is 0 or 1, even in f64
_SQUARINGS = 5


class _Fit(NamedTuple):
    """Minimax fits of the relative error, with the constant term first."""

    limit: float  # of t; here both functions underflow
    tail: tuple[float, ...]  # the root of Phi(-t)
    turn: float  # the t at which GELU is least
    slope: tuple[float, ...]  # the root of GELU's slope at -t, over turn - t
    centre: float = 0.0  # they are polynomials in t - centre, whose terms cancel less


# fmt: off
_ERF_FIT = _Fit(
    15.0,
    (0.978571515, -0.0243872087, -0.00944810568, -8.76992944e-4, 2.44254502e-4, -1.23084075e-5, -1.58780342e-7,
     2.85941588e-8, -6.22842829e-10),
    0.751791525,
    (0.98732814, -0.00808124887, -0.0122468121, -7.86943512e-4, 2.57288557e-4, -1.43215383e-5, 1.20269722e-8,
     2.015179e-8, -4.50779273e-10),
)
_TANH_FIT = _Fit(
    11.5,
    (0.589744924, -0.128048699, -0.00584255265, 0.00196884524, 0.00021112506, -2.92922292e-5, -4.26291333e-6,
     5.15746949e-7, 2.70944263e-8, -5.75851289e-9, 2.39426834e-10),
    0.752461422,
    (0.629202838, -0.130961122, -0.00772056417, 0.00210063246, 0.000256493404, -3.39941904e-5, -5.12980986e-6,
     7.76994036e-7, 2.03422605e-8, -1.04759223e-8, 5.60758281e-10, 1.35663268e-11),
    centre=5.0,
)
# fmt: on


def _gelu(x: Any) -> Any:
    return x * (0.5 * kp.erfc(x * -math.sqrt(0.5)))


def _tanh_gelu(x: Any) -> Any:
    return x * elements.sigmoid(x * (_LINEAR + _CUBIC * x * x))


def _slope(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * ops.erf(x * math.sqrt(0.5)) + x * ops.exp(-0.5 * ops.square(x)) * math.sqrt(0.5 / math.pi)


def _tanh_slope(x: Tensor) -> Tensor:
    x = ops.where(abs(x) > _FLAT_BEYOND, ops.sign(x) * _FLAT_BEYOND, x)  # or its cube could overflow
    square = ops.square(x)
    gate = sigmoid(x * (_LINEAR + _CUBIC * square))
    return gate * (1 + (1 - gate) * x * (_LINEAR + 3 * _CUBIC * square))


def _power_of_polynomial(coefficients: tuple[float, ...], t: Any) -> Any:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = kp.fma(result, t, coefficient)
    for _ in kp.unroll(range(_SQUARINGS)):
        result *= result
    return result


def _versions(function: Callable[[Any], Any], slope: Callable[[Tensor], Tensor], fit: _Fit) -> tuple[Unary, Unary]:
    """For wide floats, and for those of 16 bits."""

    def fitted(x: Any) -> Any:
        t = kp.min(abs(x), fit.limit)
        return kp.fma(-t, _power_of_polynomial(fit.tail, t - fit.centre), kp.max(x, 0))

    def times_slope(g: Any, x: Any) -> Any:
        t = kp.min(abs(x), fit.limit)
        left = (fit.turn - t) * _power_of_polynomial(fit.slope, t - fit.centre)
        return g * kp.where(x < 0, left, 1 - left)

    def gradient(g: Tensor, x: Tensor) -> Tensor:
        return g * slope(widened(x))

    def fitted_gradient(g: Tensor, x: Tensor) -> Tensor:
        return gradient(g, x) if is_grad_enabled() else mapped("gelu", times_slope, (g, x), kp.f32)

    return unary("gelu", function, FLOATS, gradient), unary("gelu", fitted, FLOATS, fitted_gradient)


_GELUS = {"none": _versions(_gelu, _slope, _ERF_FIT), "tanh": _versions(_tanh_gelu, _tanh_slope, _TANH_FIT)}


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or with "tanh" the approximation that GPT-2 uses."""
    if approximate not in _GELUS:
        raise ValueError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return _GELUS[approximate][isinstance(x, Tensor) and x.dtype.is_half](x)
