"""The eigenvectors of a tridiagonal matrix, by Cuppen's divide and conquer, with the vectors of Gu and Eisenstat.

The matrix is torn into single elements. Each level then merges pairs of blocks, whose eigenvectors are known, across
the tear between them. In that basis a pair is `diag(poles) + rho * outer(z, z)`. The launches depend only on the size.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.linalg import secular
from kernelpy.lib.linalg.copies import identity
from kernelpy.lib.linalg.groups import SUBGROUP
from kernelpy.lib.linalg.reduction import Tridiagonal
from kernelpy.lib.linalg.scalars import EPSILON, scale_of
from kernelpy.lib.linalg.updates import Product, product_for
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import ceil_div, unsigned

# The rows of `floats`, which has a column for each position of a block. Weights are `rho * z ** 2`, with the sign of z.
_VALUE, _SORTED_POLE, _SORTED_WEIGHT, _POLE, _WEIGHT, _SIGN, _ORIGIN, _OFFSET, _Z, _COSINE, _SINE, _SCALE = range(12)
# The rows of `integers`. A source is the row of the eigenvector, from the level before, that a pole belongs to.
_SORTED_SOURCE, _SOURCE, _ROTATED, _PARTNER, _ROOTS, _ROTATIONS = range(6)

_by_positions = kp.kernel(workgroup=(1, 1, SUBGROUP), checked=False)  # the grid is the batch, blocks and positions


def eigenvectors(place: Place, t: Tridiagonal) -> tuple[kp.Array, kp.Array]:
    """The eigenvectors as rows, in no order; and the row of each, by ascending eigenvalue."""
    (batch, n), dtype, device = t.diagonal.shape, t.diagonal.dtype, place.device
    floats = kp.empty((batch, _SCALE + 1, n), dtype, device)
    integers = kp.empty((batch, _ROTATIONS + 1, n), kp.i32, device)
    vectors = identity(place, batch, (n, n), dtype)
    merged, basis = (kp.empty((batch, n, n), dtype, device) for _ in range(2))
    _tear[batch, 1, n](*t, floats)
    half = 1
    while half < n:
        blocks, size = ceil_div(n, 2 * half), min(2 * half, n)
        _sort[batch, blocks, size](floats, integers, vectors, t.off_diagonal, half)
        _deflate[batch, 1, blocks](floats, integers, half)
        _find_roots[batch, blocks, size](floats, integers, half)
        _recompute_z[batch, blocks, size](floats, integers, half)
        _find_basis[batch, blocks, size](floats, integers, basis, half)
        product = product_for(place, half)
        _merge_kernel(product)[product.grid(batch * ceil_div(n, half), size, half)](merged, basis, vectors, half)
        vectors, merged, half = merged, vectors, 2 * half
    _sort[batch, 1, n](floats, integers, vectors, t.off_diagonal, half)
    return vectors, integers[:, _SORTED_SOURCE]


def _block(floats: Any, integers: Any, number: Any, half: Any) -> tuple[Any, Any, Any]:
    """In a kernel: the columns of a block in the two arrays, and where it starts."""
    b, start = kp.global_id(0), number * 2 * half
    return floats[b, :, start : start + 2 * half], integers[b, :, start : start + 2 * half], start


@_by_positions
def _tear(diagonal: Any, off_diagonal: Any, floats: Any) -> None:
    b, i = kp.global_id(0), kp.global_id(2)
    if i < diagonal.shape[1]:
        floats[b, _VALUE, i] = diagonal[b, i] - abs(off_diagonal[b, i]) - (abs(off_diagonal[b, i - 1]) if i else 0)


@_by_positions
def _sort(floats: Any, integers: Any, vectors: Any, off_diagonal: Any, half: int) -> None:
    """Each thread counts the values before its own."""
    b, i, (f, index, start) = kp.global_id(0), kp.global_id(2), _block(floats, integers, kp.global_id(1), half)
    if i >= f.shape[1]:
        return
    value, rank, weight = f[_VALUE, i], kp.u32(0), f.dtype(0)
    for j in range(f.shape[1]):
        rank += f[_VALUE, j] < value or (f[_VALUE, j] == value and j < i)
    if half < f.shape[1]:
        tear = off_diagonal[b, start + half - 1]
        z = vectors[b, start + i, start + half - (i < half)]
        weight = z * abs(z) * (abs(tear) if i < half else tear)
    f[_SORTED_POLE, rank], f[_SORTED_WEIGHT, rank], index[_SORTED_SOURCE, rank] = value, weight, start + i


@_by_positions
def _deflate(floats: Any, integers: Any, half: int) -> None:
    """A thread scales a block, and moves to its end the poles that are eigenvalues already.

    Those are the poles with a negligible weight, and all but one of those that nearly coincide, after a rotation.
    """
    f, index, _ = _block(floats, integers, kp.global_id(2), half)
    size, dtype = f.shape[1], f.dtype
    if size == 0:
        return
    rho = dtype(0)
    for weight in f[_SORTED_WEIGHT]:
        rho += abs(weight)
    scale = scale_of(max(abs(f[_SORTED_POLE, 0]), abs(f[_SORTED_POLE, size - 1]), rho))
    tolerance, roots, rotations = 2 * EPSILON[dtype], kp.i32(0), kp.i32(0)
    for j in range(size):
        pole, signed, source = f[_SORTED_POLE, j] * (1 / scale), f[_SORTED_WEIGHT, j], index[_SORTED_SOURCE, j]
        weight, sign, end = abs(signed) * (1 / scale), dtype(-1 if signed < 0 else 1), size - 1 - (j - roots)
        if rho * (1 / scale) * weight <= tolerance**2:
            f[_POLE, end], index[_SOURCE, end] = pole, source
            continue
        if roots > 0:
            last = roots - 1
            gap, total = pole - f[_POLE, last], weight + f[_WEIGHT, last]
            own, other = weight / total, f[_WEIGHT, last] / total
            if gap * gap * own * other <= tolerance**2:
                f[_COSINE, rotations], f[_SINE, rotations] = sign * kp.sqrt(own), -f[_SIGN, last] * kp.sqrt(other)
                index[_ROTATED, rotations], index[_PARTNER, rotations] = index[_SOURCE, last], source
                f[_POLE, end], index[_SOURCE, end] = f[_POLE, last] + gap * other, index[_SOURCE, last]
                pole, weight, sign, roots, rotations = pole - gap * other, total, dtype(1), last, rotations + 1
        f[_POLE, roots], f[_WEIGHT, roots], f[_SIGN, roots], index[_SOURCE, roots] = pole, weight, sign, source
        roots += 1
    f[_SCALE, 0], index[_ROOTS, 0], index[_ROTATIONS, 0] = scale, roots, rotations


@_by_positions
def _find_roots(floats: Any, integers: Any, half: int) -> None:
    i, (f, index, _) = kp.global_id(2), _block(floats, integers, kp.global_id(1), half)
    if i < f.shape[1]:
        roots, origin, offset = index[_ROOTS, 0], f[_POLE, i], f.dtype(0)
        if i < roots:
            origin, offset = secular.root(f[_POLE, :roots], f[_WEIGHT, :roots], i)
        f[_ORIGIN, i], f[_OFFSET, i], f[_VALUE, i] = origin, offset, (origin + offset) * f[_SCALE, 0]


def _distance(f: Any, root: Any, pole: Any) -> Any:
    return secular.distance(f[_ORIGIN, root], f[_OFFSET, root], f[_POLE, pole])


@_by_positions
def _recompute_z(floats: Any, integers: Any, half: int) -> None:
    """The z for which the computed roots are exact. Its eigenvectors are orthogonal, however close the roots are."""
    j, (f, index, _) = kp.global_id(2), _block(floats, integers, kp.global_id(1), half)
    if j < index[_ROOTS, 0]:
        weight = _distance(f, j, j)
        for i in range(index[_ROOTS, 0]):
            weight *= 1 if i == j else _distance(f, i, j) / (f[_POLE, i] - f[_POLE, j])
        f[_Z, j] = f[_SIGN, j] * kp.sqrt(weight)


@_by_positions
def _find_basis(floats: Any, integers: Any, basis: Any, half: int) -> None:
    """A thread writes a column: one new eigenvector, in terms of the old ones."""
    i, (f, index, start) = kp.global_id(2), _block(floats, integers, kp.global_id(1), half)
    if i >= f.shape[1]:
        return
    column, roots, squares = basis[kp.global_id(0), :, unsigned(start + i)], index[_ROOTS, 0], f.dtype(0)
    if i < roots:
        for j in range(roots):
            squares += (f[_Z, j] / _distance(f, i, j)) ** 2
    norm = kp.sqrt(squares)
    for j in range(f.shape[1]):
        is_mixed = i < roots and j < roots
        column[index[_SOURCE, j]] = f[_Z, j] / (_distance(f, i, j) * norm) if is_mixed else f.dtype(i == j)
    for k in range(index[_ROTATIONS, 0] - 1, -1, -1):
        first, second, c, s = index[_ROTATED, k], index[_PARTNER, k], f[_COSINE, k], f[_SINE, k]
        column[first], column[second] = c * column[first] - s * column[second], s * column[first] + c * column[second]


@cache
def _merge_kernel(product: Product) -> kp.Kernel:
    def merge(out: Any, basis: Any, vectors: Any, half: int) -> None:
        """The old vectors of each half are 0 in the other, so each half has a product of its own."""
        b, number = divmod(kp.global_id(0), ceil_div(out.shape[1], half))
        start, top = number * half, number // 2 * 2 * half
        stop, bottom = start + half, top + 2 * half
        parts = out[b, top:bottom, start:stop], basis[b, start:stop, top:bottom], vectors[b, start:stop, start:stop]
        product.multiply(*parts, False, True, False)

    return product.kernel(merge)
