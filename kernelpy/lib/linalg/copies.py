"""Copies of matrices, which also transpose them, take a triangle or scale them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.linalg.groups import SUBGROUP, Group, group_for, grouped
from kernelpy.lib.linalg.scalars import scale_of
from kernelpy.lib.operands import Operand, Place, dtype_of, is_contiguous
from kernelpy.lib.schedules import WORKGROUP_THREADS, ceil_div, unsigned

_PART = 1 << 15  # the elements that one workgroup scales

elementwise = kp.kernel(workgroup=(1, 8, SUBGROUP), checked=False)  # a transposed read then uses whole cache lines


def position() -> tuple[Any, Any, Any]:
    """In a kernel: the matrix, the row and the column."""
    return unsigned(kp.global_id(0)), unsigned(kp.global_id(1)), unsigned(kp.global_id(2))


def is_inside(x: Any, i: Any, j: Any) -> Any:
    return i < unsigned(x.shape[1]) and j < unsigned(x.shape[2])


def swapped(x: Operand) -> Operand:
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def stacked(place: Place, x: Operand) -> Operand:
    """As a C-contiguous array with one batch axis, which may be a view."""
    return (x if is_contiguous(x) else contiguous_copy(place, x)).reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def copy(
    place: Place,
    x: Operand,
    shape: tuple[int, int] | None = None,
    *,
    transposes: bool = False,
    conjugates: bool = False,
    upper: bool = False,
) -> kp.Array:
    """With one batch axis. Each matrix is cut to `shape`, or extended with the identity. `upper` zeroes the rest."""
    if not is_contiguous(x) and is_contiguous(swapped(x)):
        x, transposes = swapped(x), not transposes
    x = stacked(place, x)
    out = kp.empty((len(x), *(shape or x.shape[1:][:: -1 if transposes else 1])), dtype_of(x), place.device)
    _copy[out.shape](x, out, transposes, conjugates, upper)
    return out


@elementwise
def _copy(x: Any, out: Any, transposes: Any, conjugates: Any, upper: Any) -> None:
    b, i, j = position()
    if is_inside(out, i, j):
        value = x.dtype(i == j)
        if i <= j or not upper:
            if transposes and is_inside(x, j, i):
                value = x[b, j, i]
            elif not transposes and is_inside(x, i, j):
                value = x[b, i, j]
        out[b, i, j] = kp.conj(value) if conjugates else value


def identity(place: Place, batch: int, shape: tuple[int, int], dtype: kp.DType) -> kp.Array:
    return copy(place, kp.empty((batch, 0, 0), dtype, place.device), shape)


def hermitian(place: Place, x: Operand) -> kp.Array:
    """The Hermitian matrices that have these lower triangles."""
    x = stacked(place, x)
    out = kp.empty(x.shape, dtype_of(x), place.device)
    _mirror[out.shape](x, out)
    return out


@elementwise
def _mirror(x: Any, out: Any) -> None:
    b, i, j = position()
    if is_inside(out, i, j):
        out[b, i, j] = x[b, i, j] if i > j else kp.conj(x[b, j, i]) if i < j else x.dtype(x[b, i, j].real)


def normalise(place: Place, a: kp.Array) -> kp.Array:
    """Divides each matrix by a power of two near its largest element, and gives those. They must be finite."""
    (batch, rows, columns), dtype = a.shape, a.dtype.real
    flat, parts = a.reshape(batch, rows * columns), max(1, ceil_div(rows * columns, _PART))
    maxima, scales = kp.empty((batch, parts), dtype, place.device), kp.empty(batch, dtype, place.device)
    group = group_for(place, max(rows, columns), WORKGROUP_THREADS)
    _find_maxima(group, (batch, parts), flat, maxima)
    _scale(group, (batch, parts), flat, maxima, scales)
    _require_finite[batch](scales)
    return scales


def _part(a: Any) -> Any:
    start = kp.group_id(1) * _PART
    return a[kp.global_id(0), start : start + _PART]


@grouped
def _find_maxima(group: Group, a: Any, maxima: Any) -> None:
    x = _part(a)
    largest = group.largest(x, 0, len(x))
    if group.thread() == 0:
        maxima[kp.global_id(0), kp.group_id(1)] = largest


@grouped
def _scale(group: Group, a: Any, maxima: Any, scales: Any) -> None:
    """A GPU reports an error late, and runs on. So a matrix that is not finite becomes zeros, with a scale of NaN."""
    b, x = kp.global_id(0), _part(a)
    largest = group.largest(maxima[b], 0, maxima.shape[1])
    is_finite, scale = kp.isfinite(largest), scale_of(largest)
    group.fill(x, 0, len(x), lambda i: x[i] * (1 / scale) if is_finite else x.dtype(0))
    if kp.global_id(1) == 0:
        scales[b] = scale if is_finite else math.nan


@kp.kernel(workgroup=SUBGROUP)
def _require_finite(scales: Any) -> None:
    b = kp.global_id()
    if b < len(scales) and kp.isnan(scales[b]):
        raise np.linalg.LinAlgError(f"matrix {b} has an infinity or a NaN, so its decomposition cannot converge")
