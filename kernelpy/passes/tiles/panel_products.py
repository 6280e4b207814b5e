"""Matrix products on a CPU, which keep a few rows of the result in registers while they run through the depth.

In general both factors are packed first, unless they are already in panels. One that is used only once is read where
it lies: the left, if one vector spans the columns, and the right, if there are few rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Instr, Shape, Space, Value, const, fixed_buffer, is_const
from kernelpy.ir.tiles import Dot
from kernelpy.ir.types import DType
from kernelpy.passes.tiles.indices import Index, power_of_two, round_up
from kernelpy.passes.tiles.panels import Element, Panel, PanelTiles, Put
from kernelpy.passes.tiles.spreading import is_tf32
from kernelpy.passes.tiles.window import Window

Totals = Sequence[tuple[Index, Cell]]  # each with its row
MultiplyStrip = Callable[[Index, int], None]  # takes the strip, and how many of its lanes may matter

_FEWEST_LANES = 16  # that are worth code of their own
_STREAMS = 4  # rows of an array that are read side by side. More may evict each other from the cache.
# For lanes that share the depth. With less of that or more rows, it is faster to turn the right factor.
_LEAST_DEPTH, _MOST_DEEP_ROWS = 512, 16
_DEEP_BLOCK_ROWS = 4


class PanelProduct:
    def __init__(self, tiles: PanelTiles, instr: Instr, dot: Dot) -> None:
        self.tiles, self.b, self.instr, self.result = tiles, tiles.b, instr, tiles.panel_for(instr)
        self.height, self.width, self.depth = dot.rows, dot.columns, dot.k
        self.left, self.right, self.addend = dot.a, dot.b, dot.addend
        # Where a factor hangs over the edge of its array it is zero, and adds nothing.
        self.rows, self.columns = self.reach(self.left, 0, self.height), self.reach(self.right, 1, self.width)
        self.steps = self.reach(self.left, 1, self.depth).min(self.reach(self.right, 0, self.depth))

    def window(self, factor: Value) -> Window | None:
        instr, args = self.tiles.recipes.get(factor, (None, ()))
        return Window.of(self.b, instr, args) if instr is not None and instr.op is ops.TILE_LOAD else None

    def reach(self, factor: Value, axis: int, length: int) -> Index:
        window = self.window(factor)
        return window.reach(axis) if window else self.tiles.index(length)

    def multiply(self) -> None:
        right = self.window(self.right)
        is_deep = self.depth >= _LEAST_DEPTH and _DEEP_BLOCK_ROWS < self.height <= _MOST_DEEP_ROWS
        if right is None or (self.height > self.tiles.block_rows and not (is_deep and right.is_transposed)):
            return self.from_strips()
        left = self.packed_left(may_turn=False)
        self.tiles.copy(self.addend, self.result)
        if right.is_transposed:
            self.along_depth(left, right, -(-self.height // _DEEP_BLOCK_ROWS) if is_deep else 1)
        else:
            self.along_rows(left, right)

    # Packing

    def is_ready(self, factor: Value) -> bool:
        return factor.dtype is self.instr.dtype and not is_tf32(self.instr)

    def in_place(self, factor: Value, shape: Shape) -> Panel | None:
        """The factor's panel, if the product can read that."""
        panel = self.tiles.panels.get(factor) if self.is_ready(factor) else None
        return panel if panel is not None and panel is not self.result and panel.shape == shape else None

    def packed_left(self, *, may_turn: bool) -> Element:
        """A factor whose elements are read singly may be packed as it lies in its array."""
        tiles, shape, window = self.tiles, (self.height, self.depth), self.window(self.left)
        if panel := self.in_place(self.left, shape):
            return partial(tiles.element_of, panel)
        is_turned = may_turn and window is not None and window.is_transposed and 1 not in shape
        # The last block of rows may be ragged, which a turned panel must allow for in its width.
        room = (self.depth, round_up(self.height, tiles.block_rows)) if is_turned else shape
        packed = tiles.new_panel("left", self.instr.dtype, room)

        def put(row: Index, vector: Index, value: Value) -> None:
            with self.b.when(tiles.thread < 1) if self.depth == 1 else nullcontext():
                tiles.store(packed.buffer, packed.indices(row, vector * tiles.threads + tiles.thread), value)

        # Rows are used in whole blocks, of which there may be one for no rows, and steps in whole groups.
        rows = self.rows.max(1).round_up(tiles.block_rows).min(self.height)
        steps = self.steps.round_up(_STREAMS).min(self.depth)
        if window is not None and is_turned:
            self.pack_rows(window.stored, (steps, rows), put)
            return lambda row, step: tiles.element_of(packed, step, row)
        self.pack(self.left, shape, (rows, steps), put)
        return partial(tiles.element_of, packed)

    def packed_right(self) -> Element:
        tiles, lanes, shape = self.tiles, self.tiles.threads, (self.depth, self.width)
        if panel := self.in_place(self.right, shape):
            return lambda step, strip: tiles.element_of(panel, step, strip * lanes + tiles.thread)
        strips = self.new_strips(self.instr.dtype, self.depth, self.width)

        def put(step: Index, strip: Index, lane: Index, value: Value) -> None:
            tiles.store(strips, (strip, step, lane), value)

        window, reach = self.window(self.right), (self.steps, self.columns)
        if window is not None and window.is_transposed and 1 not in shape:
            self.pack_turned(window, put)
        else:
            self.pack(self.right, shape, reach, lambda step, strip, value: put(step, strip, tiles.thread, value))
        return lambda step, strip: tiles.load(strips, strip, step, tiles.thread)

    def new_strips(self, dtype: DType, steps: int, width: int) -> Buffer:
        """The spare step keeps the strips from competing for the same sets of the cache."""
        tiles, lanes = self.tiles, self.tiles.threads
        lengths = -(-width // lanes), round_up(steps, tiles.register_lanes) + 1, lanes
        return fixed_buffer(dtype, "strips", Space.SHARED, lengths, tiles.index_type)

    def pack(self, factor: Value, shape: Shape, reach: tuple[Index, Index], put: Put) -> None:
        """Gives `put` each row, the number of each vector along it, and the factor there."""
        tiles, lanes, window = self.tiles, self.tiles.threads, self.window(factor)
        if window is not None and not window.is_transposed and 1 not in shape:
            return self.pack_rows(window, reach, put)

        def write_loops() -> None:
            with tiles.each(reach[0], "row") as row, tiles.each(tiles.vectors(reach[1]), "vector") as vector:
                column = vector * lanes + tiles.thread
                element = tiles.element(factor, row, column.min(shape[1] - 1) if shape[1] % lanes else column)
                put(row, vector, tiles.as_factor(self.instr, element))

        tiles.with_and_without_edges(tiles.windows(factor), write_loops)

    def pack_rows(self, window: Window, reach: tuple[Index, Index], put: Put, first: Index | int = 0) -> None:
        """The rows that `put` is given count from `first`."""
        tiles, count = self.tiles, math.gcd(window.shape[0], _STREAMS)
        with tiles.each(reach[0].ceil_div(count), "rows") as group:

            def move(vector: Index, load: Element) -> None:
                for row in (group * count + offset for offset in range(count)):
                    put(row, vector, load(row + first, vector * tiles.threads + tiles.thread))

            self.along_memory(window, group * count + (count - 1) + first, reach[1], move)

    def pack_turned(self, window: Window, put: Callable[[Index, Index, Index, Value], None]) -> None:
        """A strip at a time, by way of a small panel."""
        tiles, lanes = self.tiles, self.tiles.threads
        stage = tiles.new_panel("stage", self.instr.dtype, (lanes, self.depth))
        reach = tiles.index(lanes), self.steps

        def keep(row: Index, vector: Index, value: Value) -> None:
            tiles.store(stage.buffer, (row, vector * lanes + tiles.thread), value)

        with tiles.each(tiles.vectors(self.columns), "strip") as strip:
            self.pack_rows(window.stored, reach, keep, strip * lanes)
            tiles.transpose(partial(tiles.element_of, stage), reach, lambda step, lane, x: put(step, strip, lane, x))

    def along_memory(self, window: Window, last: Index, reach: Index, visit: Callable[[Index, Element], None]) -> None:
        """Visits each vector of some rows of the array, up to `last`, with a way to load. Only an edge needs masks."""
        tiles, along = self.tiles, int(not window.is_transposed)

        def load(row: Index, column: Index, *, is_inside: bool) -> Value:
            return tiles.as_factor(self.instr, window.load(row, column, is_inside=is_inside))

        has_rows = last < window.inside(1 - along)
        inside = (window.inside(along) // tiles.threads).min(tiles.vectors(reach))
        whole = tiles.index(self.b.emit(ops.SELECT, has_rows, inside.value, 0))
        with tiles.each(whole, "vector") as vector:
            visit(vector, partial(load, is_inside=True))
        with tiles.each(tiles.vectors(reach) - whole, "vector") as vector:
            visit(whole + vector, partial(load, is_inside=False))

    # Multiplying

    def from_strips(self) -> None:
        tiles, lanes, zero = self.tiles, self.tiles.threads, self.tiles.index(0)
        block_rows, window = min(tiles.block_rows, self.height), self.window(self.left)
        # With one strip, each element of the left is used once, and its load hides behind the arithmetic.
        if window and self.width <= lanes and self.is_ready(self.left) and is_const(window.fill, 0):
            left: Element = partial(window.wide.load, is_inside=True)
            first_row, first_step, last_row = window.start(0), window.start(1), self.rows - 1
            covered = (self.rows - first_row).max(0)
        else:
            left, first_row, first_step, last_row = self.packed_left(may_turn=True), zero, zero, None
            covered = self.rows.round_up(block_rows)
        packed = self.packed_right()
        start = self.starting_totals(first_row, covered, packed)

        def multiply_strip(strip: Index, used: int) -> None:
            count = self.steps - first_step
            if (source := tiles.sources.get(self.right)) and source.shape == (self.depth, self.width):
                # A factor that was loaded earlier also has only zeros past the edge of its array.
                count = tiles.index(self.b.emit(ops.SELECT, strip * lanes < source.reach(1), count.value, 0))
            with tiles.each(covered.ceil_div(block_rows), "block") as block:
                rows = [block * block_rows + first_row + offset for offset in range(block_rows)]
                if last_row:  # an array has no spare rows, so a ragged block repeats its last
                    rows = [row.min(last_row) for row in rows]
                with (
                    self.block(rows, strip, start) as totals,
                    tiles.each(count.wide, "step") as number,
                    self.b.when(tiles.thread < used) if used < lanes else nullcontext(),
                ):
                    step = number + first_step.wide
                    self.add_step(totals, left, step, packed(step, strip))

        self.each_strip(multiply_strip)

    def each_strip(self, multiply_strip: MultiplyStrip) -> None:
        tiles, lanes = self.tiles, self.tiles.threads
        with tiles.each(tiles.vectors(self.columns), "strip") as strip, ExitStack() as otherwise:
            # The last strip may leave whole registers idle, and a constant mask lets LLVM drop their work.
            for used in (lanes // 4, lanes // 2):
                if used >= _FEWEST_LANES and self.width > used:
                    with self.b.when(self.columns - strip * lanes < used + 1) as branch:
                        multiply_strip(strip, used)
                    otherwise.enter_context(self.b.inside(branch.otherwise))
            multiply_strip(strip, lanes)

    def starting_totals(self, first_row: Index, covered: Index, right: Element) -> Element:
        """Gives the addend to the part of the result that no block covers, and says where the blocks find it."""
        tiles, result = self.tiles, self.result
        if tiles.panels.get(self.addend) is result or self.window(self.right) or tiles.windows(self.addend):
            tiles.copy(self.addend, result)
            return partial(tiles.element_of, result)
        with tiles.each(tiles.index(self.height) - covered, "row") as number:
            row = number + tiles.index(self.b.emit(ops.SELECT, number < first_row, 0, covered.value))
            for column in tiles.along(self.width, "columns"):
                tiles.store(result.buffer, result.indices(row, column), tiles.element(self.addend, row, column))
        return partial(tiles.element, self.addend)

    def along_rows(self, left: Element, window: Window) -> None:
        """A few steps at a time, across the whole width. They lie far apart, so that each goes on into the next row."""
        tiles, count = self.tiles, math.gcd(self.depth, _STREAMS)
        rows = [tiles.index(row) for row in range(self.height)]
        with tiles.each(groups := self.steps.ceil_div(count), "steps") as group:

            def add(strip: Index, load: Element) -> None:
                with self.block(rows, strip, partial(tiles.element_of, self.result)) as totals:
                    with tiles.each(count, "step") as number:
                        step = group + number * groups
                        self.add_step(totals, left, step, load(step, strip * tiles.threads + tiles.thread))

            self.along_memory(window, group + groups * (count - 1), self.columns, add)

    @contextmanager
    def block(self, rows: Sequence[Index], strip: Index, start: Element) -> Iterator[Totals]:
        """Holds these rows of a strip of the result in registers."""
        tiles, b, result = self.tiles, self.b, self.result
        column = strip * tiles.threads + tiles.thread
        with b.when(column < 1) if self.width == 1 else nullcontext():
            totals = [(row, b.declare("total", start(row, column))) for row in rows]
            yield totals
            for row, total in totals:
                tiles.store(result.buffer, result.indices(row, column), b.read(total))

    def add_step(self, totals: Totals, left: Element, step: Index, y: Value) -> None:
        for row, total in totals:
            self.b.write(total, self.multiply_add(left(row.wide, step), y, self.b.read(total)))

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return self.tiles.multiply_add(a, b, total)

    def along_depth(self, left: Element, window: Window, blocks: int) -> None:
        """The lanes share the depth, of a few rows and a few columns at a time."""
        tiles, height = self.tiles, -(-self.height // blocks)
        # With one register for each total, there is room for enough columns to share the loads of the rows.
        used = tiles.register_lanes if blocks > 1 else tiles.threads
        count = min(self.width, _STREAMS, power_of_two(tiles.block_rows * tiles.threads // used // height + 1) // 2)
        with (
            tiles.each(self.rows.ceil_div(height), "block") as block,
            tiles.each(groups := self.columns.ceil_div(count), "group") as group,
        ):
            rows = [block * height + offset for offset in range(height)]
            self.add_inner_products(left, window, rows, [group + groups * offset for offset in range(count)], used)

    def add_inner_products(
        self, left: Element, window: Window, rows: Sequence[Index], columns: Sequence[Index], used: int
    ) -> None:
        tiles, b, lanes = self.tiles, self.b, self.tiles.threads
        totals = [[b.declare("total", const(self.instr.dtype, 0)) for _ in rows] for _ in columns]

        def add(vector: Index, load: Element) -> None:
            with tiles.each(lanes // used, "part") as part, b.when(tiles.thread < used):
                step = vector * lanes + part * used + tiles.thread
                with b.when(step < self.depth) if self.depth % lanes else nullcontext():
                    xs = [left(row.min(self.rows - 1), step) for row in rows]
                    for column, cells in zip(columns, totals, strict=True):
                        y = load(step, column)
                        for x, total in zip(xs, cells, strict=True):
                            b.write(total, tiles.multiply_add(x, y, b.read(total)))

        self.along_memory(window, columns[-1], self.steps, add)
        for column, cells in zip(columns, totals, strict=True):
            for row, cell in zip(rows, cells, strict=True):
                total = b.emit(ops.GROUP_SUM, b.read(cell))
                with b.provided([row < self.rows, *([column < self.width] if self.width % len(columns) else [])]):
                    total = b.emit(ops.ADD, tiles.element_of(self.result, row, column), total)
                    tiles.store(self.result.buffer, self.result.indices(row, column), total)
