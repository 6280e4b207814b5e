"""Holds each tile in memory, for a CPU. The workgroup is one vector, which sweeps along rows.

Elementwise steps fuse into one sweep. A product packs its factors, and then keeps a block of a few
rows of the result in registers while it runs through the depth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Buffer,
    Cell,
    Instr,
    Program,
    Shape,
    Space,
    Value,
    constants,
    fixed_buffer,
    instructions,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import DType, void
from kernelpy.passes.tiles.indices import Index, power_of_two, round_up
from kernelpy.passes.tiles.residence import Residence
from kernelpy.passes.tiles.spreading import Spreading, identity, is_tf32, shapes
from kernelpy.passes.tiles.window import Window

_CACHE_LINE = 64
_MAX_LANES = 64
_MAX_BLOCK_ROWS = 12
_GROUP_OPS = {ops.ADD: ops.GROUP_SUM, ops.MIN: ops.GROUP_MIN, ops.MAX: ops.GROUP_MAX}


def to_panels(program: Program, vector_bytes: int, registers: int) -> Program:
    products = [instr.dtype.itemsize for instr in instructions(program.body) if instr.op is ops.TILE_DOT]
    native = vector_bytes // max(products, default=4)
    length = (min if products else max)(width if width > 1 else height for height, width in shapes(program))
    vectors = max(1, min(registers // 8, power_of_two(length) // native, _MAX_LANES // native))
    # Beside the block, the registers hold one row of the right factor and one element of the left.
    block_rows = min(_MAX_BLOCK_ROWS, (registers - 1) // vectors - 1)
    return replace(_PanelTiles(program, vectors * native, block_rows).run(), is_lockstep=True)


@dataclass(frozen=True)
class _Panel:
    """A tile in C order. Its rows are padded to whole vectors, and their number to whole blocks."""

    buffer: Buffer
    shape: Shape

    def indices(self, row: Index, column: Index) -> tuple[Index, ...]:
        height, width = self.shape
        return (row,) if width == 1 else (column,) if height == 1 else (row, column)


class _PanelTiles(Spreading):
    def __init__(self, program: Program, lanes: int, block_rows: int) -> None:
        super().__init__(program, lanes)
        self.block_rows = block_rows
        self.residence = Residence(program)
        self.panels: dict[Value | Cell, _Panel] = {}
        self.recipes: dict[Value, tuple[Instr, tuple[Value, ...]]] = {}  # of the tiles that are nowhere
        self.is_inside = False  # whether every window in the sweep being written is known to be

    def barrier(self) -> None:
        """The lanes of one vector need none."""

    def new_panel(self, name: str, dtype: DType, shape: Shape) -> _Panel:
        height, width = shape
        # A spare cache line keeps the rows from competing for the same few sets of the cache.
        padded = [round_up(height, self.block_rows), round_up(width, self.threads) + _CACHE_LINE // dtype.itemsize]
        lengths = padded if 1 not in shape else [height * width + max(self.threads, self.block_rows)]
        return _Panel(fixed_buffer(dtype, name or "tile", Space.SHARED, lengths, self.index_type), shape)

    def panel_for(self, thing: Value | Cell) -> _Panel:
        if thing not in self.panels:
            cell = self.residence.in_cell.get(thing) if isinstance(thing, Value) else None
            self.panels[thing] = self.panel_for(cell) if cell else self.new_panel(thing.name, thing.dtype, thing.shape)
        return self.panels[thing]

    # Sweeps

    @contextmanager
    def along(self, length: int, name: str) -> Iterator[Index]:
        """Each thread's place, a vector at a time."""
        with self.each(-(-length // self.threads), name) as vector:
            place = vector * self.threads + self.thread
            with self.b.when(place < length) if length % self.threads else nullcontext():
                yield place

    @contextmanager
    def sweep(self, shape: Shape) -> Iterator[tuple[Index, Index]]:
        height, width = shape
        if width == 1:
            with self.along(height, "rows") as row:
                yield row, self.index(0)
        else:
            with self.each(height, "row") as row, self.along(width, "columns") as column:
                yield row, column

    def fill(self, panel: _Panel, element: Callable[[Index, Index], Value]) -> None:
        with self.sweep(panel.shape) as (row, column):
            self.store(panel.buffer, panel.indices(row, column), element(row, column))

    def copy(self, tile: Value, panel: _Panel, convert: Callable[[Value], Value] = lambda element: element) -> None:
        def element(row: Index, column: Index) -> Value:
            return convert(self.element(tile, row, column))

        if self.panels.get(tile) is not panel:
            self.with_and_without_edges(self.windows(tile), lambda: self.fill(panel, element))

    def windows(self, *tiles: Value) -> list[Window]:
        """Those that are read on the way to an element of these tiles."""
        recipes = [self.recipes[tile] for tile in tiles if tile in self.recipes]
        own = [Window.of(self.b, instr, args) for instr, args in recipes if instr.op is ops.TILE_LOAD]
        return own + [window for _, args in recipes for window in self.windows(*args)]

    def with_and_without_edges(self, windows: Sequence[Window], write_sweep: Callable[[], None]) -> None:
        if not windows:
            return write_sweep()
        with self.b.when(self.b.all_of([window.is_inside() for window in windows])) as branch:
            self.is_inside = True
            write_sweep()
            self.is_inside = False
        with self.b.inside(branch.otherwise):
            write_sweep()

    def element(self, tile: Value, row: Index, column: Index) -> Value:
        if not tile.shape:
            return tile
        row, column = (
            place if length > 1 else self.index(0) for place, length in zip((row, column), tile.shape, strict=True)
        )
        if tile in self.recipes:
            return self.compute(*self.recipes[tile], row, column)
        return self.element_of(self.panels[tile], row, column)

    def compute(self, instr: Instr, args: tuple[Value, ...], row: Index, column: Index) -> Value:
        op = instr.op
        if op is ops.TILE_LOAD:
            return Window.of(self.b, instr, args).load(row, column, is_inside=self.is_inside)
        if op is ops.TILE_INDEX:
            return (row + column).value
        if op is ops.TILE_FILL:
            return args[2]
        if op is ops.TILE_TRANSPOSE:
            return self.element(args[2], column, row)
        if op is ops.READ:
            return self.element_of(self.panel_for(instr.cell), row, column)
        operands = tuple(self.element(arg, row, column) for arg in args)
        with self.b.fast_math(instr.fast):
            return self.b.instruction(op, operands, instr.dtype, instr.target)

    def element_of(self, panel: _Panel, row: Index, column: Index) -> Value:
        return self.load(panel.buffer, *panel.indices(row, column))

    # Instructions

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        op = instr.op
        if instr in self.residence.nowhere:
            self.recipes[instr] = instr, args
        elif op in (ops.DECLARE, ops.WRITE):
            self.copy(args[0], self.panel_for(instr.cell))
        elif op is ops.READ and instr in self.residence.in_cell:
            self.panel_for(instr)
        elif op is ops.TILE_STORE:
            with self.sweep(instr.shape) as (row, column):
                Window.of(self.b, instr, args).store(row, column, self.element(args[3], row, column))
        elif op is ops.TILE_DOT:
            self.multiply(instr, args)
        elif op.rule is ops.Rule.TILE and op.combine is not None:
            self.reduce(op.combine, args[4], constants(args[2:4]), self.panel_for(instr))
        elif instr.dtype is void or op.effect is Effect.ATOMIC:
            with self.sweep(instr.shape) as (row, column):
                self.compute(instr, args, row, column)
        else:
            element = partial(self.compute, instr, args)
            windows = [Window.of(self.b, instr, args)] if op is ops.TILE_LOAD else self.windows(*args)
            self.with_and_without_edges(windows, lambda: self.fill(self.panel_for(instr), element))

    def reduce(self, combine: ops.Op, tile: Value, shape: Shape, result: _Panel) -> None:
        b, (height, width) = self.b, shape
        nothing = identity(combine, tile.dtype)
        if result.shape[1] == width:

            def down_column(_: Index, column: Index) -> Value:
                total = b.declare("total", nothing)
                with self.each(height, "row") as row:
                    b.write(total, b.emit(combine, b.read(total), self.element(tile, row, column)))
                return b.read(total)

            return self.copy(tile, result) if result.shape == shape else self.fill(result, down_column)
        with self.each(height, "row") as row:
            total = b.declare("total", nothing)
            with self.along(width, "columns") as column:
                b.write(total, b.emit(combine, b.read(total), self.element(tile, row, column)))
            self.store(result.buffer, (row,), b.emit(_GROUP_OPS[combine], b.read(total)))

    def multiply(self, instr: Instr, args: tuple[Value, ...]) -> None:
        b, dtype, lanes = self.b, instr.dtype, self.threads
        (height, width, depth), (left, right, addend) = constants(args[:3]), args[3:6]
        result = self.panel_for(instr)
        # Where a factor hangs over the edge of its array it is zero, and adds nothing.
        rows, columns = self.reach(left, 0, height), self.reach(right, 1, width)
        steps = self.reach(left, 1, depth).max(self.reach(right, 0, depth))

        packed_left = self.panels.get(left) if left.dtype is dtype and not is_tf32(instr) else None
        if packed_left is None or packed_left is result or left.shape != (height, depth):
            packed_left = self.new_panel("left", dtype, (height, depth))
            self.copy(left, packed_left, partial(self.as_factor, instr))
        strips = fixed_buffer(dtype, "right", Space.SHARED, (-(-width // lanes), depth, lanes), self.index_type)
        used_strips = (columns + (lanes - 1)) // lanes

        def pack_right() -> None:
            with self.each(steps, "step") as step, self.each(used_strips, "strip") as strip:
                column = strip * lanes + self.thread
                value = self.element(right, step, column.min(width - 1) if width % lanes else column)
                self.store(strips, (strip, step, self.thread), self.as_factor(instr, value))

        self.with_and_without_edges(self.windows(right), pack_right)
        self.copy(addend, result)

        block_rows = min(self.block_rows, height)
        with self.each(used_strips, "strip") as strip:
            column = strip * lanes + self.thread
            with (
                self.each((rows + (block_rows - 1)) // block_rows, "block") as block,
                b.when(column < 1) if width == 1 else nullcontext(),
            ):
                block_of_rows = [block * block_rows + offset for offset in range(block_rows)]
                totals = [b.declare("total", self.element_of(result, row, column)) for row in block_of_rows]
                with self.each(steps, "step") as step:
                    y = self.load(strips, strip, step, self.thread)
                    for row, total in zip(block_of_rows, totals, strict=True):
                        b.write(total, self.multiply_add(self.element_of(packed_left, row, step), y, b.read(total)))
                for row, total in zip(block_of_rows, totals, strict=True):
                    self.store(result.buffer, result.indices(row, column), b.read(total))

    def reach(self, factor: Value, axis: int, length: int) -> Index:
        instr, args = self.recipes.get(factor, (None, ()))
        if instr is not None and instr.op is ops.TILE_LOAD:
            return Window.of(self.b, instr, args).reach(axis)
        return self.index(length)
