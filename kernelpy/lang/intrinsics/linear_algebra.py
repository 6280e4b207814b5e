"""Functions of vectors and matrices, in kernels and outside. A zero length or determinant gives infinities or NaN."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from kernelpy.lang.intrinsics import maths
from kernelpy.lang.intrinsics.derivatives import flat_at_zero
from kernelpy.lang.scalars import describe
from kernelpy.lang.tracer import intrinsic
from kernelpy.lang.vector_types import vec3
from kernelpy.lang.vectors import Compound, Matrix, Vector, mistake, of_shape, product

Rows = Sequence[Sequence[Any]]


def _taken(user: str, given: Any, kind: type[Compound]) -> Any:
    if not isinstance(given, kind):
        wanted, example = ("a matrix", "mat3") if kind is Matrix else ("a vector", "vec3")
        raise mistake(f"kp.{user}() needs {wanted}, but this is {describe(given)}", f"Make one with kp.{example}(...).")
    return given._of(given.flat)  # a constant from outside the kernel takes the kernel's arithmetic


def _square(user: str, given: Any) -> Any:
    matrix = _taken(user, given, Matrix)
    if matrix.shape[0] != matrix.shape[1]:
        raise mistake(f"kp.{user}() needs a square matrix, but this is {describe(matrix)}")
    return matrix


@intrinsic
def dot(a: Any, b: Any) -> Any:
    """The sum of the products of the components of two vectors."""
    return product(_taken("dot", a, Vector), _taken("dot", b, Vector))


@intrinsic
def cross(a: Any, b: Any) -> Any:
    """The cross product. That of two `vec2` is a number: the z that it would have."""
    a, b = _taken("cross", a, Vector), _taken("cross", b, Vector)
    if len(a) != len(b) or len(a) == 4:
        raise mistake(f"kp.cross() takes two vec3 or two vec2, but these are {describe(a)} and {describe(b)}")
    z = a.x * b.y - a.y * b.x
    return z if len(a) == 2 else vec3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, z)


@intrinsic
def outer(a: Any, b: Any) -> Any:
    """The matrix of `a[i] * b[j]`."""
    a, b = _taken("outer", a, Vector), _taken("outer", b, Vector)
    return of_shape(len(a), len(b))._of([x * y for x in a for y in b])


@intrinsic
def norm(x: Any) -> Any:
    """The root of the sum of the squares of the components. Unlike `kp.hypot(*x)`, it overflows where they do."""
    components = map(maths.as_float, _taken("norm", x, Compound).flat)
    return flat_at_zero(maths.sqrt(functools.reduce(operator.add, (number * number for number in components))))


@intrinsic
def normalize(v: Any) -> Any:
    """`v / norm(v)`."""
    return maths.divide(_taken("normalize", v, Vector), norm(v))


@intrinsic
def diag(v: Any) -> Any:
    """The matrix with `v` on its diagonal."""
    size = len(v := _taken("diag", v, Vector))
    return of_shape(size, size)._of([v[row] if row == column else 0 for row in range(size) for column in range(size)])


@intrinsic
def trace(m: Any) -> Any:
    """The sum of the diagonal."""
    return functools.reduce(operator.add, (row[at] for at, row in enumerate(_square("trace", m))))


@intrinsic
def determinant(m: Any) -> Any:
    """By cofactors along the first row."""
    return _determinant(_square("determinant", m))


@intrinsic
def inverse(m: Any) -> Any:
    """By cofactors, without pivoting, so the determinant must be within the range of the type."""
    m = maths.as_float(_square("inverse", m))
    adjugate = m._make([[_cofactor(m, row, column) for row in range(len(m))] for column in range(len(m))])
    return maths.divide(adjugate, product(m[0], adjugate[:, 0]))


def _determinant(rows: Rows) -> Any:
    if len(rows) == 1:
        return rows[0][0]
    return functools.reduce(operator.add, (x * _cofactor(rows, 0, column) for column, x in enumerate(rows[0])))


def _cofactor(rows: Rows, row: int, column: int) -> Any:
    minor = [[x for j, x in enumerate(each) if j != column] for i, each in enumerate(rows) if i != row]
    return -_determinant(minor) if (row + column) % 2 else _determinant(minor)
