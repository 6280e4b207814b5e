"""The singular value decomposition, and the eigenvalues of a symmetric matrix."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelpy.lang.intrinsics.derivatives import detach, is_active, is_differentiating
from kernelpy.lang.intrinsics.maths import abs, max, min, where
from kernelpy.lang.intrinsics.matrices import jacobi
from kernelpy.lang.intrinsics.matrices.arithmetic import (
    Row,
    Rows,
    are_finite,
    dots,
    epsilon,
    length,
    matrix,
    scales,
    skew,
    swapped,
    transposed,
    vector,
)
from kernelpy.lang.intrinsics.matrices.householder import triangulated
from kernelpy.lang.intrinsics.matrices.operands import in_floats, of_kind, option, square
from kernelpy.lang.tracer import intrinsic
from kernelpy.lang.vectors import Matrix


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


@intrinsic
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """`U`, `S` and `Vh` with `a == U @ diag(S) @ Vh`, as in NumPy. `S` descends. They are NaN unless `a` is finite."""
    a, is_full = of_kind("svd", a, Matrix), option("svd", "full_matrices", full_matrices, True, False)
    is_wide = a.shape[0] < a.shape[1]
    u, s, vh = in_floats(functools.partial(_svd, is_full), a.T if is_wide else a)
    if not option("svd", "compute_uv", compute_uv, True, False):
        return s
    return SVDResult(vh.T, s, u.T) if is_wide else SVDResult(u, s, vh)


def _svd(is_full: bool, a: Any) -> tuple[Any, ...]:
    height, width = a.shape
    down, up = scales(a.flat, jacobi.SIZE)
    columns, v, has_converged = jacobi.orthogonalised((detach(a) * down).T)
    ordered = _sorted([[length(column), *column, *other] for column, other in zip(columns, v, strict=True)], -1)
    s, v = [row[0] * up for row in ordered], [row[1 + height :] for row in ordered]
    # Normalising the columns would not do for those that are 0, or nothing but rounding errors.
    u, r = triangulated([row[1 : 1 + height] for row in ordered])
    u[:width] = [[where(r[k][k] < 0, -x, x) for x in u[k]] for k in range(width)]

    du = ds = dv = None
    count, is_valid = height if is_full else width, are_finite(a.flat) & has_converged
    if is_differentiating():
        p = dots(u, dots(v, a))
        s = _parted(s, p)
        du, ds, dv = _svd_changes(p, u, s, v)
        du = transposed(du[:count])
    return matrix(transposed(u[:count]), is_valid, du), vector(s, is_valid, ds), matrix(v, is_valid, dv)


def _svd_changes(p: Rows, u: Rows, s: Row, v: Rows) -> tuple[Rows, Row, Rows]:
    """`u` and `v` turn together by the symmetric part of `p = u.T @ da @ v`, and against each other by the rest.

    Only the first is divided by the gaps between singular values, and it does not change `u @ v.T`.
    """
    turn_u, turn_v = {}, {}
    for j, value in enumerate(s):
        for i in range(j + 1, len(s)):
            together = (p[i][j] + p[j][i]) * (_over_gap(value, s[i]) * 0.5)
            against = (p[i][j] - p[j][i]) * (0.5 / (value + s[i]))
            turn_u[i, j], turn_v[i, j] = together + against, together - against
        turn_u |= {(i, j): p[i][j] / value for i in range(len(s), len(u))}
    return skew(turn_u, u), [p[k][k] for k in range(len(s))], skew(turn_v, v)


@intrinsic
def eigh(a: Any, UPLO: str = "L") -> Any:
    """The eigenvalues of a symmetric matrix in ascending order, and its eigenvectors as columns, as in NumPy.

    Only the lower triangle is read, or the upper for "U". They are NaN unless that is finite.
    """
    a = square("eigh", a)
    return in_floats(_eigh, a if option("eigh", "UPLO", UPLO, "L", "U") == "L" else a.T)


def _eigh(a: Any) -> EighResult:
    size = len(a)
    a = a._of([a[i, j] if j <= i else a[j, i] for i in range(size) for j in range(size)])
    lower = [row.flat[: at + 1] for at, row in enumerate(detach(a))]
    read = [x for row in lower for x in row]
    down, up = scales(read, jacobi.SIZE)
    values, v, has_converged = jacobi.diagonalised([[x * down for x in row] for row in lower])
    ordered = _sorted([[value, *column] for value, column in zip(values, v, strict=True)], 1)
    values, v = [row[0] * up for row in ordered], [row[1:] for row in ordered]

    changes = dv = None
    if is_differentiating():
        p = dots(v, dots(v, a))
        values = _parted(values[::-1], p)[::-1]
        turn = {(i, j): p[i][j] * _over_gap(values[j], values[i]) for i in range(size) for j in range(i)}
        changes, dv = [p[k][k] for k in range(size)], transposed(skew(turn, v))
    is_valid = are_finite(read) & has_converged
    return EighResult(vector(values, is_valid, changes), matrix(transposed(v), is_valid, dv))


def _parted(values: Row, p: Rows) -> list[Any]:
    """Descending values, moved apart where they are too close to divide by, if both they and the vectors are in use.

    The gradient of `u @ diag(f(s)) @ vh` has the term `(f(s[i]) - f(s[j])) / (s[i] - s[j])`. At a tie that is the slope
    of `f`, which the gradients of `u` and `vh` no longer show. So the backward kernel works at a nearby matrix.
    """
    others = [x for i, row in enumerate(p) for j, x in enumerate(row) if i != j]
    is_needed = is_active(*others) & is_active(*(p[k][k] for k in range(len(values))))
    eps, largest = epsilon(values[0]), max(abs(values[0]), abs(values[-1]))
    # Zeros beside larger values stay below any threshold that tells the rank.
    between_zeros = where(largest == 0, eps**0.5, largest * (eps / len(values)))
    sizes = (max(abs(a), abs(b)) for a, b in itertools.pairwise(values))
    gaps = [where(size == 0, between_zeros, size * (1.25 * eps**0.5)) for size in sizes]
    lowered, raised = [values[0]], [values[-1]]
    for value, gap in zip(values[1:], gaps, strict=True):
        lowered.append(min(value, lowered[-1] - gap))
    for value, gap in zip(values[-2::-1], gaps[::-1], strict=True):
        raised.insert(0, max(value, raised[0] + gap))
    ends_in_zero = values[-1] == 0  # singular values must not become negative
    parted = (where(ends_in_zero, high, low + (high - low) * 0.5) for low, high in zip(lowered, raised, strict=True))
    return [where(is_needed, new, old) for new, old in zip(parted, values, strict=True)]


def _over_gap(a: Any, b: Any) -> Any:
    """`1 / (a - b)`; or 0 if they are so close that this would mostly magnify rounding errors."""
    return where(abs(a - b) > max(abs(a), abs(b)) * epsilon(a) ** 0.5, 1 / (a - b), 0)


def _sorted(rows: Rows, direction: int) -> Rows:
    """By their first numbers."""
    rows = list(rows)
    for i, j in _merge_exchanges(len(rows)):
        is_misplaced = rows[i][0] > rows[j][0] if direction > 0 else rows[i][0] < rows[j][0]
        rows[i], rows[j] = swapped(is_misplaced, rows[i], rows[j])
    return rows


def _merge_exchanges(count: int) -> Iterator[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for distance in (run >> step for step in range(level + 1)):
            for i in range(count - distance):
                is_in_one_merge = i // (2 * run) == (i + distance) // (2 * run)
                if is_in_one_merge and (distance == run or i // distance % 2):
                    yield i, i + distance
