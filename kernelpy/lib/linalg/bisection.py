"""The eigenvalues of a tridiagonal matrix, by bisection.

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
_MAX_SHARED = 8192  # so few eigenvalues leave a GPU idle, unless each has a subgroup


def eigenvalues(place: Place, t: Tridiagonal, scales: kp.Array, *, are_singular: bool) -> kp.Array:
    """All, ascending; or the greater half, descending. They are multiplied by `scales`."""
    batch, n = t.diagonal.shape
    out = kp.empty((batch, n // 2 if are_singular else n), scales.dtype, place.device)
    lanes = SUBGROUP if place.capabilities.hides_latency and n > SUBGROUP and out.size <= _MAX_SHARED else 1
    _bisect[batch, out.shape[1] * lanes](*t, scales, out, are_singular, lanes)
    return out


@kp.kernel(workgroup=(1, SUBGROUP), checked=False)
def _bisect(diagonal: Any, off_diagonal: Any, scales: Any, out: Any, are_singular: Any, lanes: kp.Const) -> None:
    """The floats are numbered in order from `-_BOUND`. Each step finds one bit of a number, or five with a subgroup."""
    b, (i, lane), dtype = kp.global_id(0), divmod(kp.global_id(1), lanes), out.dtype
    rank, zero = diagonal.shape[1] - 1 - i if are_singular else i, kp.bitcast(dtype(_BOUND), dtype.unsigned)

    def float_of(number: Any) -> Any:
        size = kp.bitcast(min(number - zero, zero) if number >= zero else zero - number, dtype)
        return size if number >= zero else -size

    number, bits = dtype.unsigned(0), max(1, lanes.bit_length() - 1)
    for unknown in range(dtype.bits, 0, -bits):
        shift = dtype.unsigned(max(unknown - bits, 0))
        last = number + (dtype.unsigned(lane + 1) << shift) - 1  # of this lane's part of the range
        is_above = _count_up_to(diagonal[b], off_diagonal[b], float_of(last)) <= rank
        number += (
            dtype.unsigned(min(kp.ctz(~kp.subgroup_ballot(is_above)), lanes - 1) if lanes > 1 else is_above) << shift
        )
    if lane == 0 and i < out.shape[1]:
        value = float_of(number)
        out[b, i] = (value if (value if are_singular else abs(value)) > 4 * TINY[dtype] else 0) * scales[b]


def _count_up_to(diagonal: Any, off_diagonal: Any, x: Any) -> Any:
    """How many eigenvalues are at most `x`: as many as `T - x` has pivots that are not positive."""
    count, carried = kp.i32(0), x.dtype(0)
    for k in range(len(diagonal)):
        pivot = (diagonal[k] - x) - carried
        pivot = pivot if abs(pivot) >= TINY[x.dtype] else -TINY[x.dtype]
        count += pivot < 0
        carried = off_diagonal[k] * (off_diagonal[k] / pivot)
    return count
