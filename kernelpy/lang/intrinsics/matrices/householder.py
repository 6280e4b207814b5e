"""The QR decomposition by Householder's reflections, with LAPACK's signs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from kernelpy.lang.intrinsics.derivatives import detach, is_differentiating
from kernelpy.lang.intrinsics.maths import copysign, fma, sqrt, where
from kernelpy.lang.intrinsics.matrices.arithmetic import (
    Row,
    Rows,
    are_finite,
    dot,
    dots,
    dtype_of,
    matrix,
    plus_dot,
    scales,
    skew,
    transposed,
)
from kernelpy.lang.intrinsics.matrices.operands import in_floats, of_kind, option
from kernelpy.lang.tracer import intrinsic
from kernelpy.lang.vectors import Matrix


class QRResult(NamedTuple):
    Q: Any
    R: Any


class _Reflection:
    """`I - weight * outer(v, v)`, where `v` is 1 and then `tail`. It takes a column to `image` and then zeros."""

    def __init__(self, column: Row) -> None:
        down, up = scales(column)
        first, *rest = (x * down for x in column)
        squares = dot(rest, rest)
        is_done = squares == 0
        image = -copysign(sqrt(fma(first, first, squares)), first)
        reciprocal = where(is_done, 0, 1 / (first - image))
        self.tail = [x * reciprocal for x in rest]
        self.weight = where(is_done, 0, (image - first) / image)
        self.image = where(is_done, column[0], image * up)

    def of(self, column: Row) -> list[Any]:
        first, *rest = column
        step = -self.weight * plus_dot(first, self.tail, rest)
        return [first + step, *(fma(step, v, x) for v, x in zip(self.tail, rest, strict=True))]


def triangulated(columns: Rows) -> tuple[list[list[Any]], list[list[Any]]]:
    """The columns of a square Q, and those of R down to its diagonal."""
    height, dtype = len(columns[0]), dtype_of(columns[0][0])
    r, reflections = [list(column) for column in columns], []
    for k in range(min(height - 1, len(r))):
        reflections.append(reflection := _Reflection(r[k][k:]))
        r[k][k:] = [reflection.image]
        for column in r[k + 1 :]:
            column[k:] = reflection.of(column[k:])
    # From the last reflection to the first, each meets only the corner of Q that is no longer the identity.
    q = [[dtype(i == j) for i in range(height)] for j in range(height)]
    for k, reflection in reversed(list(enumerate(reflections))):
        q[k][k:] = [1 - reflection.weight, *(-reflection.weight * v for v in reflection.tail)]
        for column in q[k + 1 :]:
            column[k:] = reflection.of(column[k:])
    return q, r


@intrinsic
def qr(a: Any, mode: str = "reduced") -> Any:
    """`Q` with orthonormal columns and an upper triangular `R`, whose product is `a`. NaN unless `a` is finite.

    As in NumPy, `Q` has no more columns than `a` unless the mode is "complete", and "r" gives `R` alone.
    """
    is_complete = option("qr", "mode", mode, "reduced", "complete", "r") == "complete"
    result = in_floats(functools.partial(_qr, is_complete), of_kind("qr", a, Matrix))
    return result.R if mode == "r" else result


def _qr(is_complete: bool, a: Any) -> QRResult:
    q, r = triangulated(detach(a).T)
    count = len(a) if is_complete else min(a.shape)
    is_valid = are_finite(a.flat) & are_finite([x for column in r for x in column])

    def q_rows(columns: Rows) -> Rows:
        return transposed(columns[:count])

    def r_rows(columns: Rows) -> Rows:
        return transposed([[*column, *[a.dtype(0)] * (count - len(column))] for column in columns])

    dq, dr = _changes(a, q, r) if is_differentiating() else (None, None)
    return QRResult(matrix(q_rows(q), is_valid, dq and q_rows(dq)), matrix(r_rows(r), is_valid, dr and r_rows(dr)))


def _changes(a: Any, q: Rows, r: Rows) -> tuple[Rows, Rows]:
    """With `dq = q @ w` for a skew-symmetric `w`, `q.T @ da = w @ r + dr`. Below the diagonal, that gives `w`."""
    projected, w = dots(q, a.T), dict[tuple[int, int], Any]()
    for j, column in enumerate(r[: len(q)]):
        for i in range(j + 1, len(q)):
            w[i, j] = plus_dot(projected[i][j], [-w[i, k] for k in range(j)], column[:j]) / column[j]

    def change(i: int, j: int) -> Any:
        others = [k for k in range(len(r[j])) if k != i]
        return plus_dot(projected[i][j], [-w[i, k] if k < i else w[k, i] for k in others], [r[j][k] for k in others])

    return skew(w, q), [[change(i, j) for i in range(len(column))] for j, column in enumerate(r)]
