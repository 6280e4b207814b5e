"""Batches of matrices, as the products and attention take them: broadcast, transposed, or with awkward rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy import kernel, tile
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.teams import ceil_div

_ROW_BYTES = 16  # the copy engine of a GPU needs each row to start on a multiple of this
_MIN_REALIGNED = 1 << 14  # fewer elements are fetched slowly in less time than another launch takes


class Factor(NamedTuple):
    """A batch of matrices. If `is_turned`, `array` holds their transposes, whose rows are the contiguous ones."""

    array: Operand
    is_turned: bool

    @staticmethod
    def of(x: Operand) -> Factor:
        (height, width), (down, across) = x.shape[-2:], x.strides[-2:]
        is_turned = height > 1 and (width == 1 or abs(down) < abs(across))
        return Factor(turned(x) if is_turned else x, is_turned)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[:-3:-1] if self.is_turned else self.array.shape[-2:]

    @property
    def T(self) -> Factor:
        return Factor(self.array, not self.is_turned)

    def aligned(self, place: Place) -> Factor:
        return Factor(with_aligned_rows(place, self.array), self.is_turned)


def turned(x: Operand) -> Operand:
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def fitting(length: int, sizes: tuple[int, ...]) -> int:
    """The first size that holds `length`, or else the last."""
    return next((size for size in sizes if size >= length), sizes[-1])


def with_aligned_rows(place: Place, x: Operand) -> Operand:
    dtype, (*batch, height, width) = dtype_of(x), x.shape
    if x.size < _MIN_REALIGNED or (x.strides[-1] == dtype.itemsize and not math.gcd(*x.strides[:-1]) % _ROW_BYTES):
        return x
    unit = _ROW_BYTES // dtype.itemsize
    copy = kp.empty((*batch, height, ceil_div(width, unit) * unit), dtype, place.device)[..., :width]
    _copy[math.prod(batch), height, width](x, copy)
    return copy


@kernel
def _copy(x: Any, out: Any) -> None:
    batch, number, i, j = x.shape[:-2], kp.global_id(0), kp.global_id(1), kp.global_id(2)
    entry(out, batch, number)[i, j] = entry(x, batch, number)[i, j]


def batch_of(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes of arrays of matrices, broadcast together."""
    try:
        return np.broadcast_shapes(*(shape[:-2] for shape in shapes))
    except ValueError:
        raise ValueError(
            f"{name} cannot broadcast the batch axes of the shapes {', '.join(map(str, shapes))}"
        ) from None


def entry(x: Any, batch: tuple[Any, ...], number: Any) -> Any:
    """In a kernel: the matrix of `x` that is broadcast to this place, in C order, in a batch."""
    for axis in kp.unroll(range(len(batch) + 2 - x.ndim, len(batch))):
        x = x[min(number // math.prod(batch[axis + 1 :]) % batch[axis], len(x) - 1)]
    return x


def window(x: Any, is_turned: bool, origin: tuple[Any, Any], shape: tuple[int, int]) -> Any:
    """In a kernel: a tile of the matrix that `x` holds."""
    return tile.load(x, origin[::-1], shape[::-1]).T if is_turned else tile.load(x, origin, shape)
