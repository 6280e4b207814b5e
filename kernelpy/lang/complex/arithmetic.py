"""Complex sums, products, quotients and tests."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, is_const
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
    """A real or an imaginary factor takes two products. Its other part only gives a zero the sign that NumPy does."""
    (a, b), (c, d) = _factors(z), _factors(w)
    if not any(part.is_missing for part in (a, b, c, d)):
        return pair(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)
    return pair(_sum(_product(a, c), -_product(b, d)), _sum(_product(a, d), _product(b, c)))


class _Factor(NamedTuple):
    value: Scalar
    is_missing: bool = False  # it is a zero that not even an infinity turns into NaN

    def __neg__(self) -> _Factor:
        return _Factor(-self.value, self.is_missing)


def _factors(z: Scalar) -> tuple[_Factor, _Factor]:
    return _Factor(z.real, is_zero(z.real) and not is_zero(z.imag)), _Factor(z.imag, is_zero(z.imag))


def _product(a: _Factor, b: _Factor) -> _Factor:
    for zero, other in ((a, b), (b, a)):
        if zero.is_missing:
            if not isinstance(zero.value.value, Const):
                return _Factor(copysign(0, zero.value * copysign(1, other.value)), is_missing=True)
            signed = copysign(0, other.value)
            return _Factor(-signed if np.signbit(zero.value.value.scalar) else signed, is_missing=True)
    return b if is_const(a.value.value, 1) else a if is_const(b.value.value, 1) else _Factor(a.value * b.value)


def _sum(a: _Factor, b: _Factor) -> Scalar:
    """Under fast maths a zero has no sign."""
    if current().fast and (a.is_missing or b.is_missing):
        return b.value if a.is_missing else a.value
    return a.value + b.value


def scaled(z: Scalar, factor: Any) -> Scalar:
    """Unlike `z * factor`, it keeps the sign of each zero."""
    return pair(z.real * factor, z.imag * factor)


@defines(ops.DIV)
def divide(z: Scalar, w: Scalar) -> Scalar:
    if is_zero(w.imag) or is_zero(w.real):  # Smith's method, where the ratio of the divisor's parts is a zero
        z, w = (z, w) if is_zero(w.imag) else (pair(z.imag, -z.real), pair(w.imag, -w.real))
        (a, b), ratio = _factors(z), _product(_Factor(w.imag, is_missing=True), _Factor(w.real))
        return pair(_quotient_of(a, _product(ratio, b), w.real), _quotient_of(b, -_product(ratio, a), w.real))
    if current().fast:
        return z * w.conjugate() * (1 / (w.real * w.real + w.imag * w.imag))
    return _quotient(z, w)


def _quotient_of(part: _Factor, zero: _Factor, divisor: Scalar) -> Scalar:
    """A part that is missing stays so, and `exp(2j * t / n)` computes no exponential."""
    total = _sum(part, zero)
    return _product(_Factor(total, True), _Factor(divisor)).value if part.is_missing else total / divisor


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
    return scaled(z, scale), scale, chosen(4.0, 1 / up)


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
    along = where(is_endless, pair(*(copysign(isinf(part), part) for part in (x, y))), moderated(z)[0])
    return where(z == 0, 0, pair(along.real / magnitude(along), along.imag / magnitude(along)))
