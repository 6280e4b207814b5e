"""Products of vectors, and diagonals."""

from __future__ import annotations

import operator
from typing import Any

from tensor import _ops as ops
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.contractions import diagonal_view
from tensor.linalg._calls import require_matrices


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of length 3 along an axis of each. The other axes broadcast."""
    require_tensors("cross", x1, x2)
    a, b = (ops.unstack(x, axis=axis) for x in (x1, x2))
    if len(a) != 3 or len(b) != 3:
        raise ValueError(f"cross needs the length 3 along axis {axis}, but the shapes are {x1.shape} and {x2.shape}")
    return ops.stack([a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)], axis=axis)


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each element of one vector with each of another."""
    require_tensors("outer", x1, x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"outer takes two vectors, but got the shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A view of the diagonal of each matrix that is `offset` above the main one."""
    require_matrices("diagonal", x)
    (rows, columns), offset = x.shape[-2:], operator.index(offset)
    top, left = max(0, -offset), max(0, offset)
    length = max(0, min(rows - top, columns - left))
    square = x[..., top : top + length, left : left + length]
    return diagonal_view(square, (*range(x.ndim - 1), x.ndim - 2), square.shape[:-1])


def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of that diagonal, with the dtypes of `sum`."""
    return ops.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)
