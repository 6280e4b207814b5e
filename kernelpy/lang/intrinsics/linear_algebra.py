"""Functions of vectors and matrices, in kernels and outside. A zero length or determinant gives infinities or NaN."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from kernelpy.ir.types import f32
from kernelpy.lang.intrinsics import maths
from kernelpy.lang.intrinsics.derivatives import flat_at_zero
from kernelpy.lang.intrinsics.matrices.arithmetic import Rows, parts_of, scales
from kernelpy.lang.intrinsics.matrices.elimination import pivoted_determinant, pivoted_inverse
from kernelpy.lang.intrinsics.matrices.operands import in_floats_or_complex, of_kind, square
from kernelpy.lang.scalars import Scalar, cast, describe
from kernelpy.lang.tracer import intrinsic, is_tracing
from kernelpy.lang.vector_parts import usage_error
from kernelpy.lang.vector_types import vec3
from kernelpy.lang.vectors import Compound, Vector, each, of_shape, product

_MOST_BY_COFACTORS = 4  # rows


@intrinsic
def dot(a: Any, b: Any) -> Any:
    """The sum of the products of the components of two vectors."""
    return product(of_kind("dot", a, Vector), of_kind("dot", b, Vector))


@intrinsic
def cross(a: Any, b: Any) -> Any:
    """The cross product. That of two `vec2` is a number: the z that it would have."""
    a, b = of_kind("cross", a, Vector), of_kind("cross", b, Vector)
    if len(a) != len(b) or len(a) not in (2, 3):
        raise usage_error(f"kp.cross() takes two vec3 or two vec2, but these are {describe(a)} and {describe(b)}")
    z = a.x * b.y - a.y * b.x
    return z if len(a) == 2 else vec3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, z)


@intrinsic
def outer(a: Any, b: Any) -> Any:
    """The matrix of `a[i] * b[j]`."""
    a, b = of_kind("outer", a, Vector), of_kind("outer", b, Vector)
    return of_shape(len(a), len(b))._of([x * y for x in a for y in b])


@intrinsic
def norm(x: Any) -> Any:
    """The root of the sum of the components' squared magnitudes. It overflows or underflows only if the result does."""
    x = maths.as_float(of_kind("norm", x, Compound))
    wide = _widened(x)
    down, up = _scales(wide)
    return _like(x, flat_at_zero(_length(wide * down) * up))


@intrinsic
def normalize(v: Any) -> Any:
    """`v / norm(v)`."""
    v = maths.as_float(of_kind("normalize", v, Vector))
    wide = _widened(v)
    scaled = wide * _scales(wide)[0]
    return _like(v, maths.divide(scaled, flat_at_zero(_length(scaled))))


@intrinsic
def diag(v: Any) -> Any:
    """The matrix with `v` on its diagonal."""
    size = len(v := of_kind("diag", v, Vector))
    return of_shape(size, size)._of([v[row] if row == column else 0 for row in range(size) for column in range(size)])


@intrinsic
def trace(m: Any) -> Any:
    """The sum of the diagonal."""
    return functools.reduce(operator.add, (row[at] for at, row in enumerate(square("trace", m))))


@intrinsic
def determinant(m: Any) -> Any:
    """The determinant, by cofactors along the first row up to 4x4, and by pivoted elimination beyond."""
    m = square("determinant", m)
    if len(m) > _MOST_BY_COFACTORS:
        return in_floats_or_complex(pivoted_determinant, m)
    return _like(m, _determinant(_widened(m)))


@intrinsic
def inverse(m: Any) -> Any:
    """The inverse, by cofactors up to 4x4, and by pivoted elimination beyond."""
    m = maths.as_float(square("inverse", m))
    if not 1 < len(m) <= _MOST_BY_COFACTORS:
        return in_floats_or_complex(pivoted_inverse, m)
    wide = _widened(m)
    with np.errstate(all="ignore"):
        size = maths.abs(_determinant(wide))
    least = wide.dtype.max**-0.75
    is_safe = (least < size) & (size < 1 / least)
    # The rows are scaled first if the determinant is extreme.
    factors = [1 if is_safe is True else maths.where(is_safe, 1, _scales(row)[0]) for row in wide]
    scaled = wide._make([row * scale for row, scale in zip(wide, factors, strict=True)])
    adjugate = m._make([[_cofactor(scaled, row, column) for row in range(len(m))] for column in range(len(m))])
    rows = maths.divide(adjugate, product(scaled[0], adjugate[:, 0]))
    return _like(m, m._make([row * row._make(factors) for row in rows]))


def _widened(x: Any) -> Any:
    return x.astype(f32) if x.dtype.is_narrow_float else x


def _like(x: Any, result: Any) -> Any:
    """Rounds what was computed from `_widened(x)`."""
    return (
        each(functools.partial(cast, dtype=x.dtype) if is_tracing() else x.dtype, result)
        if x.dtype.is_narrow_float
        else result
    )


def _length(x: Any) -> Any:
    return maths.sqrt(functools.reduce(operator.add, (number * number for number in parts_of(x.flat))))


def _scales(x: Any) -> tuple[Any, Any]:
    """A power of two that brings the largest component near 1, and its reciprocal. Scaling by them is exact."""
    if not isinstance(x.flat[0], Scalar | np.generic):
        return 1, 1  # literals are computed in double precision
    return scales(x.flat)


def _determinant(rows: Rows) -> Any:
    if len(rows) == 1:
        return rows[0][0]
    return functools.reduce(operator.add, (x * _cofactor(rows, 0, column) for column, x in enumerate(rows[0])))


def _cofactor(rows: Rows, row: int, column: int) -> Any:
    minor = [[x for j, x in enumerate(each) if j != column] for i, each in enumerate(rows) if i != row]
    return -_determinant(minor) if (row + column) % 2 else _determinant(minor)
