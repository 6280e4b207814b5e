"""The part of an array that a tile is loaded from or stored to. It may hang over the array's edges."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Value, const, constants, is_const
from kernelpy.passes.tiles.indices import Index


@dataclass(frozen=True)
class Window:
    b: Builder
    buffer: Buffer
    origin: tuple[Value, ...]
    shape: tuple[int, ...]  # of the tile
    is_transposed: bool
    fill: Value

    @staticmethod
    def of(b: Builder, access: Instr, args: Sequence[Value]) -> Window:
        return Window(b, access.buffer, tuple(args[4:]), access.shape, constants(args[2:3])[0], args[3])

    @property
    def extent(self) -> tuple[int, ...]:
        """The tile's lengths in the order of the array's axes."""
        return self.shape[::-1] if self.is_transposed else self.shape

    @property
    def stored(self) -> Window:
        """The same elements, as they lie in the array."""
        return replace(self, shape=self.extent, is_transposed=False)

    @property
    def wide(self) -> Window:
        """For loads that are known to be inside, with wide indices."""
        return replace(self, origin=tuple(Index(self.b, index).wide.value for index in self.origin))

    def indices(self, row: Index, column: Index) -> list[Value]:
        """Of the element that is at this place in the tile."""
        indices, offsets = list(self.origin), (column, row) if self.is_transposed else (row, column)
        for axis in self._axes():
            indices[axis] = (offsets[axis] + Index(self.b, indices[axis])).value
        return indices

    def is_inside(self) -> Value:
        b, tests = self.b, []
        for axis in self._axes():
            room = b.emit(ops.SUB, self.buffer.shape[axis], self.extent[axis])
            tests += [b.emit(ops.LE, 0, self.origin[axis]), b.emit(ops.LE, self.origin[axis], room)]
        return b.all_of(tests)

    def reach(self, tile_axis: int) -> Index:
        """How far along an axis of the tile there may be anything but zeros."""
        if is_const(self.fill, 0):
            return self.overlap(tile_axis)
        return Index(self.b, const(self.origin[0].dtype, self.shape[tile_axis]))

    def overlap(self, tile_axis: int) -> Index:
        """How far along an axis of the tile the array goes."""
        axis, extent = (tile_axis ^ self.is_transposed) - 2, self.shape[tile_axis]
        if axis not in self._axes():
            return Index(self.b, const(self.origin[0].dtype, extent))
        length, start = (Index(self.b, values[axis]) for values in (self.buffer.shape, self.origin))
        after, before = (length - start.max(0)).min(extent), start.min(0).max(-extent)  # apart, so that none overflows
        return (after - before).min(extent).max(0)

    def start(self, tile_axis: int) -> Index:
        """How far along an axis of the tile the array begins."""
        axis, extent = (tile_axis ^ self.is_transposed) - 2, self.shape[tile_axis]
        zero = Index(self.b, const(self.origin[0].dtype, 0))
        return zero - Index(self.b, self.origin[axis]).min(0).max(-extent) if axis in self._axes() else zero

    def inside(self, tile_axis: int) -> Index:
        """How far along an axis of the tile, from its start, everything is in the array."""
        axis, overlap = (tile_axis ^ self.is_transposed) - 2, self.overlap(tile_axis)
        if axis not in self._axes():
            return overlap
        return Index(self.b, self.b.emit(ops.SELECT, self.b.emit(ops.LE, 0, self.origin[axis]), overlap.value, 0))

    def load(self, row: Index, column: Index, *, is_inside: bool = False) -> Value:
        b, indices = self.b, self.indices(row, column)
        if is_inside:
            return b.emit(ops.LOAD, *indices, target=self.buffer)
        element = b.declare(self.buffer.name, self.fill)
        with b.when(self._holds(indices)):
            b.write(element, b.emit(ops.LOAD, *indices, target=self.buffer))
        return b.read(element)

    def store(self, row: Index, column: Index, value: Value, *, is_inside: bool = False) -> None:
        indices = self.indices(row, column)
        with nullcontext() if is_inside else self.b.when(self._holds(indices)):
            self.b.emit(ops.STORE, *indices, value, target=self.buffer)

    def _axes(self) -> range:
        return range(-min(2, len(self.origin)), 0)

    def _holds(self, indices: Sequence[Value]) -> Value:
        return self.b.all_of(
            [self.b.emit(ops.IN_RANGE, indices[axis], self.buffer.shape[axis]) for axis in self._axes()]
        )
