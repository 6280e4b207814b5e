"""Complex sums, products, quotients and tests."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.nodes import is_const
from kernelpy.lang.complex.parts import (
    analytic,
    atan2,
    copysign,
    defines,
    detached,
    fabs,
    hypot,
    is_zero,
    isinf,
    isnan,
    maximum,
    where,
)
from kernelpy.lang.scalars import Scalar, apply, cast, pair
from kernelpy.lang.tracer import current


# A real term has the imaginary part +0, as in NumPy. That decides on which side of its cut `sqrt(1 - z * z)` falls.
@defines(ops.ADD)
def add(z: Scalar, w: Scalar) -> Scalar:
    return pair(z.real + w.real, z.imag + w.imag)


@defines(ops.SUB)
def subtract(z: Scalar, w: Scalar) -> Scalar:
    return pair(z.real - w.real, z.imag - w.imag)


@defines(ops.NEG)
def negative(z: Scalar) -> Scalar:
    return pair(-z.real, -z.imag)


@defines(ops.MUL)
def multiply(z: Scalar, w: Scalar) -> Scalar:
    """As in C99, a real or an imaginary factor takes no products with its missing part."""
    for u, v in ((z, w), (w, z)):
        if is_zero(v.imag):
            return pair(_scaled(u.real, u.imag, v.real), _scaled(u.imag, u.real, v.real))
    for u, v in ((z, w), (w, z)):
        if is_zero(v.real):
            return pair(-_scaled(u.imag, u.real, v.imag), _scaled(u.real, u.imag, v.imag))
    return pair(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _scaled(part: Scalar, other: Scalar, factor: Scalar) -> Scalar:
    """A missing part stays missing, so that `exp(2j * t)` computes no exponential."""
    return part if is_const(factor.value, 1) or (is_zero(part) and not is_zero(other)) else part * factor


@defines(ops.DIV)
def divide(z: Scalar, w: Scalar) -> Scalar:
    if is_zero(w.imag):
        return pair(z.real / w.real, z.imag / w.real)
    if is_zero(w.real):
        return pair(z.imag / w.imag, -z.real / w.imag)
    if current().fast:
        return z * w.conjugate() * (1 / (w.real * w.real + w.imag * w.imag))
    return _quotient(z, w)


@analytic(lambda quotient, z, w: (1 / w, -quotient / w))
def _quotient(z: Scalar, w: Scalar) -> Scalar:
    """Smith's method, which Python uses too. An operand at either end of the range is first moved inwards."""
    (z, _, z_back), (w, w_scale, _) = moderated(z), moderated(w)
    is_steep = fabs(w.real) < fabs(w.imag)  # then both are turned by a right angle
    a, b = where(is_steep, z.imag, z.real), where(is_steep, -z.real, z.imag)
    c, d = where(is_steep, w.imag, w.real), where(is_steep, -w.real, w.imag)
    ratio = d / where(c == 0, 1, c)
    divisor, scale = c + d * ratio, z_back * w_scale
    return pair((a + b * ratio) / divisor * scale, (b - a * ratio) / divisor * scale)


def moderated(z: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`z * scale`, of which the parts can be added and the larger is far from subnormal; `scale`; and `1 / scale`.

    The scale is a power of 4, so that its root is exact too.
    """
    limits, size = np.finfo(z.dtype.dtype), detached(maximum(fabs(z.real), fabs(z.imag)))
    up = 4.0 ** (limits.nmant + 1)
    is_huge, is_tiny = size > float(limits.max) / 4, size < float(limits.tiny / limits.eps)

    def chosen(if_huge: float, if_tiny: float) -> Any:
        return where(is_huge, if_huge, where(is_tiny, if_tiny, cast(1, size.value.dtype)))

    scale = chosen(0.25, up)
    return z * scale, scale, chosen(4.0, 1 / up)


@defines(ops.EQ)
def equal(z: Scalar, w: Scalar) -> Scalar:
    return (z.real == w.real) & (z.imag == w.imag)


@defines(ops.NE)
def not_equal(z: Scalar, w: Scalar) -> Scalar:
    return (z.real != w.real) | (z.imag != w.imag)


@defines(ops.ISNAN)
def has_nan(z: Scalar) -> Scalar:
    return isnan(z.real) | isnan(z.imag)


@defines(ops.RINT)
def rint(z: Scalar) -> Scalar:
    return pair(apply(ops.RINT, z.real), apply(ops.RINT, z.imag))


@defines(ops.ABS)
def magnitude(z: Scalar) -> Scalar:
    return hypot(z.real, z.imag)


def angle(z: Scalar) -> Scalar:
    """As in PyTorch, no gradient passes at 0."""
    if current().program.marks_derivatives:
        z = where(z == 0, detached(z), z)
    return atan2(z.imag, z.real)


def sign(z: Scalar) -> Any:
    """`z / abs(z)`, or 0. One infinite part decides the direction, as in NumPy."""
    x, y = z.real, z.imag
    is_endless = (isinf(x) != isinf(y)) & ~has_nan(z)
    scaled = where(is_endless, pair(*(copysign(isinf(part), part) for part in (x, y))), moderated(z)[0])
    return where(z == 0, 0, scaled / magnitude(scaled))
