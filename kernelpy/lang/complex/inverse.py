"""The inverse circular and hyperbolic functions, by Kahan's formulas. On a branch cut, a zero's sign picks the side."""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.lang.complex import parts
from kernelpy.lang.complex.exponential import log_of_magnitude, sqrt
from kernelpy.lang.complex.parts import analytic, atan2, copysign, defines, fabs, isinf, isnan, swapped, where
from kernelpy.lang.scalars import Scalar, pair

_FAR = 1e18  # an f32 holds its square, and an f64 cannot tell that 1 was added to it


def _is_far(z: Scalar) -> Scalar:
    return (fabs(z.real) > _FAR) | (fabs(z.imag) > _FAR)


def _roots(z: Scalar) -> tuple[Scalar, Scalar]:
    """Those of `1 - z` and `1 + z`, with the sign of an imaginary zero kept."""
    return sqrt(pair(1 - z.real, -z.imag)), sqrt(pair(1 + z.real, z.imag))


def _slope_of_asin(z: Scalar) -> Scalar:
    below, above = _roots(z)
    return 1 / below / above


def _height(z: Scalar, below: Scalar, above: Scalar) -> Scalar:
    """The imaginary part of `asin(z)`."""
    near = parts.asinh(below.real * above.imag - below.imag * above.real)
    return copysign(where(_is_far(z), log_of_magnitude(z) + math.log(2), near), z.imag)


@defines(ops.ASIN)
@analytic(lambda result, z: _slope_of_asin(z))
def asin(z: Scalar) -> Scalar:
    x, (below, above) = z.real, _roots(z)
    adjacent = where(_is_far(z), fabs(z.imag), below.real * above.real - below.imag * above.imag)
    return pair(where(x == 0, x, atan2(x, adjacent)), _height(z, below, above))


@defines(ops.ACOS)
@analytic(lambda result, z: -_slope_of_asin(z))
def acos(z: Scalar) -> Scalar:
    x, is_far, (below, above) = z.real, _is_far(z), _roots(z)
    angle = atan2(where(is_far, fabs(z.imag), below.real), where(is_far, x, above.real))
    return pair(where(x == 0, math.pi / 2, where(is_far, angle, 2 * angle)), -_height(z, below, above))


@defines(ops.ASINH)
def asinh(z: Scalar) -> Scalar:
    return swapped(asin(swapped(z)))


@defines(ops.ACOSH)
@analytic(lambda result, z: 1 / sqrt(pair(z.real - 1, z.imag)) / sqrt(pair(z.real + 1, z.imag)))
def acosh(z: Scalar) -> Scalar:
    turned = acos(z)
    return pair(fabs(turned.imag), copysign(turned.real, z.imag))


@defines(ops.ATANH)
@analytic(lambda result, z: 1 / (1 - z) / (1 + z))
def atanh(z: Scalar) -> Scalar:
    x, y, is_far = fabs(z.real), z.imag, _is_far(z)
    real = 0.25 * parts.log1p(4 * x / ((1 - x) ** 2 + y * y))
    real = where((x == 1) & (fabs(y) < 1 / _FAR), 0.5 * (math.log(2) - parts.log(fabs(y))), real)
    real = where(isinf(x) | isinf(y) | (x == 0), 0, where(is_far, (1 / z).real, real))
    is_right_angle = isinf(y) | (is_far & ~isnan(z))
    imag = where(is_right_angle, copysign(math.pi / 2, y), 0.5 * atan2(2 * y, (1 - x) * (1 + x) - y * y))
    return pair(copysign(real, z.real), imag)


@defines(ops.ATAN)
def atan(z: Scalar) -> Scalar:
    return swapped(atanh(swapped(z)))
