"""Gathers tiles of the matrix that im2col would write, with a row for each window and a column for each element.

The image is one flat array. The offset of an element is the sum of two parts, one for its row and one for its column,
and so is its position along each axis. A kernel that steps along the columns finds the parts of its rows only once.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.convolving import layouts
from kernelpy.lib.convolving.geometry import Axis, Convolution
from kernelpy.lib.schedules import VECTOR_BYTES, ceil_div

_CPU_MIN_ROW, _CPU_MIN_RUN, _CPU_MAX_RUN = 7, 16, 256  # below these, loading elements singly is faster
_MARGIN = 1 << 16  # by which tiles and splits may pass the last row or column
_MAX_REACH = 1 << 29  # of 32-bit positions, which must leave room for `_outside_unless`


class Part(NamedTuple):
    """What some rows, or some columns, add to the place of their elements."""

    offset: Any  # in units
    positions: tuple[Any, ...]


class Patches(NamedTuple):
    rank: int
    run: int  # so many neighbouring columns are neighbours in the image
    unit: int  # of offsets, which is a run unless runs overlap

    def inputs(self, convolution: Convolution) -> int:
        """The columns for each tap, with their padding."""
        return ceil_div(convolution.inputs, self.unit) * self.unit

    def flattened(self, convolution: Convolution, images: kp.Array) -> kp.Array:
        if self.unit == self.run:
            return layouts.dense(convolution.place, images, convolution.groups, self.run).reshape(-1)
        return layouts.with_margins(convolution.place, images, convolution.axes[-1]).reshape(-1)

    def numbers(self, convolution: Convolution) -> tuple[np.generic, ...]:
        """What a kernel needs to know at run time. They are unsigned, so a position before an edge is a large one."""
        axes, runs = convolution.axes[-self.rank :], convolution.inputs // self.run
        size = convolution.batch * math.prod(axis.length for axis in axes) * convolution.groups * runs * self.unit
        most = max(size, convolution.pixels, convolution.taps * convolution.inputs)
        dtype = (
            np.uint32 if most + _MARGIN <= kp.i32.max and max(axis.reach for axis in axes) < _MAX_REACH else np.uint64
        )
        given = convolution.batch, convolution.groups, runs, *(number for axis in axes for number in axis)
        return tuple(np.int64(given).astype(dtype))

    # The rest runs in kernels.

    def with_windows(self, numbers: Any, axes: Any) -> Any:
        """The same numbers, with the taps and starts of these axes."""
        cast, pairs = numbers[0].dtype, zip(self._axes(numbers)[::-1], axes, strict=True)
        changed = [old._replace(taps=cast(new.taps), start=cast(new.start)) for old, new in pairs]
        return *numbers[:3], *(number for axis in changed for number in axis)

    def rows(self, numbers: Any, group: Any, first: Any, count: int) -> Part:
        batch, groups, runs = numbers[:3]
        rest, offset, pitch = batch.dtype(first + tile.rows(count)), runs * batch.dtype(group), groups * runs
        positions: tuple[Any, ...] = ()
        for axis in self._axes(numbers):
            rest, output = divmod(rest, axis.outputs)
            positions += (axis.start + output * axis.stride,)
            offset, pitch = offset + positions[-1] * pitch, pitch * axis.length
        return Part(offset + rest * pitch, (_outside_unless(rest < batch, positions[0]), *positions[1:]))

    def columns(self, numbers: Any, first: Any, count: int) -> Part:
        _, groups, runs = numbers[:3]
        number = first if count == self.run else first + tile.columns(count)
        (rest, offset), pitch = divmod(runs.dtype(number) // self.run, runs), groups * runs
        positions: tuple[Any, ...] = ()
        *inner, outer = self._axes(numbers)
        for axis in inner:
            rest, tap = divmod(rest, axis.taps)
            positions += (tap * axis.dilation,)
            offset, pitch = offset + positions[-1] * pitch, pitch * axis.length
        position = rest * outer.dilation
        return Part(offset + position * pitch, (*positions, _outside_unless(rest < outer.taps, position)))

    def columns_of_a_tap(self, numbers: Any, first: Any, count: int) -> Part:
        """They have one position."""
        offset, positions = self.columns(numbers, first, self.run)
        return Part(offset if count == self.run else offset + offset.dtype(tile.columns(count)) // self.run, positions)

    def load(self, images: Any, numbers: Any, rows: Part, columns: Part, count: int) -> Any:
        is_inside = True
        for axis, row, column in zip(self._axes(numbers), rows.positions, columns.positions, strict=True):
            is_inside &= row + column < axis.length
        first = kp.where(is_inside, rows.offset * self.unit + columns.offset * self.unit, 0)
        channel = first.dtype(tile.columns(count))
        return kp.where(is_inside, images[first + (channel if count == self.run else channel % self.run)], 0)

    def _axes(self, numbers: Any) -> list[Any]:
        """The last one first."""
        fields = len(Axis._fields)
        return [Axis(*numbers[3 + n * fields :][:fields]) for n in reversed(range(self.rank))]


def plan_patches(convolution: Convolution, few_inputs: int) -> tuple[Patches, Convolution]:
    """Also gives the convolution as the kernels see it, whose inputs are whole runs.

    A CPU's run is as wide as a tile, so that each row has one address. With `few_inputs` or fewer, it is a whole row
    of the window, which is contiguous in a copy of the image that has its padding.
    """
    inputs, (*outer, last) = convolution.inputs, convolution.axes
    rank, row = convolution.rank, last.taps * inputs
    has_rows = convolution.groups == last.dilation == 1 and last.taps > 1 and _CPU_MIN_ROW <= row <= _CPU_MAX_RUN
    if convolution.has_tensor_cores:
        vector = VECTOR_BYTES // convolution.dtype.itemsize
        run = vector if inputs % (2 * vector) else 2 * vector
    elif convolution.place.capabilities.tiles_in_registers:
        run = math.gcd(inputs, 4)
    elif has_rows and inputs <= few_inputs:
        axis = Axis(last.span * inputs, last.outputs, stride=last.stride * inputs)
        return Patches(rank, row, 1), convolution._replace(inputs=row, axes=(*outer, axis))
    elif inputs >= _CPU_MIN_RUN:
        run = ceil_div(inputs, ceil_div(inputs, _CPU_MAX_RUN) * _CPU_MIN_RUN) * _CPU_MIN_RUN
    else:
        run = 1
    return Patches(rank, run, run), convolution._replace(inputs=ceil_div(inputs, run) * run)


def _outside_unless(is_real: Any, position: Any) -> Any:
    """A row or a column past the end of the matrix lies outside the image, so it needs no test of its own."""
    return kp.where(is_real, position, position.dtype(1 << position.dtype.bits - 2))
