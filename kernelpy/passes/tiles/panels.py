"""Holds each tile in memory, for a CPU. The workgroup is one vector, which runs along rows.

Elementwise steps fuse into one loop. `panel_products` adds the matrix products.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Instr, LaneOrder, Program, Shape, Space, Value, fixed_buffer
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Access, Fill, Reduction, Transpose
from kernelpy.ir.types import DType, void
from kernelpy.passes.tiles.bufferisation import Bufferisation, is_turned
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.spreading import Spreading, identity
from kernelpy.passes.tiles.window import Window, is_masked

Reach = tuple[Index | None, Index | None]  # the rows and the columns that matter, if not all
Element = Callable[[Index, Index], Value]
Known = dict[Value, Value]  # the elements at one place, of the tiles that have been computed there
Put = Callable[[Index, Index, Value], None]

_CACHE_LINE = 64
_AHEAD, _LEAST_STREAMED = 4096, 256  # bytes: from a load to its prefetch, and in a row that has any
_GROUP_OPS = {ops.ADD: ops.GROUP_SUM, ops.MIN: ops.GROUP_MIN, ops.MAX: ops.GROUP_MAX}


@dataclass(frozen=True)
class Panel:
    """A tile in C order. Its rows are padded to whole vectors, and their number to whole blocks and squares."""

    buffer: Buffer
    shape: Shape

    def indices(self, row: Index, column: Index) -> tuple[Index, ...]:
        height, width = self.shape
        return (row,) if width == 1 else (column,) if height == 1 else (row, column)


class PanelTiles(Spreading):
    def __init__(self, program: Program, lanes: int, register_lanes: int, block_rows: int) -> None:
        super().__init__(program, lanes)
        self.register_lanes = register_lanes
        self.block_rows = block_rows
        self.bufferisation = Bufferisation(program)
        self.panels: dict[Value | Cell, Panel] = {}
        self.recipes: dict[Value, tuple[Instr, tuple[Value, ...]]] = {}  # of the tiles that are nowhere
        self.sources: dict[Value, Window] = {}  # of the tiles that were loaded into panels
        self.is_inside = False  # whether every window in the loop being written is known to be
        self.is_at_edge = False  # whether one is known not to be

    def barrier(self) -> None:
        """The lanes of one vector need none."""

    def new_panel(self, name: str, dtype: DType, shape: Shape) -> Panel:
        height, width = shape
        # A spare cache line keeps the rows from competing for the same few sets of the cache.
        rows = max(round_up(height, self.block_rows), round_up(height, self.register_lanes))
        padded = [rows, round_up(width, self.threads) + _CACHE_LINE // dtype.itemsize]
        lengths = padded if 1 not in shape else [height * width + max(self.threads, self.block_rows)]
        return Panel(fixed_buffer(dtype, name or "tile", Space.SHARED, lengths, self.index_type), shape)

    def panel_for(self, thing: Value | Cell) -> Panel:
        if thing not in self.panels:
            cell = self.bufferisation.in_cell.get(thing) if isinstance(thing, Value) else None
            self.panels[thing] = self.panel_for(cell) if cell else self.new_panel(thing.name, thing.dtype, thing.shape)
        return self.panels[thing]

    # Loops

    def vectors(self, length: Index) -> Index:
        return length.ceil_div(self.threads)

    def along(self, length: int, name: str, reach: Index | None = None) -> Iterator[Index]:
        """Each thread's place, a vector at a time, once for each copy of the body. It may stop once past `reach`."""
        whole, rest = divmod(length, self.threads)
        # A ragged end has its own copy, so that the rest needs no masks. An edge has them anyway.
        has_end = whole and rest and not (reach or self.is_at_edge)
        with self.each(self.vectors(reach) if reach else whole + bool(rest and not has_end), name) as vector:
            place = vector * self.threads + self.thread
            with self.b.when(place < length) if rest and not has_end else nullcontext():
                yield place
        if has_end:
            with self.b.when(self.thread < rest):
                yield self.thread + whole * self.threads

    def each_element(self, shape: Shape, reach: Reach = (None, None)) -> Iterator[tuple[Index, Index]]:
        height, width = shape
        if width == 1:
            yield from ((row, self.index(0)) for row in self.along(height, "rows", reach[0]))
        else:
            with self.each(reach[0] or height, "row") as row:
                yield from ((row, column) for column in self.along(width, "columns", reach[1]))

    def fill(self, panel: Panel, element: Element) -> None:
        for row, column in self.each_element(panel.shape):
            self.store(panel.buffer, panel.indices(row, column), element(row, column))

    def copy(self, tile: Value, panel: Panel) -> None:
        if self.panels.get(tile) is not panel:
            self.with_and_without_edges(self.windows(tile), lambda: self.fill(panel, partial(self.element, tile)))

    def held(self, tile: Value) -> Panel:
        """Its own panel, or a new one with a copy."""
        if tile in self.panels:
            return self.panels[tile]
        self.copy(tile, panel := self.new_panel("stage", tile.dtype, tile.shape))
        return panel

    def windows(self, *tiles: Value) -> list[Window]:
        """Those that are read on the way to an element of these tiles."""
        found, pending = {}, list(tiles)
        for tile in pending:
            if tile in self.recipes and tile not in found:
                found[tile] = self.recipes[tile]
                pending += found[tile][1]
        return [Window.of(self.b, instr, args) for instr, args in found.values() if instr.op is ops.TILE_LOAD]

    def with_and_without_edges(self, windows: Sequence[Window], write_loops: Callable[[], None]) -> None:
        if not windows:
            return write_loops()
        with self.b.when(self.b.all_of([window.is_inside() for window in windows])) as branch:
            self.is_inside = True
            write_loops()
            self.is_inside = False
        with self.b.inside(branch.otherwise):
            self.is_at_edge = True
            write_loops()
            self.is_at_edge = False

    def element(self, tile: Value, row: Index, column: Index, known: Known | None = None) -> Value:
        if not tile.shape:
            return tile
        row, column = (
            place if length > 1 else self.index(0) for place, length in zip((row, column), tile.shape, strict=True)
        )
        if tile not in self.recipes:
            return self.element_of(self.panels[tile], row, column)
        known = {} if known is None else known
        if tile not in known:
            known[tile] = self.compute(*self.recipes[tile], row, column, known)
        return known[tile]

    def compute(
        self, instr: Instr, args: tuple[Value, ...], row: Index, column: Index, known: Known | None = None
    ) -> Value:
        op, known = instr.op, {} if known is None else known
        if op is ops.TILE_LOAD:
            mask = self.element(Access.of(args).mask, row, column, known)
            return self.stream(Window.of(self.b, instr, args), row, column, mask)
        if op is ops.TILE_INDEX:
            return (row + column).value
        if op is ops.TILE_FILL:
            return Fill.of(args).value
        if op is ops.TILE_TRANSPOSE:
            return self.element(Transpose.of(args).tile, column, row)
        if op is ops.READ:
            return self.element_of(self.panel_for(instr.cell), row, column)
        operands = tuple(self.element(arg, row, column, known) for arg in args)
        with self.b.fast_math(instr.fast):
            return self.b.instruction(op, operands, instr.dtype, instr.target)

    def stream(self, window: Window, row: Index, column: Index, *masks: Value) -> Value:
        """Loads, and prefetches a later row. The processor's own prefetching loses its lead between loops."""
        height, width = window.shape
        row_bytes = width * window.buffer.dtype.itemsize
        if self.is_inside and height > 1 and row_bytes >= _LEAST_STREAMED and not window.is_transposed:
            later = window.indices(row + -(-_AHEAD // row_bytes), column)
            self.b.emit(ops.PREFETCH, self.b.emit(ops.PLACE, *later, target=window.buffer))
        return window.load(row, column, *masks, is_inside=self.is_inside)

    def element_of(self, panel: Panel, row: Index, column: Index) -> Value:
        return self.load(panel.buffer, *panel.indices(row, column))

    def shuffled(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        return self.b.instruction(ops.SHUFFLE_LANES, (a, b), a.dtype, LaneOrder(tuple(lanes)))

    # Transposing

    def transpose(self, source: Element, reach: tuple[Index, Index], put: Put) -> None:
        """Gives `put` each element with its row and its column swapped, up to the end of the squares in `reach`.

        A square is as wide as a register, and is turned in registers: a gather would load each element alone.
        """
        b, side = self.b, self.register_lanes
        with (
            self.each(reach[1].ceil_div(side), "across") as across,
            self.each(reach[0].ceil_div(side), "down") as down,
            b.when(self.thread < side) if side < self.threads else nullcontext(),
        ):
            lines = [source(down * side + row, across * side + self.thread) for row in range(side)]
            for _ in range(side.bit_length() - 1):
                lines = [
                    self.shuffled(*pair, [start + lane // 2 + lane % 2 * self.threads for lane in range(self.threads)])
                    for pair in zip(lines[: side // 2], lines[side // 2 :], strict=True)
                    for start in (0, side // 2)
                ]
            for column, line in enumerate(lines):
                put(across * side + column, down * side + self.thread, line)

    def transpose_into(self, source: Panel, result: Panel) -> None:
        height, width = map(self.index, source.shape)
        element = partial(self.element_of, source)
        self.transpose(element, (height, width), lambda row, column, x: self.store(result.buffer, (row, column), x))

    # Instructions

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        op = instr.op
        if instr in self.bufferisation.nowhere:
            self.recipes[instr] = instr, args
        elif op in (ops.DECLARE, ops.WRITE):
            self.copy(args[0], self.panel_for(instr.cell))
        elif op is ops.READ and instr in self.bufferisation.in_cell:
            self.panel_for(instr)
        elif op in (ops.TILE_STORE, ops.TILE_ATOMIC_ADD):
            window, access = Window.of(self.b, instr, args), Access.of(args)
            if is_turned(instr) and access.value.shape == instr.shape and not is_masked(instr):
                self.store_turned(window, access.value)
            else:
                operands = [partial(self.element, tile) for tile in (access.value, access.mask)]
                self.store_tile(window, operands, self.windows(access.value, access.mask))
        elif op is ops.TILE_LOAD and not is_masked(instr):
            self.sources[instr] = Window.of(self.b, instr, args)
            self.load_tile(self.sources[instr], self.panel_for(instr), is_turned=is_turned(instr))
        elif op is ops.TILE_LOAD:
            element, reads = partial(self.compute, instr, args), [Window.of(self.b, instr, args), *self.windows(*args)]
            self.with_and_without_edges(reads, lambda: self.fill(self.panel_for(instr), element))
        elif op is ops.TILE_TRANSPOSE and 1 not in instr.shape and Transpose.of(args).tile.shape == instr.shape[::-1]:
            self.transpose_into(self.held(Transpose.of(args).tile), self.panel_for(instr))
        elif op.rule is ops.Rule.TILE and op.combine is not None:
            reduction = Reduction.of(args)
            reduce = partial(self.reduce, op.combine, reduction.tile, reduction.tile_shape, self.panel_for(instr))
            self.with_and_without_edges(self.windows(reduction.tile), reduce)
        elif instr.dtype is void or op.effect is Effect.ATOMIC:
            for row, column in self.each_element(instr.shape):
                self.compute(instr, args, row, column)
        else:
            element = partial(self.compute, instr, args)
            self.with_and_without_edges(self.windows(*args), lambda: self.fill(self.panel_for(instr), element))

    def load_tile(self, window: Window, panel: Panel, *, is_turned: bool = False) -> None:
        if is_turned:
            self.load_tile(window.stored, stage := self.new_panel("stage", window.buffer.dtype, window.extent))
            return self.transpose_into(stage, panel)
        self.with_and_without_edges([window], lambda: self.fill(panel, partial(self.stream, window)))

    def store_turned(self, window: Window, tile: Value) -> None:
        stage = self.new_panel("stage", tile.dtype, window.extent)
        self.transpose_into(self.held(tile), stage)
        self.store_tile(window.stored, [partial(self.element_of, stage)], [])

    def store_tile(self, window: Window, operands: Sequence[Element], reads: Sequence[Window]) -> None:
        """The operands are the value, and then any mask."""

        def write_loops() -> None:
            reach = (None, None) if self.is_inside else (window.overlap(0), window.overlap(1))
            for row, column in self.each_element(window.shape, reach):
                window.store(row, column, *(each(row, column) for each in operands), is_inside=self.is_inside)

        self.with_and_without_edges([window, *reads], write_loops)

    def reduce(self, combine: ops.Op, tile: Value, shape: Shape, result: Panel) -> None:
        b, (height, width) = self.b, shape
        nothing = identity(combine, tile.dtype)
        if result.shape[1] == width:

            def down_column(_: Index, column: Index) -> Value:
                total = b.declare("total", nothing)
                with self.each(height, "row") as row:
                    b.write(total, b.emit(combine, b.read(total), self.element(tile, row, column)))
                return b.read(total)

            return self.fill(result, partial(self.element, tile) if result.shape == shape else down_column)
        with self.each(height, "row") as row:
            total = b.declare("total", nothing)
            for column in self.along(width, "columns"):
                b.write(total, b.emit(combine, b.read(total), self.element(tile, row, column)))
            self.store(result.buffer, (row,), b.emit(_GROUP_OPS[combine], b.read(total)))
