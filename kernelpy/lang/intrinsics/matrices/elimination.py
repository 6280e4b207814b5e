"""Gaussian elimination with partial pivoting, and Cholesky's for a positive definite matrix."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from kernelpy.lang.intrinsics.derivatives import detach, is_differentiating, varying_as
from kernelpy.lang.intrinsics.maths import abs, bitcast, clip, max, sqrt, where
from kernelpy.lang.intrinsics.matrices.arithmetic import (
    Row,
    Rows,
    are_finite,
    bits,
    dot,
    dtype_of,
    epsilon,
    matrix,
    multiply_add,
    plus_dot,
    scales,
    swapped,
    transposed,
)
from kernelpy.lang.intrinsics.matrices.operands import in_floats, in_floats_or_complex, of_kind, option, square
from kernelpy.lang.scalars import describe
from kernelpy.lang.tracer import intrinsic
from kernelpy.lang.vector_parts import usage_error
from kernelpy.lang.vectors import Compound, of_shape


class _Elimination:
    """The triangle that is left of a matrix, and the steps that led there. A pivot of 0 is replaced by `spare`."""

    def __init__(self, a: Any, spare: Any = 1) -> None:
        self.is_finite = are_finite(a.flat)
        self.is_regular = self.is_finite
        self.swaps: list[list[Any]] = []  # for each column, whether each row below took the pivot's place
        self.factors: list[list[Any]] = []
        self.pivots: list[Any] = []
        self.upper: list[Row] = []  # each row from its pivot on
        rest = [list(row) for row in detach(a)]
        while rest:
            top, *rest = rest
            self.swaps.append([])
            for at, row in enumerate(rest):
                self.swaps[-1].append(abs(row[0]) > abs(top[0]))
                top, rest[at] = swapped(self.swaps[-1][-1], top, row)
            self.is_regular &= top[0] != 0
            self.pivots.append(top[0])
            self.upper.append([where(top[0] == 0, spare, top[0]), *top[1:]])
            self.factors.append([-row[0] / self.upper[-1][0] for row in rest])
            rest = [_plus(factor, top[1:], row[1:]) for factor, row in zip(self.factors[-1], rest, strict=True)]
        self.is_regular &= are_finite(self.pivots)

    def solve(self, column: Row) -> list[Any]:
        reduced, rest = [], list(column)
        for swaps, factors in zip(self.swaps, self.factors, strict=True):
            top, *rest = rest
            for at, swap in enumerate(swaps):
                (top,), (rest[at],) = swapped(swap, [top], [rest[at]])
            reduced.append(top)
            rest = _plus(top, factors, rest)
        solution: list[Any] = []
        for (pivot, *row), number in zip(self.upper[::-1], reduced[::-1], strict=True):
            solution.insert(0, plus_dot(number, [-x for x in row], solution) / pivot)
        return solution

    def signed(self, number: Any) -> Any:
        """Negated if the number of swaps is odd."""
        swaps = [swap for column in self.swaps for swap in column]
        return where(functools.reduce(operator.xor, swaps, False), -number, number)


def _plus(factor: Any, scaled: Row, row: Row) -> list[Any]:
    return [multiply_add(factor, x, y) for x, y in zip(scaled, row, strict=True)]


@intrinsic
def solve(a: Any, b: Any) -> Any:
    """The `x` for which `a @ x` is `b`, a vector or a matrix. It is NaN if `a` is singular or not finite."""
    a, b = square("solve", a), of_kind("solve", b, Compound)
    if len(a) != len(b):
        raise usage_error(f"kp.solve() of {describe(a)} needs {len(a)} rows on the right, but this is {describe(b)}")
    x = in_floats_or_complex(_solve, a, b if b.ndim == 2 else of_shape(len(b), 1)._of(b.flat))
    return b._of(x.flat)


def _solve(a: Any, b: Any) -> Any:
    eliminated, changes = _Elimination(a), None
    columns = [eliminated.solve(column) for column in detach(b).T]
    if is_differentiating():  # a @ dx = db - da @ x
        residuals = (
            [y - dot(row, x) for row, y in zip(a, given, strict=True)] for x, given in zip(columns, b.T, strict=True)
        )
        changes = transposed(list(map(eliminated.solve, residuals)))
    return matrix(transposed(columns), eliminated.is_regular, changes)


def pivoted_inverse(a: Any) -> Any:
    return _solve(a, a.identity(a.dtype))


def pivoted_determinant(a: Any) -> Any:
    eliminated = _Elimination(a)
    value = where(eliminated.is_finite, eliminated.signed(_product(eliminated.pivots)), np.nan)
    if not is_differentiating():
        return value
    # The slopes are the cofactors. Those of a singular matrix are found from a regular one within a rounding error.
    tiny = float(np.finfo(a.dtype.dtype).tiny)
    nearby = _Elimination(a, max(scales(a.flat)[1] * epsilon(value), tiny))
    size = nearby.signed(_product([row[0] for row in nearby.upper]))
    cofactors = [x * size for column in a.identity(a.dtype) for x in nearby.solve(column)]
    return varying_as(dot(cofactors, a.flat), value, 1)


def _product(numbers: Row) -> Any:
    """It overflows or underflows only if the result does, since the exponents are summed apart."""
    dtype = dtype_of(numbers[0])
    limits, one = np.finfo(dtype.dtype), bits(dtype, 1)
    product, exponent = 1, 0
    for number in numbers:
        down, up = scales([number])
        product *= number * down
        exponent += (bitcast(up, dtype.signed) - one) >> limits.nmant
    for _ in range(3):
        step = clip(exponent, limits.minexp, -limits.minexp)
        product *= bitcast((step << limits.nmant) + one, dtype)
        exponent -= step
    return product


@intrinsic
def cholesky(a: Any, *, upper: bool = False) -> Any:
    """The lower triangular `l` for which `l @ l.T` is `a`, of which only the lower triangle is read.

    With `upper`, both are the upper triangle. The result is NaN unless `a` is positive definite and finite.
    """
    a = square("cholesky", a)
    if option("cholesky", "upper", upper, False, True):
        return in_floats(_cholesky, a.T).T
    return in_floats(_cholesky, a)


def _cholesky(a: Any) -> Any:
    lower: list[list[Any]] = []
    is_valid = are_finite([x for at, row in enumerate(a) for x in row.flat[: at + 1]])
    for at, given in enumerate(a):
        row: list[Any] = []
        for above, x in zip(lower, given, strict=False):
            row.append(plus_dot(x, [-y for y in row], above[:-1]) / above[-1])
        pivot = plus_dot(given[at], [-y for y in row], row)
        is_valid &= pivot > 0
        lower.append([*row, sqrt(pivot)])
    rows: Rows = [[*row, *[a.dtype(0)] * (len(a) - len(row))] for row in lower]
    return matrix([detach(tuple(row)) for row in rows], is_valid, rows)
