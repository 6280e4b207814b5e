"""Tiles of which any thread can compute any element by itself, such as a gather and its indices."""

from __future__ import annotations

from collections.abc import Container

from kernelpy.analysis.contiguity import Contiguity
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Value, const
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Access, Fill
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import bool_
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.spreading import Spreading
from kernelpy.passes.tiles.window import Window


def is_thread_local(tile: Value, written: Container[Buffer]) -> bool:
    """Whether any thread can compute any element of it by itself, from arrays that stay as they are."""
    pending, seen = [tile], set()
    while pending:
        if not isinstance(value := pending.pop(), Instr) or not value.shape or value in seen:
            continue
        seen.add(value)
        pending += value.args
        is_elementwise = value.op.effect is Effect.NONE and value.op.rule is not Rule.TILE
        is_load = value.op.effect is Effect.LOAD and value.buffer not in written
        if not (is_elementwise or is_load or value.op in (ops.TILE_INDEX, ops.TILE_FILL)):
            return False
    return True


class Elements:
    """Computes single elements of such tiles. Each is computed once, so it must be in scope wherever it is wanted."""

    def __init__(self, tiles: Spreading, contiguity: Contiguity) -> None:
        self.tiles, self.b, self.contiguity = tiles, tiles.b, contiguity
        self.checks_tiles = any(x.op is ops.CHECK and x.shape for x in instructions(tiles.program.body))
        self.known: dict[tuple[Value, Value | None, Value | None, int], Value] = {}

    def at(self, tile: Value, row: Index, column: Index, offset: int = 0) -> Value:
        """`column` starts a run, and `offset` is within that."""
        if not isinstance(tile, Instr) or not tile.shape:
            return self.tiles.value(tile)
        if offset and self.contiguity.counts(tile):
            return self.b.emit(ops.ADD, self.at(tile, row, column), offset)
        offset *= not self.contiguity.is_constant(tile)
        height, width = tile.shape
        key = tile, row.value if height > 1 else None, column.value if width > 1 else None, offset
        if key not in self.known:
            zero = self.tiles.index(0)
            self.known[key] = self._computed(tile, row if height > 1 else zero, column if width > 1 else zero, offset)
        return self.known[key]

    def load(self, load: Instr, mask: Value, places: list[list[Value]]) -> list[Value]:
        """The elements at these indices, or zeros. Another thread may have failed their check, so each is tested."""
        b, array = self.b, load.buffer
        pairs = ((x, length) for index in places for x, length in zip(index, array.shape, strict=True))
        tests = [b.emit(ops.IN_RANGE, *pair) for pair in dict.fromkeys(pairs)] if self.checks_tiles else []
        cells = [b.declare(array.name, const(array.dtype, 0)) for _ in places]
        with b.when(b.all_of([mask, *tests])):
            for cell, index in zip(cells, places, strict=True):
                b.write(cell, b.emit(ops.LOAD, *index, target=array))
        return [b.read(cell) for cell in cells]

    def _computed(self, tile: Instr, row: Index, column: Index, offset: int) -> Value:
        b = self.b
        if tile.op is ops.TILE_INDEX:
            return (row + column + offset).value
        if tile.op is ops.TILE_FILL:
            return self.tiles.value(Fill.of(tile.args).value)
        if tile.op is ops.TILE_LOAD:
            window = Window.of(b, tile, [*map(self.tiles.value, tile.args)])
            return window.load(row, column + offset, self.at(Access.of(tile.args).mask, row, column, offset))
        operands = [self.at(arg, row, column, offset) for arg in tile.args]
        if tile.op is ops.LOAD:
            return self.load(tile, const(bool_, True), [operands])[0]
        with b.fast_math(tile.fast):
            return b.instruction(tile.op, tuple(operands), tile.dtype, tile.target)
