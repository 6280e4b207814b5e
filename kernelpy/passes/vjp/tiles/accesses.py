"""Repeats an access on another array of the same shape, whether it is by a tile's origin or by indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Shape, Value, broadcast, const, is_const
from kernelpy.ir.ops import Rule
from kernelpy.ir.tiles import Access, Side
from kernelpy.ir.types import bool_, void
from kernelpy.passes.vjp.tiles.shapes import positions


def written_value(write: Instr) -> Value:
    return Access.of(write.args).value if write.op.rule is Rule.TILE else write.args[-1]


@dataclass(frozen=True)
class Elements:
    """The elements that an access touches."""

    b: Builder
    lengths: tuple[Value, ...]  # of its array
    tile: Access | None
    indices: tuple[Value, ...] = ()

    @classmethod
    def of(cls, b: Builder, access: Instr, args: Sequence[Value]) -> Self:
        lengths = access.buffer.shape
        if access.op.rule is Rule.TILE:
            return cls(b, lengths, Access.of(args))
        return cls(b, lengths, None, tuple(args[: len(lengths)]))

    @property
    def shape(self) -> Shape:
        return self.tile.shape if self.tile else broadcast(*(index.shape for index in self.indices))

    @property
    def is_masked(self) -> bool:
        return self.tile is not None and not is_const(self.tile.mask, True)

    def unmasked(self) -> Self:
        return replace(self, tile=self.tile and replace(self.tile, mask=const(bool_, True)))

    def transposed(self) -> Self:
        assert self.tile and not self.is_masked
        return replace(self, tile=self.tile.transposed())

    def exist(self) -> Value:
        """False for those that are beyond an edge, or masked."""
        if self.tile is None:
            return const(bool_, True)
        tests = (self.b.emit(ops.IN_RANGE, places, side.length) for side, places in self._places())
        return self.b.all_of([self.tile.mask, *tests])

    def each_index(self) -> list[Value]:
        """Along each axis of the array. Where a tile has no element, it is that of the array's first."""
        if self.tile is None:
            return list(self.indices)
        b, indices, exists = self.b, list(self.tile.corner), self.exist()
        for side, places in self._places():
            index = b.emit(ops.ADD, indices[side.axis], b.emit(ops.MUL, places, side.step))
            indices[side.axis] = b.emit(ops.SELECT, exists, index, 0)
        return indices

    def _places(self) -> Iterator[tuple[Side, Value]]:
        assert self.tile
        for side, axis in zip(self.tile.sides[::-1], (0, 1) if self.tile.is_transposed else (1, 0), strict=False):
            yield side, self.b.emit(ops.ADD, positions(self.b, side.origin.dtype, self.shape, axis), side.origin)

    def load(self, array: Buffer) -> Value:
        if self.tile is None:
            return self.b.emit(ops.LOAD, *self.indices, target=array)
        return self.b.instruction(ops.TILE_LOAD, self._args(array, const(array.dtype, 0)), array.dtype, array)

    def store(self, array: Buffer, value: Value) -> None:
        self._write(ops.TILE_STORE if self.tile else ops.STORE, array, value)

    def add(self, array: Buffer, value: Value) -> None:
        self._write(ops.TILE_ATOMIC_ADD if self.tile else ops.ATOMIC_ADD, array, value)

    def _write(self, op: ops.Op, array: Buffer, value: Value) -> None:
        if self.tile:
            self.b.instruction(op, self._args(array, value), void, array)
        else:
            self.b.emit(op, *self.indices, value, target=array)

    def _args(self, array: Buffer, value: Value) -> tuple[Value, ...]:
        """A side that spans its axis takes the array's own length, by which a backend knows a whole matrix."""
        assert self.tile
        own = dict(zip(self.lengths, array.shape, strict=False))
        sides = tuple(
            side._replace(length=own[side.length]) if side.length is self.lengths[side.axis] else side
            for side in self.tile.sides
        )
        return replace(self.tile, value=value, sides=sides).args()
