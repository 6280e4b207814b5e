"""The part of an array that a tile is loaded from or stored to. It may hang over the edges of a view of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Value, const, is_const
from kernelpy.ir.tiles import Access, Side
from kernelpy.passes.tiles.indices import Index


def is_masked(access: Instr) -> bool:
    return not is_const(Access.of(access.args).mask, True)


def is_of_whole_matrix(access: Instr) -> bool:
    """Whether its view is all of the last two axes of its array."""
    fields, lengths = Access.of(access.args), access.buffer.shape
    return [side.axis for side in fields.sides] == [len(lengths) - 2, len(lengths) - 1] and all(
        side.length is lengths[side.axis] and is_const(side.step, 1) and is_const(fields.corner[side.axis], 0)
        for side in fields.sides
    )


@dataclass(frozen=True)
class Window:
    b: Builder
    buffer: Buffer
    corner: tuple[Value, ...]
    sides: tuple[Side, ...]
    shape: tuple[int, ...]  # of the tile
    is_transposed: bool
    fill: Value
    write: ops.Op  # what a store does to an element

    @staticmethod
    def of(b: Builder, access: Instr, args: Sequence[Value]) -> Window:
        fields, write = Access.of(args), ops.ATOMIC_ADD if access.op is ops.TILE_ATOMIC_ADD else ops.STORE
        return Window(
            b, access.buffer, fields.corner, fields.sides, access.shape, fields.is_transposed, fields.value, write
        )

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
        corner = tuple(Index(self.b, index).wide.value for index in self.corner)
        sides = tuple(Side(side.axis, *(Index(self.b, x).wide.value for x in side[1:])) for side in self.sides)
        return replace(self, corner=corner, sides=sides)

    def part(self, row: Index, column: Index, shape: tuple[int, ...]) -> Window:
        places = zip(self.sides, self._places(row, column), strict=True)
        return replace(self, sides=tuple(side._replace(origin=place) for side, place in places), shape=shape)

    def indices(self, row: Index, column: Index) -> list[Value]:
        """Of the element that is at this place in the tile."""
        return self._in_array(self._places(row, column))

    def is_inside(self) -> Value:
        b, tests = self.b, []
        for side, extent in zip(self.sides, self.extent[-len(self.sides) :], strict=True):
            room = b.emit(ops.SUB, side.length, extent)
            tests += [b.emit(ops.LE, 0, side.origin), b.emit(ops.LE, side.origin, room)]
        return b.all_of(tests)

    def reach(self, tile_axis: int) -> Index:
        """How far along an axis of the tile there may be anything but zeros."""
        return self.overlap(tile_axis) if is_const(self.fill, 0) else self._index(self.shape[tile_axis])

    def overlap(self, tile_axis: int) -> Index:
        """How far along an axis of the tile the array goes."""
        side, extent = self._side(tile_axis), self.shape[tile_axis]
        if side is None:
            return self._index(extent)
        length, start = Index(self.b, side.length), Index(self.b, side.origin)
        after, before = (length - start.max(0)).min(extent), start.min(0).max(-extent)  # apart, so that none overflows
        return (after - before).min(extent).max(0)

    def start(self, tile_axis: int) -> Index:
        """How far along an axis of the tile the array begins."""
        side, zero = self._side(tile_axis), self._index(0)
        return zero - Index(self.b, side.origin).min(0).max(-self.shape[tile_axis]) if side else zero

    def inside(self, tile_axis: int) -> Index:
        """How far along an axis of the tile, from its start, everything is in the array."""
        side, overlap = self._side(tile_axis), self.overlap(tile_axis)
        if side is None:
            return overlap
        return Index(self.b, self.b.emit(ops.SELECT, self.b.emit(ops.LE, 0, side.origin), overlap.value, 0))

    def load(self, row: Index, column: Index, *masks: Value, is_inside: bool = False) -> Value:
        b, places = self.b, self._places(row, column)
        if is_inside and all(is_const(mask, True) for mask in masks):
            return b.emit(ops.LOAD, *self._in_array(places), target=self.buffer)
        element = b.declare(self.buffer.name, self.fill)
        with b.when(b.all_of(self._tests(places, masks, is_inside))):
            b.write(element, b.emit(ops.LOAD, *self._in_array(places), target=self.buffer))
        return b.read(element)

    def store(self, row: Index, column: Index, value: Value, *masks: Value, is_inside: bool = False) -> None:
        b, places = self.b, self._places(row, column)
        tests = self._tests(places, masks, is_inside)
        with b.provided(tests):
            b.emit(self.write, *self._in_array(places), value, target=self.buffer)

    def _index(self, number: int) -> Index:
        return Index(self.b, const(self.corner[0].dtype, number))

    def _side(self, tile_axis: int) -> Side | None:
        """A vector has none across it."""
        return (None, *self.sides)[(tile_axis ^ self.is_transposed) - 2]

    def _places(self, row: Index, column: Index) -> list[Value]:
        """Along each side of the view."""
        offsets = ((column, row) if self.is_transposed else (row, column))[-len(self.sides) :]
        return [(offset + Index(self.b, side.origin)).value for offset, side in zip(offsets, self.sides, strict=True)]

    def _in_array(self, places: Sequence[Value]) -> list[Value]:
        b, indices = self.b, list(self.corner)
        for side, place in zip(self.sides, places, strict=True):
            offset, first = place if is_const(side.step, 1) else b.emit(ops.MUL, place, side.step), indices[side.axis]
            indices[side.axis] = offset if is_const(first, 0) else (Index(b, offset) + Index(b, first)).value
        return indices

    def _tests(self, places: Sequence[Value], masks: Sequence[Value], is_inside: bool) -> list[Value]:
        edges = [] if is_inside else zip(places, self.sides, strict=True)
        tests = [self.b.emit(ops.IN_RANGE, place, side.length) for place, side in edges]
        return tests + [mask for mask in masks if not is_const(mask, True)]
