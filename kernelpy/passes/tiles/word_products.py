"""Products of narrow types on a CPU, by instructions that multiply several steps of K in each 32-bit lane.

Both factors are packed so that a word holds two or four neighbours along K. The rest is an ordinary product, of words.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Shape, Value, const
from kernelpy.ir.tiles import Dot
from kernelpy.ir.types import DType, bf16, f32, i8, i32, u8, u32
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.panel_products import MultiplyStrip, PanelProduct, Totals
from kernelpy.passes.tiles.panels import Element, Panel, PanelTiles
from kernelpy.passes.tiles.subnormals import SubnormalGuard, multiply_add_pairs

_FEWEST = 8  # rows, columns and steps of K that repay the packing
_BIAS = 0x80  # makes a signed byte unsigned


class DotInstruction(NamedTuple):
    name: str
    op: ops.Op  # adds to a total the products of the elements of two words
    a: DType
    b: DType

    @property
    def steps(self) -> int:
        return 4 // self.a.itemsize

    def needs_bias(self, dot: Dot) -> bool:
        """An unsigned operand can stand for a signed one that is 128 less."""
        return self.a is u8 and dot.a.dtype is i8

    def suits(self, dot: Dot) -> bool:
        takes_types = (_holds(self.a, dot.a.dtype) or self.needs_bias(dot)) and _holds(self.b, dot.b.dtype)
        return takes_types and dot.k % self.steps == 0 and min(dot.rows, dot.columns, dot.k) >= _FEWEST

    def describe(self, dot: Dot) -> str:
        return f"{self.name}, {self.steps} steps at a time"


def instruction_for(dot: Dot, instructions: Sequence[DotInstruction]) -> DotInstruction | None:
    return next((instruction for instruction in instructions if instruction.suits(dot)), None)


def _holds(dtype: DType, source: DType) -> bool:
    """Whether it has every value of `source`."""
    if dtype.is_float or source.is_float:
        return source is dtype or (dtype is bf16 and source.is_float and source.bits == 8)
    return bool(dtype.min <= source.min and source.max <= dtype.max)


class WordProduct(PanelProduct):
    def __init__(self, tiles: PanelTiles, instr: Instr, dot: Dot, instruction: DotInstruction) -> None:
        super().__init__(tiles, instr, dot)
        self.instruction, self.is_biased = instruction, instruction.needs_bias(dot)
        self.elements = self.steps.round_up(instruction.steps)  # along K, where `steps` now counts words
        self.steps = self.elements // instruction.steps

    def multiply(self) -> None:
        self.from_strips()

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return self.b.emit(self.instruction.op, a, b, total)

    def packed_left(self, *, may_turn: bool) -> Element:
        tiles, count = self.tiles, self.instruction.steps
        rows = self.rows.max(1).round_up(tiles.block_rows).min(self.height)
        stage, is_turned = self.staged(self.left, (self.height, self.depth), (rows, self.elements), self.is_biased)
        if not is_turned:
            return partial(self.word_along_row, stage)
        words = tiles.new_panel("left", i32, (self.depth // count, round_up(self.height, tiles.block_rows)))
        for step, row in tiles.each_element((self.depth // count, self.height), (self.steps, rows)):
            tiles.store(words.buffer, (step, row), self.word_down_column(stage, step, row))
        return lambda row, step: tiles.element_of(words, step, row)

    def packed_right(self) -> Element:
        tiles, lanes = self.tiles, self.tiles.threads
        strips = self.new_strips(i32, self.depth // self.instruction.steps, self.width)
        columns = self.columns.round_up(lanes).min(self.width)  # the last strip needs its zeros
        stage, is_turned = self.staged(self.right, (self.depth, self.width), (self.elements, columns), False)
        with tiles.each(tiles.vectors(self.columns), "strip") as strip:
            if is_turned:
                tiles.transpose(
                    lambda lane, step: self.word_along_row(stage, strip * lanes + lane, step),
                    ((columns - strip * lanes).min(lanes), self.steps),
                    lambda step, lane, word: tiles.store(strips, (strip, step, lane), word),
                )
            else:
                with tiles.each(self.steps, "step") as step:
                    word = self.word_down_column(stage, step, strip * lanes + tiles.thread)
                    tiles.store(strips, (strip, step, tiles.thread), word)
        return lambda step, strip: tiles.load(strips, strip, step, tiles.thread)

    def starting_totals(self, first_row: Index, covered: Index, right: Element) -> Element:
        """The bias adds 128 times the sum of each column of the right factor, so the totals start that much lower."""
        tiles, b, start = self.tiles, self.b, super().starting_totals(first_row, covered, right)
        if not self.is_biased:
            return start
        excess, biases = tiles.new_panel("excess", i32, (1, self.width)), b.cast(const(u32, _BIAS * 0x01010101), i32)
        with tiles.each(tiles.vectors(self.columns), "strip") as strip:
            total = b.declare("total", const(i32, 0))
            with tiles.each(self.steps, "step") as step:
                b.write(total, self.multiply_add(biases, right(step, strip), b.read(total)))
            tiles.store(excess.buffer, (strip * tiles.threads + tiles.thread,), b.read(total))
        return lambda row, column: b.emit(ops.SUB, start(row, column), tiles.element_of(excess, row, column))

    def staged(self, factor: Value, shape: Shape, reach: tuple[Index, Index], is_biased: bool) -> tuple[Panel, bool]:
        """The bits of a factor in the instruction's type, as it lies in its array, and whether that is transposed."""
        tiles, b, window, dtype = self.tiles, self.b, self.window(factor), self.instruction.a.unsigned
        is_turned = window is not None and window.is_transposed
        stage = tiles.new_panel("stage", dtype, shape[::-1] if is_turned else shape)

        def put(row: Index, vector: Index, value: Value) -> None:
            bits = b.emit(ops.XOR, self.bits_of(value), _BIAS * is_biased)
            tiles.store(stage.buffer, (row, vector * tiles.threads + tiles.thread), bits)
            self.note(factor, bits)

        if window is not None and is_turned:
            self.pack_rows(window.stored, reach[::-1], put)
        else:
            self.pack(factor, shape, reach, put)
        return stage, is_turned

    def bits_of(self, element: Value) -> Value:
        b = self.b
        if element.dtype.is_float:  # a bf16 is the upper half of its f32
            element = b.emit(ops.SHR_WRAPPING, b.emit(ops.BITCAST, element, dtype=u32), 16)
        return b.cast(element, self.instruction.a.unsigned)

    def note(self, factor: Value, bits: Value) -> None:
        """Sees each element as it is packed."""

    def word_along_row(self, stage: Panel, row: Index, step: Index) -> Value:
        column = step * self.instruction.steps
        return self.b.emit(ops.LOAD_WORD, row.value, column.value, dtype=i32, target=stage.buffer)

    def word_down_column(self, stage: Panel, step: Index, column: Index) -> Value:
        count = self.instruction.steps
        return self.word_of([self.tiles.element_of(stage, step * count + number, column) for number in range(count)])

    def word_of(self, parts: Sequence[Value]) -> Value:
        b = self.b
        word: Value = const(i32, 0)
        for number, part in enumerate(parts):
            word = b.emit(ops.OR, word, b.emit(ops.SHL_WRAPPING, b.cast(part, i32), number * part.dtype.bits))
        return word


class Bf16Product(WordProduct):
    """The instruction flushes subnormals, so factors that could meet one are multiplied without it."""

    def __init__(self, tiles: PanelTiles, instr: Instr, dot: Dot, instruction: DotInstruction) -> None:
        super().__init__(tiles, instr, dot, instruction)
        self.guard = SubnormalGuard(self.b, dot)
        self.keeps_subnormals = False

    def note(self, factor: Value, bits: Value) -> None:
        self.guard.note(factor, bits)

    def each_strip(self, multiply_strip: MultiplyStrip) -> None:
        tiles, b = self.tiles, self.b
        with b.when(self.guard.may_meet_one()) as branch:
            self.keeps_subnormals = True
            with tiles.each(tiles.vectors(self.columns), "strip") as strip:
                multiply_strip(strip, tiles.threads)
            self.keeps_subnormals = False
        with b.inside(branch.otherwise):
            super().each_strip(multiply_strip)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return multiply_add_pairs(self.b, a, b, total) if self.keeps_subnormals else super().multiply_add(a, b, total)

    @contextmanager
    def block(self, rows: Sequence[Index], strip: Index, start: Element) -> Iterator[Totals]:
        """The addend may be subnormal too, so it comes last."""
        b, column = self.b, strip * self.tiles.threads + self.tiles.thread
        with super().block(rows, strip, lambda *_: const(f32, 0)) as totals:
            yield totals
            for row, total in totals:
                b.write(total, b.emit(ops.ADD, start(row, column), b.read(total)))
