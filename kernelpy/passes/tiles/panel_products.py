"""Matrix products on a CPU, which keep a few rows of the result in registers while they run through the depth.

In general both factors are packed first. With so few rows that one block holds them all, the right factor is
used only once, and so is read where it lies, in the order of memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Shape, Space, Value, const, constants, fixed_buffer, instructions
from kernelpy.passes.tiles.indices import Index, power_of_two
from kernelpy.passes.tiles.panels import Panel, PanelTiles
from kernelpy.passes.tiles.spreading import is_tf32, shapes
from kernelpy.passes.tiles.window import Window

_Load = Callable[[Index, Index], Value]
_Put = Callable[[Index, Index, Value], None]

_MAX_LANES = 64
_FEWEST_LANES = 16  # that are worth code of their own
_MAX_BLOCK_ROWS = 12
_STREAMS = 4  # rows of an array that are read side by side. More may evict each other from the cache.


def to_panels(program: Program, vector_bytes: int, registers: int) -> Program:
    products = [instr.dtype.itemsize for instr in instructions(program.body) if instr.op is ops.TILE_DOT]
    native = vector_bytes // max(products, default=4)
    length = (min if products else max)(width if width > 1 else height for height, width in shapes(program))
    vectors = max(1, min(registers // 8, power_of_two(length) // native, _MAX_LANES // native))
    # Beside the block, the registers hold one row of the right factor and one element of the left.
    block_rows = min(_MAX_BLOCK_ROWS, (registers - 1) // vectors - 1)
    return replace(_MultiplyingPanels(program, vectors * native, block_rows).run(), is_lockstep=True)


class _MultiplyingPanels(PanelTiles):
    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr.op is ops.TILE_DOT:
            _Product(self, instr, args).multiply()
        else:
            super().tile_instr(instr, args)


class _Product:
    def __init__(self, tiles: PanelTiles, instr: Instr, args: tuple[Value, ...]) -> None:
        self.tiles, self.b, self.instr, self.result = tiles, tiles.b, instr, tiles.panel_for(instr)
        (self.height, self.width, self.depth), (self.left, self.right, self.addend) = constants(args[:3]), args[3:6]
        # Where a factor hangs over the edge of its array it is zero, and adds nothing.
        self.rows, self.columns = self.reach(self.left, 0, self.height), self.reach(self.right, 1, self.width)
        self.steps = self.reach(self.left, 1, self.depth).max(self.reach(self.right, 0, self.depth))

    def window(self, factor: Value) -> Window | None:
        instr, args = self.tiles.recipes.get(factor, (None, ()))
        return Window.of(self.b, instr, args) if instr is not None and instr.op is ops.TILE_LOAD else None

    def reach(self, factor: Value, axis: int, length: int) -> Index:
        window = self.window(factor)
        return window.reach(axis) if window else self.tiles.index(length)

    def multiply(self) -> None:
        left, right = self.packed_left(), self.window(self.right)
        if right is None or self.height > self.tiles.block_rows:
            return self.from_strips(left)
        self.tiles.copy(self.addend, self.result)
        if right.is_transposed:
            self.along_depth(left, right)
        else:
            self.along_rows(left, right)

    # Packing

    def packed_left(self) -> Panel:
        tiles, shape, dtype = self.tiles, (self.height, self.depth), self.instr.dtype
        panel = tiles.panels.get(self.left) if self.left.dtype is dtype and not is_tf32(self.instr) else None
        if panel is not None and panel is not self.result and panel.shape == shape:
            return panel
        packed, block_rows = tiles.new_panel("left", dtype, shape), tiles.block_rows

        def put(row: Index, vector: Index, value: Value) -> None:
            with self.b.when(tiles.thread < 1) if self.depth == 1 else nullcontext():
                tiles.store(packed.buffer, packed.indices(row, vector * tiles.threads + tiles.thread), value)

        # Rows are used in whole blocks, of which there may be one for no rows, and steps in whole groups.
        rows, steps = self.rows.max(1).round_up(block_rows), self.steps.round_up(_STREAMS)
        self.pack(self.left, shape, (rows.min(self.height), steps.min(self.depth)), put)
        return packed

    def pack(self, factor: Value, shape: Shape, reach: tuple[Index, Index], put: _Put) -> None:
        """Gives `put` each row, the number of each vector along it, and the factor there."""
        tiles, lanes, window = self.tiles, self.tiles.threads, self.window(factor)
        if window is not None and 1 not in shape:
            return (self.pack_turned if window.is_transposed else self.pack_rows)(window, reach, put)

        def write_sweep() -> None:
            with tiles.each(reach[0], "row") as row, tiles.each(tiles.vectors(reach[1]), "vector") as vector:
                column = vector * lanes + tiles.thread
                element = tiles.element(factor, row, column.min(shape[1] - 1) if shape[1] % lanes else column)
                put(row, vector, tiles.as_factor(self.instr, element))

        tiles.with_and_without_edges(tiles.windows(factor), write_sweep)

    def pack_rows(self, window: Window, reach: tuple[Index, Index], put: _Put) -> None:
        tiles, count = self.tiles, math.gcd(window.shape[0], _STREAMS)
        with tiles.each(reach[0].ceil_div(count), "rows") as group:

            def move(vector: Index, load: _Load) -> None:
                for row in (group * count + offset for offset in range(count)):
                    put(row, vector, load(row, vector * tiles.threads + tiles.thread))

            self.along_memory(window, group * count + (count - 1), reach[1], move)

    def pack_turned(self, window: Window, reach: tuple[Index, Index], put: _Put) -> None:
        """By way of a small panel: a gather from the array would fetch a cache line again for each element."""
        tiles, lanes = self.tiles, self.tiles.threads
        stage, count = tiles.new_panel("stage", self.instr.dtype, (lanes, window.shape[0])), min(lanes, _STREAMS)
        with tiles.each(tiles.vectors(reach[1]), "strip") as strip:
            with tiles.each(lanes // count, "columns") as group:

                def move(vector: Index, load: _Load) -> None:
                    row = vector * lanes + tiles.thread
                    for lane in (group * count + offset for offset in range(count)):
                        tiles.store(stage.buffer, (lane, row), load(row, strip * lanes + lane))

                self.along_memory(window, strip * lanes + group * count + (count - 1), reach[0], move)
            with tiles.each(reach[0], "row") as row:
                put(row, strip, tiles.load(stage.buffer, tiles.thread, row))

    def along_memory(self, window: Window, last: Index, reach: Index, visit: Callable[[Index, _Load], None]) -> None:
        """Visits each vector of some rows of the array, up to `last`, with a way to load. Only an edge needs masks."""
        tiles, along = self.tiles, int(not window.is_transposed)

        def load(row: Index, column: Index, *, is_inside: bool) -> Value:
            return tiles.as_factor(self.instr, window.load(row, column, is_inside=is_inside))

        has_rows = last < window.inside(1 - along)
        whole = tiles.index(self.b.emit(ops.SELECT, has_rows, (window.inside(along) // tiles.threads).value, 0))
        with tiles.each(whole, "vector") as vector:
            visit(vector, partial(load, is_inside=True))
        with tiles.each(tiles.vectors(reach) - whole, "vector") as vector:
            visit(whole + vector, partial(load, is_inside=False))

    # Multiplying

    def from_strips(self, left: Panel) -> None:
        tiles, lanes = self.tiles, self.tiles.threads
        # The spare step keeps the strips from competing for the same sets of the cache.
        lengths = -(-self.width // lanes), self.depth + 1, lanes
        strips = fixed_buffer(self.instr.dtype, "right", Space.SHARED, lengths, tiles.index_type)

        def put(step: Index, strip: Index, value: Value) -> None:
            tiles.store(strips, (strip, step, tiles.thread), value)

        self.pack(self.right, (self.depth, self.width), (self.steps, self.columns), put)
        tiles.copy(self.addend, self.result)
        block_rows = min(tiles.block_rows, self.height)

        def multiply_strip(strip: Index, used: int) -> None:
            def right(step: Index) -> Value:
                return tiles.load(strips, strip, step, tiles.thread)

            with tiles.each(self.rows.ceil_div(block_rows), "block") as block:
                rows = [block * block_rows + offset for offset in range(block_rows)]
                self.add_to_block(left, rows, strip, self.steps, lambda step: step, right, used)

        with tiles.each(tiles.vectors(self.columns), "strip") as strip, ExitStack() as otherwise:
            # The last strip may leave whole registers idle, and a constant mask lets LLVM drop their work.
            for used in (lanes // 4, lanes // 2):
                if used >= _FEWEST_LANES and self.width > used:
                    with self.b.when(self.columns - strip * lanes < used + 1) as branch:
                        multiply_strip(strip, used)
                    otherwise.enter_context(self.b.inside(branch.otherwise))
            multiply_strip(strip, lanes)

    def along_rows(self, left: Panel, window: Window) -> None:
        """A few steps at a time, across the whole width. They lie far apart, so that each goes on into the next row."""
        tiles, count = self.tiles, math.gcd(self.depth, _STREAMS)
        rows = [tiles.index(row) for row in range(self.height)]
        with tiles.each(groups := self.steps.ceil_div(count), "steps") as group:

            def add(strip: Index, load: _Load) -> None:
                column = strip * tiles.threads + tiles.thread
                self.add_to_block(left, rows, strip, count, lambda n: group + n * groups, lambda k: load(k, column))

            self.along_memory(window, group + groups * (count - 1), self.columns, add)

    def add_to_block(
        self,
        left: Panel,
        rows: Sequence[Index],
        strip: Index,
        steps: Index | int,
        nth_step: Callable[[Index], Index],
        right: Callable[[Index], Value],
        used_lanes: int = _MAX_LANES,
    ) -> None:
        tiles, b, result = self.tiles, self.b, self.result
        column = strip * tiles.threads + tiles.thread
        with b.when(column < 1) if self.width == 1 else nullcontext():
            totals = [b.declare("total", tiles.element_of(result, row, column)) for row in rows]
            with (
                tiles.each(steps, "step") as number,
                b.when(tiles.thread < used_lanes) if used_lanes < tiles.threads else nullcontext(),
            ):
                y = right(step := nth_step(number))
                for row, total in zip(rows, totals, strict=True):
                    x = tiles.element_of(left, row, step)
                    b.write(total, tiles.multiply_add(x, y, b.read(total)))
            for row, total in zip(rows, totals, strict=True):
                tiles.store(result.buffer, result.indices(row, column), b.read(total))

    def along_depth(self, left: Panel, window: Window) -> None:
        """The lanes share the depth, of a few columns at a time."""
        tiles, b, lanes, zero = self.tiles, self.b, self.tiles.threads, const(self.instr.dtype, 0)
        count = min(self.width, _STREAMS, power_of_two(tiles.block_rows // self.height + 1) // 2)
        rows = [tiles.index(row) for row in range(self.height)]
        with tiles.each(groups := self.columns.ceil_div(count), "group") as group:
            columns = [group + groups * offset for offset in range(count)]
            totals = [[b.declare("total", zero) for _ in rows] for _ in columns]

            def add(vector: Index, load: _Load) -> None:
                step = vector * lanes + tiles.thread
                with b.when(step < self.depth) if self.depth % lanes else nullcontext():
                    xs = [tiles.element_of(left, row, step) for row in rows]
                    for column, cells in zip(columns, totals, strict=True):
                        y = load(step, column)
                        for x, total in zip(xs, cells, strict=True):
                            b.write(total, tiles.multiply_add(x, y, b.read(total)))

            self.along_memory(window, columns[-1], self.steps, add)
            for column, cells in zip(columns, totals, strict=True):
                for row, cell in zip(rows, cells, strict=True):
                    total = b.emit(ops.GROUP_SUM, b.read(cell))
                    with b.when(column < self.width) if self.width % count else nullcontext():
                        total = b.emit(ops.ADD, tiles.element_of(self.result, row, column), total)
                        tiles.store(self.result.buffer, self.result.indices(row, column), total)
