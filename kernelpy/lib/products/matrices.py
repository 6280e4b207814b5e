"""Batches of matrices, as the products and attention take them: broadcast, transposed, or with unaligned rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy import kernel, tile
from kernelpy.lib.elementwise.broadcasting import merged_axes
from kernelpy.lib.operands import Operand, Place, Shape, dtype_of
from kernelpy.lib.schedules import ceil_div, unsigned

_ROW_BYTES = 16  # TMA needs each row to start on a multiple of this
_MIN_REALIGNED = 1 << 14  # fewer elements are fetched slowly in less time than another launch takes


class Geometry(NamedTuple):
    shape: Shape
    strides: Shape

    def as_matrices(self, new_axis: int) -> Geometry:
        """A vector gets an axis of length 1 at this position."""
        if len(self.shape) > 1:
            return self
        order = -1 if new_axis else 1
        return Geometry((1, *self.shape)[::order], (0, *self.strides)[::order])

    def stacked(self) -> Geometry | None:
        """As one matrix with all the rows of the batch, if those are evenly spaced."""
        axes = merged_axes(self.shape[:-1], self.strides[:-1])
        if len(axes) > 1:
            return None
        shape = math.prod(self.shape[:-1]), self.shape[-1]
        return Geometry(shape, (axes[0].strides[0] if axes else self.strides[-2], self.strides[-1]))

    @property
    def is_transposed(self) -> bool:
        """Whether the columns are the contiguous ones."""
        (height, width), (down, across) = self.shape[-2:], self.strides[-2:]
        return height > 1 and (width == 1 or abs(down) < abs(across))

    @property
    def stored(self) -> Geometry:
        """With the contiguous axis last."""
        return Geometry(*((*x[:-2], x[-1], x[-2]) for x in self)) if self.is_transposed else self


class MatrixView(NamedTuple):
    """The view of an array that a kernel takes: perhaps with more axes, and then perhaps with the last two swapped."""

    shape: Shape | None = None
    is_transposed: bool = False

    def of(self, x: Operand) -> Operand:
        x = x if self.shape is None else x.reshape(self.shape)
        return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) if self.is_transposed else x


def fitting(length: int, sizes: Shape) -> int:
    """The first size that holds `length`, or else the last."""
    return next((size for size in sizes if size >= length), sizes[-1])


def has_unaligned_rows(geometry: Geometry, dtype: kp.DType) -> bool:
    """Whether tensor cores get these matrices sooner from a copy with aligned rows."""
    shape, strides = geometry
    is_aligned = strides[-1] == dtype.itemsize and not math.gcd(*strides[:-1]) % _ROW_BYTES
    return math.prod(shape) >= _MIN_REALIGNED and not is_aligned


def realigned(place: Place, arrays: Sequence[Operand], which: Sequence[bool]) -> list[Operand]:
    """The arrays, with some replaced by copies whose rows are aligned. One launch makes them all."""
    results, threads = list(arrays), 0
    pairs: list[Operand] = []
    for number, x in enumerate(arrays):
        if which[number]:
            dtype, (*leading, width) = dtype_of(x), x.shape
            vector = _ROW_BYTES // dtype.itemsize
            padded = kp.empty((*leading, ceil_div(width, vector) * vector), dtype, place.device)
            results[number], threads = padded.as_strided(x.shape, padded.strides), max(threads, padded.size // vector)
            pairs += x, padded
    if pairs:
        _pad[threads](*pairs)
    return results


@kernel(checked=False)
def _pad(*pairs: Any) -> None:
    """Each thread writes one aligned vector of each copy. Copies of a row's last element pad it."""
    for k in kp.unroll(range(0, len(pairs), 2)):
        x, out = pairs[k : k + 2]
        vector = _ROW_BYTES // x.dtype.itemsize
        if kp.global_id() < out.size // vector:
            flat_row, column = divmod(unsigned(kp.global_id()), unsigned(out.shape[-1] // vector))
            number, row = divmod(flat_row, unsigned(x.shape[-2]))
            source, target = (matrix_at(y, x.shape[:-2], x.shape[0].dtype(number))[row] for y in (x, out))
            for j in kp.unroll(range(vector)):
                target[column * vector + j] = source[min(column * vector + j, unsigned(len(source) - 1))]


def batch_of(name: str, *shapes: Shape) -> Shape:
    """The leading axes of arrays of matrices, broadcast together."""
    try:
        return np.broadcast_shapes(*(shape[:-2] for shape in shapes))
    except ValueError:
        raise ValueError(
            f"{name} cannot broadcast the batch axes of the shapes {', '.join(map(str, shapes))}"
        ) from None


def matrix_at(x: Any, batch: tuple[Any, ...], number: Any) -> Any:
    """In a kernel: the matrix of `x` that is broadcast to this position, in C order, in a batch."""
    for axis in kp.unroll(range(len(batch) + 2 - x.ndim, len(batch))):
        x = x[min(number // math.prod(batch[axis + 1 :]) % batch[axis], len(x) - 1)]
    return x


def shared_matrix_at(x: Any, batch: tuple[Any, ...], number: Any) -> Any:
    """In a kernel: as `matrix_at`, but each of fewer heads serves a group of neighbouring ones."""
    for axis in kp.unroll(range(len(batch) + 2 - x.ndim, len(batch))):
        x = x[number // math.prod(batch[axis + 1 :]) % batch[axis] // (batch[axis] // len(x))]
    return x


def load_tile(x: Any, is_transposed: bool, origin: tuple[Any, Any], shape: tuple[int, int]) -> Any:
    """In a kernel: a tile of the matrix that `x` holds."""
    return tile.load(x, origin[::-1], shape[::-1]).T if is_transposed else tile.load(x, origin, shape)
