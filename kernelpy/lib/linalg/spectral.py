"""The eigenvalues of Hermitian matrices and the singular values of any, with their vectors."""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from kernelpy.lib.linalg import bisection, divide_and_conquer, householder, reduction, tall
from kernelpy.lib.linalg.copies import copy, elementwise, hermitian, identity, is_inside, normalise, position
from kernelpy.lib.operands import Operand, Place


def eigh(place: Place, x: Operand, *, has_vectors: bool) -> tuple[kp.Array, ...]:
    """The eigenvalues, and perhaps the eigenvectors as rows."""
    a = hermitian(place, x)
    (batch, n), scales = a.shape[:2], normalise(place, a)
    t, q = reduction.reduce(place, a.reshape(batch, 1, n, n))
    values = bisection.eigenvalues(place, t, scales, are_singular=False)
    if not has_vectors:
        return (values,)
    _take_eigenvectors[a.shape](*divide_and_conquer.eigenvectors(place, t), a)
    q.apply(a)
    return values, a


@elementwise
def _take_eigenvectors(vectors: Any, order: Any, out: Any) -> None:
    b, i, j = position()
    if is_inside(out, i, j):
        out[b, i, j] = vectors[b, order[b, i], j]


def svd(place: Place, x: Operand, *, has_vectors: bool, is_full: bool) -> tuple[kp.Array, ...]:
    """Of a matrix that is not wide: the singular values, and perhaps U transposed, and Vh."""
    a = copy(place, x, transposes=True)
    (batch, n, m), scales = a.shape, normalise(place, a)
    qr = tall.QR(place, a, may_cut=not is_full) if m > n else None
    sides = kp.empty((batch, 2, n, n), a.dtype, place.device)
    _make_sides[batch, n, n](qr.r if qr else a, sides, m > n)
    t, reflectors = reduction.reduce(place, sides)
    values = bisection.eigenvalues(place, t, scales, are_singular=True)
    if not has_vectors:
        return (values,)
    vectors = _singular_vectors(place, t, sides.reshape(2 * batch, n, n))
    reflectors.apply(vectors)
    u, vh = (kp.empty((batch, n, n), a.dtype, place.device) for _ in range(2))
    _separate[u.shape](vectors, u, vh)
    return values, qr.multiply(u, m if is_full else n) if qr else u, vh


@elementwise
def _make_sides(a: Any, sides: Any, is_factored: Any) -> None:
    """The adjoint of the matrix whose transpose is `a`, or of its R; and that matrix itself."""
    b, i, j = position()
    if is_inside(sides[b], i, j):
        sides[b, 0, i, j] = a.dtype(0) if is_factored and j > i else kp.conj(a[b, i, j])
        sides[b, 1, i, j] = a.dtype(0) if is_factored and i > j else a[b, j, i]


def _singular_vectors(place: Place, t: reduction.Tridiagonal, scratch: kp.Array) -> kp.Array:
    """The left and the right ones of each bidiagonal matrix, as rows.

    They alternate in the eigenvectors of `t`, but two are orthogonal only to within the rounding error divided by the
    sum of their singular values. QR, from the greatest down, mends that, and moves each by no more than its singular
    value hides. It also completes the vectors of those that are 0.
    """
    batch, n = scratch.shape[:2]
    _take_singular_vectors[scratch.shape](*divide_and_conquer.eigenvectors(place, t), scratch)
    q, vectors = householder.factor(place, scratch), identity(place, batch, (n, n), scratch.dtype)
    _restore_signs[batch, 1, n](scratch, vectors)
    q.apply(vectors, is_identity=True)
    return vectors


@elementwise
def _take_singular_vectors(vectors: Any, order: Any, out: Any) -> None:
    b, i, j = position()
    if is_inside(out, i, j):
        out[b, i, j] = vectors[b // 2, order[b // 2, -1 - kp.i32(i)], 2 * j + 1 - b % 2]


@elementwise
def _restore_signs(r: Any, out: Any) -> None:
    b, i, j = position()
    if i == 0 and is_inside(out, j, j) and r[b, j, j].real < 0:
        out[b, j, j] = -1


@elementwise
def _separate(vectors: Any, u: Any, vh: Any) -> None:
    b, i, j = position()
    if is_inside(vh, i, j):
        u[b, i, j], vh[b, i, j] = vectors[2 * b, i, j], kp.conj(vectors[2 * b + 1, i, j])
