"""Leaves only the types that every adapter takes, and the conversions that are one instruction.

A narrow integer is held in 32 bits, extended by its sign or by zeros, so `a + b` in u8 becomes `(a + b) & 0xFF`.
A narrow float is held as its bits.
"""

from __future__ import annotations

from kernelpy.backends.webgpu.shader.bits import reinterpret
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, Cell, Const, For, Instr, Param, Position, Program, Value, const, position
from kernelpy.ir.ops import Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import DType, bool_, i32, integer, u32, u64

_MAY_OVERFLOW = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.NOT, ops.SHL_WRAPPING, ops.CAST, ops.BITCAST)


def legalise_types(program: Program, shuffle_width: int) -> Program:
    return _LegaliseTypes(program, shuffle_width).run()


def _held_as(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 or dtype.kind in "bV" else i32 if dtype.kind == "i" else u32


class _LegaliseTypes(Rewriter):
    def __init__(self, program: Program, shuffle_width: int) -> None:
        super().__init__(program)
        self.shuffle_width = shuffle_width
        self.argument_words: dict[Param, Param] = {}

    def value(self, old: Value) -> Value:
        dtype = old.dtype
        if isinstance(old, Const) and _held_as(dtype) is not dtype:
            return const(
                _held_as(dtype), int(old.scalar.view(dtype.unsigned.dtype)) if dtype.is_narrow_float else old.value
            )
        if isinstance(old, Position):
            return self.cast(position(old.id, 0, u32, (old.group_size,)), dtype)
        if isinstance(old, Param) and dtype.bits < 32:
            word = self.argument_words.setdefault(old, Param(u32, old.slot, name=old.name))
            if dtype is bool_:
                return self.b.emit(ops.NE, self.b.emit(ops.AND, word, 0xFF), 0)
            return self.extended(self.cast(word, _held_as(dtype)), dtype)
        return super().value(old)

    def open_region(self, old: Breakable) -> Breakable:
        new = super().open_region(old)
        if isinstance(new, For):
            new.index.dtype = _held_as(new.index.dtype)
        return new

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.DECLARE:
            self.cells[instr.cell] = Cell(args[0].dtype, instr.cell.name)
        value = self.operation(instr, args, _held_as(instr.dtype))
        return self.extended(value, instr.dtype) if instr.op in _MAY_OVERFLOW else value

    def operation(self, instr: Instr, args: tuple[Value, ...], dtype: DType) -> Value:
        b, op, target = self.b, instr.op, instr.target
        if op is ops.CAST:
            return self.cast(args[0], dtype)
        if op is ops.BITCAST:
            return reinterpret(b, args[0], dtype)
        if op is ops.NEG and dtype.is_integer:
            return b.emit(ops.SUB, 0, args[0])
        if op in (ops.SHL_WRAPPING, ops.SHR_WRAPPING):
            args = args[0], self.modulo(args[1], instr.dtype.bits)
        if op is ops.SUBGROUP_SHUFFLE:
            return self.shuffle(args[0], self.modulo(args[1], self.shuffle_width))
        return b.instruction(op, args, dtype, self.cells[target] if isinstance(target, Cell) else target)

    def extended(self, word: Value, dtype: DType) -> Value:
        """The value of `dtype` in the low bits of a word."""
        if word.dtype is dtype:
            return word
        if dtype.kind != "i":
            return self.b.emit(ops.AND, word, 2**dtype.bits - 1)
        return self.shift(ops.SHR_WRAPPING, self.shift(ops.SHL_WRAPPING, word, 32 - dtype.bits), 32 - dtype.bits)

    def shift(self, op: Op, value: Value, count: int) -> Value:
        return self.b.emit(op, value, const(u32, count), dtype=value.dtype)

    def modulo(self, number: Value, power_of_two: int) -> Value:
        return self.b.emit(ops.AND, self.cast(number, u32), power_of_two - 1)

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is bool_ and dtype.bits == 64:
            value = self.b.cast(value, u32)
        if value.dtype.is_integer and dtype.is_integer:  # change the width first, so that the sign extends as it should
            value = self.b.cast(value, integer(value.dtype.kind, dtype.bits))
        return self.b.cast(value, dtype)

    def shuffle(self, value: Value, lane: Value) -> Value:
        """Only 32-bit numbers can be shuffled on every adapter."""
        b, dtype = self.b, value.dtype
        if dtype is bool_:
            return b.emit(ops.NE, self.shuffle(b.cast(value, u32), lane), 0)
        if dtype.bits == 32:
            return b.emit(ops.SUBGROUP_SHUFFLE, value, lane, dtype=dtype)
        bits = reinterpret(b, value, u64)
        halves = bits, self.shift(ops.SHR_WRAPPING, bits, 32)
        low, high = (b.cast(self.shuffle(b.cast(half, u32), lane), u64) for half in halves)
        return reinterpret(b, b.emit(ops.OR, low, self.shift(ops.SHL_WRAPPING, high, 32)), dtype)
