"""Complex exponentials, logarithms and roots, and the circular and hyperbolic functions.

Their values at zeros, infinities and NaN are those of Annex G of C99.
"""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.lang.complex import parts
from kernelpy.lang.complex.arithmetic import moderated, scaled
from kernelpy.lang.complex.parts import (
    analytic,
    atan2,
    copysign,
    defines,
    fabs,
    hypot,
    is_zero,
    isfinite,
    isinf,
    maximum,
    minimum,
    swapped,
    where,
)
from kernelpy.lang.scalars import Scalar, apply, pair

_TANH_IS_ONE = 22.0  # from here on, in f64


def _would_overflow(x: Scalar) -> Scalar:
    """Whether `exp(x)` might, before a sine or a cosine has reduced it."""
    return x > math.log(x.dtype.max) - 1


def rect(length: Scalar, angle: Scalar) -> Scalar:
    """The number with these polar coordinates."""
    has_no_angle = ~isfinite(angle) & (isinf(length) | (length == 0))
    real, imag = length * parts.cos(angle), where(length == 0, length, math.nan)
    imag = where(has_no_angle, imag, length * parts.sin(angle))
    return pair(where(has_no_angle, length, real), where((angle == 0) & ~isfinite(length), angle, imag))


@defines(ops.EXP)
@analytic(lambda result, z: result)
def exp(z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    if is_zero(x):
        return pair(parts.cos(y), parts.sin(y))
    is_large = _would_overflow(x)
    length = parts.exp(where(is_large, 0.5 * x, x))
    rest, has_no_angle = where(is_large, length, 1), isinf(x) & ~isfinite(y)
    imag = where((y == 0) | (has_no_angle & (x < 0)), copysign(0, y), length * parts.sin(y) * rest)
    return pair(where(has_no_angle, length, length * parts.cos(y) * rest), imag)


@defines(ops.EXP2)
@analytic(lambda result, z: result * math.log(2))
def exp2(z: Scalar) -> Scalar:
    return rect(apply(ops.EXP2, z.real), z.imag * math.log(2))


@defines(ops.EXPM1)
@analytic(lambda result, z: exp(z))
def expm1(z: Scalar) -> Scalar:
    x, y, whole = z.real, z.imag, exp(z)
    near_zero = parts.expm1(x) * parts.cos(y) - 2 * parts.sin(0.5 * y) ** 2
    return pair(where(fabs(x) < 1, near_zero, whole.real - 1), whole.imag)


def log_of_magnitude(z: Scalar) -> Scalar:
    """It squares only the ratio of the parts, so nothing overflows or underflows."""
    x, y = fabs(z.real), fabs(z.imag)
    larger, smaller = maximum(x, y), minimum(x, y)
    ratio = where(x == y, 1, smaller / larger)
    result: Scalar = where(isinf(x) | isinf(y), math.inf, parts.log(larger) + 0.5 * parts.log1p(ratio * ratio))
    return result


@defines(ops.LOG)
@analytic(lambda result, z: 1 / z)
def log(z: Scalar) -> Scalar:
    return pair(log_of_magnitude(z), atan2(z.imag, z.real))


@defines(ops.LOG2)
def log2(z: Scalar) -> Scalar:
    return scaled(log(z), math.log2(math.e))


@defines(ops.LOG10)
def log10(z: Scalar) -> Scalar:
    return scaled(log(z), math.log10(math.e))


@defines(ops.LOG1P)
@analytic(lambda result, z: 1 / (1 + z))
def log1p(z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    whole, near_zero = log(pair(1 + x, y)), 0.5 * parts.log1p(x * (2 + x) + y * y)
    return pair(where((fabs(x) < 0.5) & (fabs(y) < 0.5), near_zero, whole.real), whole.imag)


@defines(ops.SQRT)
@analytic(lambda root, z: 0.5 / root)
def sqrt(z: Scalar) -> Scalar:
    x, y, (moderate, _, back) = z.real, z.imag, moderated(z)
    larger = parts.sqrt(0.5 * (fabs(moderate.real) + hypot(moderate.real, moderate.imag))) * parts.sqrt(back)
    smaller = where(larger == 0, 0, fabs(y) / (2 * larger))
    real, imag = where(x < 0, smaller, larger), where(x < 0, larger, smaller)
    return pair(where(isinf(y), math.inf, real), where(isinf(y), y, copysign(imag, y)))


def _hyperbolic(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`sinh(x)` and `cosh(x)`, each divided by the third result, which is 1 unless they might overflow."""
    is_large = _would_overflow(fabs(x))
    x = where(is_large, 0.5 * x, x)
    return parts.sinh(x), parts.cosh(x), where(is_large, 2 * parts.cosh(x), 1)


@defines(ops.SINH)
@analytic(lambda result, z: apply(ops.COSH, z))
def sinh(z: Scalar) -> Scalar:
    x, y, (odd, even, rest) = z.real, z.imag, _hyperbolic(z.real)
    real = where(~isfinite(y) & ((x == 0) | isinf(x)), x, odd * parts.cos(y) * rest)
    return pair(real, where(y == 0, y, even * parts.sin(y) * rest))


@defines(ops.COSH)
@analytic(lambda result, z: sinh(z))
def cosh(z: Scalar) -> Scalar:
    x, y, (odd, even, rest) = z.real, z.imag, _hyperbolic(z.real)
    imag = where(y == 0, y * copysign(1, x), where(~isfinite(y) & (x == 0), 0, odd * parts.sin(y) * rest))
    return pair(where(~isfinite(y) & isinf(x), math.inf, even * parts.cos(y) * rest), imag)


@defines(ops.TANH)
@analytic(lambda result, z: (1 / cosh(z)) ** 2)
def tanh(z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    odd, cosine = parts.sinh(x), parts.cos(y)
    divisor = odd * odd + cosine * cosine
    is_saturated = isinf(x) | ((fabs(x) > _TANH_IS_ONE) & isfinite(y))
    real = where(is_saturated, copysign(1, x), where(x == 0, x, odd * parts.cosh(x) / divisor))
    return pair(real, where((y == 0) | (isinf(x) & ~isfinite(y)), copysign(0, y), parts.sin(y) * cosine / divisor))


@defines(ops.SIN)
def sin(z: Scalar) -> Scalar:
    return swapped(sinh(swapped(z)))


@defines(ops.COS)
def cos(z: Scalar) -> Scalar:
    return cosh(pair(-z.imag, z.real))


@defines(ops.TAN)
def tan(z: Scalar) -> Scalar:
    return swapped(tanh(swapped(z)))
