"""Converts between f16 and f32 by the instructions that take two halves in a word, and computes in f16 if it may.

Each result passes through a fence. A driver would otherwise drop its rounding, and fuse `a * b + c`.
"""

from __future__ import annotations

from kernelpy.backends.webgpu.shader.bits import from_bits, to_bits
from kernelpy.backends.webgpu.shader.shader_ir import COMPOSE, HALF_OPS, NARROW_HALVES, WIDEN_HALVES, Dialect
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Program, Value, const, is_const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import f16, f32, pack, u32
from kernelpy.passes.dead_code import remove_dead_code

_PAIR = pack(f32, 2)
_LARGEST = 65504


def convert_halves(program: Program, dialect: Dialect) -> Program:
    if not any(map(_converts, instructions(program.body))):
        return program
    return remove_dead_code(_Halves(program, dialect).run())


def _converts(instr: Instr) -> bool:
    return instr.op is ops.CAST and f16 in (instr.dtype, instr.args[0].dtype)


class _Halves(Rewriter):
    def __init__(self, program: Program, dialect: Dialect) -> None:
        super().__init__(program)
        self.dialect = dialect

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b = self.b
        if not _converts(instr):
            return super().instr(instr, args)
        if instr.dtype is f16:
            pair = b.emit(COMPOSE, self.in_halves(instr.args[0]), const(f32, 0), dtype=_PAIR)
            return from_bits(b, b.emit(ops.FENCE, b.emit(NARROW_HALVES, pair, dtype=u32)), f16)
        word, half = self.place(args[0])
        return b.emit(ops.UNPACK, b.emit(WIDEN_HALVES, word, dtype=_PAIR), const(u32, half), dtype=f32)

    def in_halves(self, narrowed: Value) -> Value:
        """Its new value, from one op on f16 if that is the same. The driver then drops the conversions around that."""
        op = HALF_OPS.get(narrowed.op) if isinstance(narrowed, Instr) and self.dialect.computes_f16 else None
        if op and isinstance(narrowed, Instr) and all(map(_holds_a_half, narrowed.args)):
            return self.b.emit(op, *map(self.value, narrowed.args))
        return self.value(narrowed)

    def place(self, number: Value) -> tuple[Value, int]:
        """A word that holds it, and in which half. If it was taken from a word, that saves a shift and a mask."""
        word = _operand(_operand(number, ops.BITCAST), ops.CAST)
        if word is None or word.dtype is not u32:
            return to_bits(self.b, number), 0
        if isinstance(word, Instr) and word.op is ops.SHR_WRAPPING and is_const(word.args[1], f16.bits):
            return word.args[0], 1
        return word, 0


def _holds_a_half(value: Value) -> bool:
    if isinstance(value, Const):
        return bool(abs(value.value) <= _LARGEST and const(f16, value.value).value == value.value)
    return isinstance(value, Instr) and _converts(value)


def _operand(value: Value | None, op: ops.Op) -> Value | None:
    return value.args[0] if isinstance(value, Instr) and value.op is op else None
