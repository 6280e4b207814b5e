"""The reduced QR of a matrix that may be very tall.

One workgroup factors a panel, so a very tall matrix is first cut into a batch of shorter ones. Their triangles are
stacked, and factored in turn. That also keeps each sum short. As in `householder.py`, matrices are held transposed.
"""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from kernelpy.lib.linalg import householder
from kernelpy.lib.linalg.copies import copy, elementwise
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import ceil_div, unsigned

_PIECE_ROWS = 1024
_ROWS_FOR_A_COLUMN = 8  # so the stacked triangles add little work
_MIN_PIECES = 4


class QR:
    """The lower triangle of `r` holds R, transposed. `a` is destroyed."""

    def __init__(self, place: Place, a: kp.Array, *, may_cut: bool = True) -> None:
        self._place, (_, self._columns, self._rows) = place, a.shape
        self._pieces = self._rows // max(_PIECE_ROWS, _ROWS_FOR_A_COLUMN * self._columns)
        self._top: QR | None = None
        if may_cut and self._pieces >= _MIN_PIECES:
            a = self._cut(a, ceil_div(self._rows, self._pieces))
            self._reflectors = householder.factor(place, a)
            self._top = QR(place, self._joined(a, self._pieces * self._columns, is_triangle=True))
        else:
            self._reflectors = householder.factor(place, a)
        self.r: kp.Array = self._top.r if self._top else a

    def multiply(self, x: kp.Array, count: int, *, is_identity: bool = False) -> kp.Array:
        """Q times each of `count` vectors, which are the rows of `x` after it is extended with the identity."""
        if self._top is None:
            x = copy(self._place, x, (count, self._rows))
            self._reflectors.apply(x, is_identity=is_identity)
            return x
        x = self._cut(self._top.multiply(x, count, is_identity=is_identity), self._reflectors.vectors.shape[2])
        self._reflectors.apply(x)
        return self._joined(x, self._rows, is_triangle=False)

    def _cut(self, x: kp.Array, length: int) -> kp.Array:
        out = kp.empty((len(x) * self._pieces, x.shape[1], length), x.dtype, x.device)
        _cut[out.shape](x, out, self._pieces)
        return out

    def _joined(self, x: kp.Array, length: int, *, is_triangle: bool) -> kp.Array:
        out = kp.empty((len(x) // self._pieces, x.shape[1], length), x.dtype, x.device)
        _join[len(x), x.shape[1], ceil_div(length, self._pieces)](x, out, self._pieces, is_triangle)
        return out


def _piece(whole: Any, pieces: Any, i: Any) -> Any:
    """In a kernel: this thread's piece of row `i`. Their lengths differ by at most 1."""
    (b, number), length = divmod(kp.global_id(0), pieces), whole.shape[2]
    return whole[b, i, number * length // pieces : (number + 1) * length // pieces]


@elementwise
def _cut(x: Any, out: Any, pieces: int) -> None:
    i, j = kp.global_id(1), kp.global_id(2)
    if i < out.shape[1] and j < out.shape[2]:
        piece = _piece(x, pieces, i)
        out[kp.global_id(0), i, unsigned(j)] = piece[unsigned(j)] if j < len(piece) else x.dtype(0)


@elementwise
def _join(x: Any, out: Any, pieces: int, is_triangle: Any) -> None:
    i, j = kp.global_id(1), kp.global_id(2)
    if i < out.shape[1] and j < len(_piece(out, pieces, i)):
        value = x.dtype(0) if is_triangle and j > i else x[kp.global_id(0), i, unsigned(j)]
        _piece(out, pieces, i)[unsigned(j)] = value
