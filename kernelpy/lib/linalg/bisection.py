"""The eigenvalues of a tridiagonal matrix, by bisection, with a thread for each.

It halves the range of a float's bits, so that it takes a fixed number of steps and finds even the least singular
value of a bidiagonal matrix to full precision.
"""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from kernelpy.lib.linalg.groups import SUBGROUP
from kernelpy.lib.linalg.reduction import Tridiagonal
from kernelpy.lib.linalg.scalars import TINY
from kernelpy.lib.operands import Place

_BOUND = 2.0**40  # on the eigenvalues of a matrix that was normalised


def eigenvalues(place: Place, t: Tridiagonal, scales: kp.Array, *, are_singular: bool) -> kp.Array:
    """All, ascending; or the greater half, descending. They are multiplied by `scales`."""
    batch, n = t.diagonal.shape
    out = kp.empty((batch, n // 2 if are_singular else n), scales.dtype, place.device)
    _bisect[out.shape](*t, scales, out, are_singular)
    return out


@kp.kernel(workgroup=(1, SUBGROUP), checked=False)
def _bisect(diagonal: Any, off_diagonal: Any, scales: Any, out: Any, are_singular: Any) -> None:
    b, i, dtype = kp.global_id(0), kp.global_id(1), out.dtype
    if i >= out.shape[1]:
        return
    rank = diagonal.shape[1] - 1 - i if are_singular else i
    high = kp.bitcast(dtype(_BOUND), dtype.signed)
    low = dtype.signed(-1) if are_singular else -high
    for _ in range(dtype.bits):
        middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
        if _count_up_to(diagonal[b], off_diagonal[b], _float_of(middle, dtype)) > rank:
            high = middle
        else:
            low = middle
    value = _float_of(high, dtype)
    out[b, i] = (value if abs(value) > 4 * TINY[dtype] else 0) * scales[b]


def _float_of(key: Any, dtype: kp.DType) -> Any:
    size = kp.bitcast(abs(key), dtype)
    return -size if key < 0 else size


def _count_up_to(diagonal: Any, off_diagonal: Any, x: Any) -> Any:
    """How many eigenvalues are at most `x`: as many as `T - x` has pivots that are not positive."""
    count, carried = kp.i32(0), x.dtype(0)
    for k in range(len(diagonal)):
        pivot = (diagonal[k] - x) - carried
        pivot = pivot if abs(pivot) >= TINY[x.dtype] else -TINY[x.dtype]
        count += pivot < 0
        carried = off_diagonal[k] * (off_diagonal[k] / pivot)
    return count
