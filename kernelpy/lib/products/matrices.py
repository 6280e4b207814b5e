"""Batches of matrices, as the products and attention take them: broadcast, transposed, or with awkward rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy import kernel, tile
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.teams import ceil_div, unsigned

_ROW_BYTES = 16  # the copy engine of a GPU needs each row to start on a multiple of this
_MIN_REALIGNED = 1 << 14  # fewer elements are fetched slowly in less time than another launch takes


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def as_matrices(self, new_axis: int) -> Geometry:
        """A vector gets an axis of length 1 at this place."""
        if len(self.shape) > 1:
            return self
        order = -1 if new_axis else 1
        return Geometry((1, *self.shape)[::order], (0, *self.strides)[::order])

    @property
    def is_turned(self) -> bool:
        """Whether the columns are the contiguous ones."""
        (height, width), (down, across) = self.shape[-2:], self.strides[-2:]
        return height > 1 and (width == 1 or abs(down) < abs(across))

    @property
    def stored(self) -> Geometry:
        """With the contiguous axis last."""
        return Geometry(*((*x[:-2], x[-1], x[-2]) for x in self)) if self.is_turned else self


class Form(NamedTuple):
    """The view of an array that a kernel takes: perhaps with more axes, and then perhaps with the last two swapped."""

    shape: tuple[int, ...] | None = None
    is_turned: bool = False

    def of(self, x: Operand) -> Operand:
        x = x if self.shape is None else x.reshape(self.shape)
        return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) if self.is_turned else x


def fitting(length: int, sizes: tuple[int, ...]) -> int:
    """The first size that holds `length`, or else the last."""
    return next((size for size in sizes if size >= length), sizes[-1])


def has_awkward_rows(geometry: Geometry, dtype: kp.DType) -> bool:
    """Whether tensor cores get these matrices sooner from a copy with aligned rows."""
    shape, strides = geometry
    is_aligned = strides[-1] == dtype.itemsize and not math.gcd(*strides[:-1]) % _ROW_BYTES
    return math.prod(shape) >= _MIN_REALIGNED and not is_aligned


def realigned(place: Place, arrays: Sequence[Operand], which: Sequence[bool]) -> list[Operand]:
    """The arrays, with some replaced by copies whose rows are aligned. One launch makes them all."""
    results, most = list(arrays), 0
    pairs: list[Operand] = []
    for number, x in enumerate(arrays):
        if which[number]:
            dtype, (*leading, width) = dtype_of(x), x.shape
            run = _ROW_BYTES // dtype.itemsize
            padded = kp.empty((*leading, ceil_div(width, run) * run), dtype, place.device)
            results[number], most = padded.as_strided(x.shape, padded.strides), max(most, padded.size // run)
            pairs += x, padded
    if pairs:
        _pad[most](*pairs)
    return results


@kernel(checked=False)
def _pad(*pairs: Any) -> None:
    """Each thread writes one aligned run of each copy. A row's last element fills it up."""
    for k in kp.unroll(range(0, len(pairs), 2)):
        x, out = pairs[k : k + 2]
        run = _ROW_BYTES // x.dtype.itemsize
        if kp.global_id() < out.size // run:
            line, column = divmod(unsigned(kp.global_id()), unsigned(out.shape[-1] // run))
            number, row = divmod(line, unsigned(x.shape[-2]))
            source, target = (entry(y, x.shape[:-2], x.shape[0].dtype(number))[row] for y in (x, out))
            for j in kp.unroll(range(run)):
                target[column * run + j] = source[min(column * run + j, unsigned(len(source) - 1))]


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
