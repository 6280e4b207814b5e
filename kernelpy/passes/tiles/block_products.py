"""Products of narrow types on a CPU with a matrix unit, whose instructions multiply whole blocks from memory.

The right factor is packed into strips of words. The left is packed a block of rows at a time, which stays in the
first-level cache while the strips stream past it. A factor that is loaded transposed is packed as the other one would
be, and its words are then transposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Value
from kernelpy.ir.tiles import Dot
from kernelpy.ir.types import i32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.panels import Element, Panel, PanelTiles
from kernelpy.passes.tiles.subnormals import SubnormalGuard, multiply_add_pairs
from kernelpy.passes.tiles.word_products import DotInstruction, WordProduct

BLOCK = 32  # rows of a block and columns of a strip, and so the lanes of a vector
_MOST_WORDS, _FEWEST_WORDS = 16, 4  # along K, for one instruction
_LEAST_WORK = BLOCK * BLOCK * _MOST_WORDS  # products of words in a block of rows, that repay configuring the unit
_GROUP = 8  # rows that FMAs hold in registers
_STREAMS = 4  # rows that are packed side by side


class BlockDot(NamedTuple):
    """The operands of a `block_dot`, which adds `left @ right` to `result`. Each array is given as a `place`."""

    result: Value
    left: Value  # a block of rows
    right: Value  # strips
    rows: Value  # at most `BLOCK`
    strips: Value
    chunks: Value  # along K
    chunk_words: Value  # a constant


class BlockInstruction(DotInstruction):
    """Its op is a `block_dot`."""

    def needs_bias(self, dot: Dot) -> bool:
        return False

    def chunk_words(self, depth: int) -> int:
        """The chunks divide the depth, so that no padding meets an infinity."""
        return max(words for words in range(1, _MOST_WORDS + 1) if depth // self.steps % words == 0)

    def suits(self, dot: Dot) -> bool:
        work = min(dot.rows, BLOCK) * dot.columns * dot.k // self.steps
        return super().suits(dot) and self.chunk_words(dot.k) >= _FEWEST_WORDS and work >= _LEAST_WORK

    def describe(self, dot: Dot) -> str:
        return f"{self.name}, {self.chunk_words(dot.k) * self.steps} steps at a time"


class BlockProduct(WordProduct):
    def __init__(self, tiles: PanelTiles, instr: Instr, dot: Dot, instruction: DotInstruction) -> None:
        super().__init__(tiles, instr, dot, instruction)
        assert isinstance(instruction, BlockInstruction) and tiles.threads == BLOCK
        self.chunk_words = instruction.chunk_words(self.depth)
        self.steps = self.steps.round_up(self.chunk_words)
        self.elements = self.steps * instruction.steps

    def multiply(self) -> None:
        tiles, rows = self.tiles, self.rows.round_up(_GROUP).min(self.height)
        right = self.strips_of_right()
        turned = self.pack_strips(self.left, self.height, rows) if self.is_turned(self.left) else None
        with tiles.each(-(-self.height // BLOCK), "block") as block:
            first = block * BLOCK
            count = (rows - first).min(BLOCK).max(0)
            # The left factor may be computed from the rows of the result's panel that the addend is about to replace.
            left = self.turn_strip(turned, block, count) if turned else self.pack_block(self.left, first, count)
            self.copy_addend(first)
            with self.b.when(tiles.index(0) < count):
                self.multiply_block(left, right, first, count)

    def multiply_block(self, left: Panel, right: Buffer, first: Index, count: Index) -> None:
        tiles, zero = self.tiles, self.tiles.index(0)

        def place(array: Buffer, *indices: Index) -> Value:
            return self.b.emit(ops.PLACE, *(index.value for index in indices), target=array)

        arrays = place(self.result.buffer, first, zero), place(left.buffer, zero, zero), place(right, zero, zero, zero)
        counts = count, tiles.vectors(self.columns), self.steps // self.chunk_words, tiles.index(self.chunk_words)
        self.b.emit(self.instruction.op, *BlockDot(*arrays, *(each.value for each in counts)))

    def copy_addend(self, first: Index) -> None:
        tiles = self.tiles

        def write_loops() -> None:
            count = (tiles.index(self.height) - first).min(BLOCK)
            for row, column in tiles.each_element((BLOCK, self.width), (count, None)):
                tiles.store(self.result.buffer, (first + row, column), tiles.element(self.addend, first + row, column))

        if tiles.panels.get(self.addend) is not self.result:
            tiles.with_and_without_edges(tiles.windows(self.addend), write_loops)

    # Packing

    def is_turned(self, factor: Value) -> bool:
        window = self.window(factor)
        return window is not None and window.is_transposed

    def strips_of_right(self) -> Buffer:
        tiles = self.tiles
        if not self.is_turned(self.right):
            return self.pack_strips(self.right, self.width, self.columns)
        strips = self.new_strips(i32, self.depth // self.instruction.steps, self.width)
        with tiles.each(tiles.vectors(self.columns), "strip") as strip:
            count = (tiles.index(self.width) - strip * BLOCK).min(BLOCK)
            tiles.transpose(
                partial(self.word_along_row, self.pack_block(self.right, strip * BLOCK, count)),
                (count, self.steps),
                lambda step, lane, word: tiles.store(strips, (strip, step, lane), word),
            )
        return strips

    def turn_strip(self, strips: Buffer, strip: Index, count: Index) -> Panel:
        tiles = self.tiles
        block = tiles.new_panel("block", i32, (BLOCK, self.depth // self.instruction.steps))
        tiles.transpose(
            partial(tiles.load, strips, strip),
            (self.steps, count),
            lambda row, step, word: tiles.store(block.buffer, (row, step), word),
        )
        return block

    def pack_block(self, factor: Value, first: Index, count: Index) -> Panel:
        """Some rows of a factor that is stored with K along them."""
        tiles = self.tiles
        block = tiles.new_panel("block", self.instruction.a.unsigned, (BLOCK, self.depth))

        def put(row: Index, vector: Index, lines: Sequence[Value]) -> None:
            for offset, bits in enumerate(lines):
                tiles.store(block.buffer, (row + offset, vector * BLOCK + tiles.thread), bits)

        shape = self.width if self.is_turned(factor) else self.height, self.depth
        self.read_rows(factor, shape, first, (count, self.elements), put)
        return block

    def pack_strips(self, factor: Value, width: int, reach: Index) -> Buffer:
        """All of a factor that is stored with K down its columns."""
        tiles, count = self.tiles, self.instruction.steps
        strips = self.new_strips(i32, self.depth // count, width)

        def put(row: Index, strip: Index, lines: Sequence[Value]) -> None:
            for number in range(len(lines) // count):
                word = self.word_of(lines[number * count : (number + 1) * count])
                tiles.store(strips, (strip, row // count + number, tiles.thread), word)

        self.read_rows(factor, (self.depth, width), tiles.index(0), (self.elements, reach), put)
        return strips

    def read_rows(
        self,
        factor: Value,
        shape: tuple[int, int],
        first: Index,
        reach: tuple[Index, Index],
        put: Callable[[Index, Index, Sequence[Value]], None],
    ) -> None:
        """Gives `put` a row, counted from `first`, the number of a vector, and the bits there in the next few rows."""
        tiles, window, (height, width) = self.tiles, self.window(factor), shape
        count = math.gcd(height, _STREAMS)

        def move(row: Index, vector: Index, load: Element) -> None:
            lines = [self.bits_of(load(first + row + n, vector * BLOCK + tiles.thread)) for n in range(count)]
            for bits in lines:
                self.note(factor, bits)
            put(row, vector, lines)

        def compute(row: Index, column: Index) -> Value:
            element = tiles.element(factor, row, column.min(width - 1) if width % BLOCK else column)
            return tiles.as_factor(self.instr, element)

        def write_loops() -> None:
            with tiles.each(reach[0].ceil_div(count), "rows") as group:
                row = group * count
                if window:
                    self.along_memory(window.stored, first + row + (count - 1), reach[1], partial(move, row))
                else:
                    with tiles.each(tiles.vectors(reach[1]), "vector") as vector:
                        move(row, vector, compute)

        tiles.with_and_without_edges([] if window else tiles.windows(factor), write_loops)


class Bf16BlockProduct(BlockProduct):
    """The instruction flushes subnormals, so a block that could meet one is multiplied without it."""

    def __init__(self, tiles: PanelTiles, instr: Instr, dot: Dot, instruction: DotInstruction) -> None:
        super().__init__(tiles, instr, dot, instruction)
        self.guard = SubnormalGuard(self.b, dot)

    def note(self, factor: Value, bits: Value) -> None:
        self.guard.note(factor, bits)

    def multiply_block(self, left: Panel, right: Buffer, first: Index, count: Index) -> None:
        tiles, b = self.tiles, self.b
        word = partial(tiles.element_of if left.buffer.dtype is i32 else self.word_along_row, left)
        with (
            b.when(self.guard.may_meet_one()) as branch,
            tiles.each(tiles.vectors(self.columns), "strip") as strip,
            tiles.each(count.ceil_div(_GROUP), "rows") as group,
        ):
            rows = [first + group * _GROUP + offset for offset in range(_GROUP)]
            with self.block(rows, strip, partial(tiles.element_of, self.result)) as totals:
                with tiles.each(self.steps, "step") as step:
                    y = tiles.load(right, strip, step, tiles.thread)
                    for offset, (_, total) in enumerate(totals):
                        b.write(total, multiply_add_pairs(b, word(group * _GROUP + offset, step), y, b.read(total)))
        with b.inside(branch.otherwise):
            super().multiply_block(left, right, first, count)
