"""Intel's AMX, whose instructions multiply matrices in eight *tile registers* of 16 rows by 64 bytes.

A `block_dot` is one function, which configures the registers, multiplies, and restores the configuration that it found.
It never polls. So no other code, such as a signal handler that calls oneDNN, sees or changes our configuration.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from kernelpy.backends.cpu.assembly import I8, I64, PTR, VOID, Function, Module, Operand, Type, sequence
from kernelpy.backends.cpu.instruction_set import element
from kernelpy.backends.cpu.machine import Machine
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Value, constants
from kernelpy.ir.types import bf16, i8, u8
from kernelpy.passes.tiles.block_products import BLOCK, BlockDot, BlockInstruction

INSTRUCTIONS = {  # each with the feature that it needs
    BlockInstruction("tdpbf16ps", ops.BLOCK_DOT_BF16, bf16, bf16): "amx-bf16",
    BlockInstruction("tdpbssd", ops.BLOCK_DOT_I8_I8, i8, i8): "amx-int8",
    BlockInstruction("tdpbsud", ops.BLOCK_DOT_I8_U8, i8, u8): "amx-int8",
    BlockInstruction("tdpbusd", ops.BLOCK_DOT_U8_I8, u8, i8): "amx-int8",
    BlockInstruction("tdpbuud", ops.BLOCK_DOT_U8_U8, u8, u8): "amx-int8",
}

_SIDE = BLOCK // 2
_WORD_BYTES = 4
_STRIP_BYTES = BLOCK * _WORD_BYTES  # of one row
# The registers: a block's four quarters, the upper and lower halves of the left factor, and two halves of a strip.
_TOTALS, _LEFT, _RIGHT = {(0, 0): 0, (0, 1): 1, (1, 0): 2, (1, 1): 3}, (4, 5), (6, 7)


class _Layout(NamedTuple):
    """What a `block_dot` is compiled for. Strides count bytes."""

    instruction: str
    total: str  # the type of the result's elements
    chunk_words: int
    result_stride: int
    left_stride: int
    strip_stride: int


def instructions(machine: Machine) -> list[BlockInstruction]:
    return [row for row, feature in INSTRUCTIONS.items() if machine.has(feature) and machine.vector_bits == 512]


def emit_block_dot(f: Function, instr: Instr, operand: Callable[[Value], Operand]) -> None:
    """`operand` gives the address of a place, and the scalar of any other value."""
    dot = BlockDot(*instr.args)
    arrays = [_array_of(place) for place in (dot.result, dot.left, dot.right)]
    result, left, right = (constants(array.strides)[0] * array.dtype.itemsize for array in arrays)
    layout = _Layout(
        next(row.name for row in INSTRUCTIONS if row.op is instr.op),
        element(dot.result.dtype),
        constants([dot.chunk_words])[0],
        result,
        left,
        right,
    )
    name = ".".join(map(str, layout))
    if name not in f.module.definitions:
        _BlockFunction(f.module, layout).define(name)
    places = map(operand, (dot.result, dot.left, dot.right))
    f.call(VOID, name, *places, *(f.convert("sext", operand(n), "i64") for n in (dot.rows, dot.strips, dot.chunks)))


def _array_of(place: Value) -> Buffer:
    assert isinstance(place, Instr)
    return place.buffer


def _instruction(f: Function, name: str, *operands: Operand | int) -> None:
    """A number is that of a tile register."""
    f.call(VOID, f"llvm.x86.{name}", *(I8.constant(x) if isinstance(x, int) else x for x in operands))


def _configuration(chunk_words: int) -> Operand:
    """Palette 1, then the bytes in a row of each register, and then the rows of each."""
    widths = [_SIDE * _WORD_BYTES if tile not in _LEFT else chunk_words * _WORD_BYTES for tile in range(8)]
    heights = [_SIDE if tile not in _RIGHT else chunk_words for tile in range(8)]
    return sequence("i8", list(struct.pack("<B15x8H16x8B8x", 1, *widths, *heights)))


class _BlockFunction:
    """Each strip's totals start from zero, since the unit would flush a subnormal in the result.

    They go through a small buffer, from which vectors add them to the result while the unit multiplies the next strip.
    """

    def __init__(self, module: Module, layout: _Layout) -> None:
        f = self.f = Function(module)
        self.layout = layout
        self.result, self.left, self.right = (f.parameter(PTR, name) for name in ("result", "left", "right"))
        self.rows, self.strips, self.chunks = (f.parameter(I64, name) for name in ("rows", "strips", "chunks"))
        self.totals = f.slot(f"[{BLOCK * _STRIP_BYTES} x i8]", "totals")

    def define(self, name: str) -> None:
        f, zero, configuration = self.f, I64.constant(0), _configuration(self.layout.chunk_words)
        ours, theirs = (f.slot(configuration.type, "configuration") for _ in range(2))
        f.store(configuration, ours)
        with f.when(f.binary("icmp sgt", f.intrinsic("smin", self.strips, self.chunks), 0)):
            _instruction(f, "sttilecfg", theirs)
            _instruction(f, "ldtilecfg", ours)
            with f.not_unrolled():
                with f.repeat(zero, self.strips, "strip") as strip:
                    self.multiply_strip(strip)
                self.add_totals(strip, zero, self.rows)
            _instruction(f, "ldtilecfg", theirs)  # which releases the registers, if they were not in use
        f.end("ret void")
        f.define("internal void", name, "noinline")

    def multiply_strip(self, strip: Operand) -> None:
        f, previous = self.f, self.f.binary("sub", strip, 1)
        waiting = f.select(f.binary("icmp eq", strip, 0), I64.constant(0), self.rows)
        share = f.binary("udiv", f.binary("add", self.chunks, BLOCK - 1), self.chunks)
        for tile in _TOTALS.values():
            _instruction(f, "tilezero", tile)
        with f.repeat(I64.constant(0), self.chunks, "chunk") as chunk:
            self.multiply_chunk(strip, chunk)
            first = f.binary("mul", chunk, share)
            self.add_totals(previous, first, f.intrinsic("smin", f.binary("add", first, share), waiting))
        for (down, across), tile in _TOTALS.items():
            quarter = self.at(self.totals, (down, _SIDE * _STRIP_BYTES), (across, _SIDE * _WORD_BYTES))
            _instruction(f, "tilestored64", tile, quarter, I64.constant(_STRIP_BYTES))

    def multiply_chunk(self, strip: Operand, chunk: Operand) -> None:
        """Each load comes just before its first use, since it must wait for the last use of the register."""
        f, layout, words = self.f, self.layout, self.layout.chunk_words
        for (down, across), tile in _TOTALS.items():
            if not across:
                left = self.at(self.left, (down, _SIDE * layout.left_stride), (chunk, words * _WORD_BYTES))
                _instruction(f, "tileloadd64", _LEFT[down], left, I64.constant(layout.left_stride))
            if not down:  # with the hint that keeps it from evicting the left factor
                right = self.at(
                    self.right,
                    (strip, layout.strip_stride),
                    (chunk, words * _STRIP_BYTES),
                    (across, _SIDE * _WORD_BYTES),
                )
                _instruction(f, "tileloaddt164", _RIGHT[across], right, I64.constant(_STRIP_BYTES))
            _instruction(f, layout.instruction, tile, _LEFT[down], _RIGHT[across])

    def add_totals(self, strip: Operand, first: Operand, stop: Operand) -> None:
        f, type = self.f, Type(self.layout.total, BLOCK)
        with f.stepping(first, stop, 1, "row") as row:
            result = self.at(self.result, (row, self.layout.result_stride), (strip, _STRIP_BYTES))
            total = f.load(type, self.at(self.totals, (row, _STRIP_BYTES)))
            f.store(f.binary("fadd" if type.element == "float" else "add", f.load(type, result), total), result)

    def at(self, address: Operand, *terms: tuple[Operand | int, Operand | int]) -> Operand:
        """Each term is an index and its stride."""
        for index, stride in terms:
            offset = self.f.binary("mul", I64.constant(index) if isinstance(index, int) else index, stride)
            address = self.f.offset(address, I8, offset)
        return address
