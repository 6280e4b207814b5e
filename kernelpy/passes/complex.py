"""Splits each complex value, cell and access into two of floats. It is the first pass, so no other meets them.

    %z: c64 = load @x, %i    ->    %re: f32 = load @x, %i, 0;  %im: f32 = load @x, %i, 1

The front end has already written the arithmetic on the parts. What is left only moves numbers or adds them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.complex import COMPLEX, IMAG, REAL, ComplexBuffer
from kernelpy.ir.nodes import Buffer, Cell, Const, Instr, Program, Value, const
from kernelpy.ir.ops import Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Fill
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import bool_

_ON_EACH_PART = {
    *(ops.SELECT, ops.DETACH, ops.DECLARE, ops.READ, ops.WRITE, ops.LOAD, ops.STORE, ops.UPDATE, ops.ATOMIC_ADD),
    *(ops.GROUP_SUM, ops.GROUP_SCAN, ops.SUBGROUP_SUM, ops.SUBGROUP_SCAN, ops.SUBGROUP_SHUFFLE),
    *(ops.TILE_FILL, ops.TILE_TRANSPOSE, ops.TILE_GATHER, ops.TILE_SUM),
    *(ops.TILE_LOAD, ops.TILE_STORE, ops.TILE_ATOMIC_ADD),
}


def split_complex(program: Program) -> Program:
    return _Split(program).run() if any(map(_is_complex, instructions(program.body))) else program


def _is_complex(instr: Instr) -> bool:
    return instr.dtype.is_complex or any(arg.dtype.is_complex for arg in instr.args)


@dataclass(eq=False, slots=True)
class _Pair(Value):
    parts: tuple[Value, ...]


class _Split(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.cell_parts: dict[tuple[Cell, int], Cell] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if not _is_complex(instr):
            return super().instr(instr, args)
        if instr.op in (REAL, IMAG):
            return _part(args[0], instr.op is IMAG)
        if instr.op is COMPLEX:
            return _Pair(instr.dtype, args)
        if instr.op is ops.CAST:
            return self.cast(instr, args[0])
        if instr.op not in _ON_EACH_PART:
            raise CompileError(f"{instr.op}() does not take complex numbers", "Use .real, .imag or abs().", instr.where)
        return _Pair(instr.dtype, tuple(self.on_part(instr, args, at) for at in range(2)))

    def cast(self, instr: Instr, value: Value) -> Value:
        b, dtype = self.b, instr.dtype
        if not value.dtype.is_complex:
            zero: Value = const(dtype.real, 0)
            if value.shape:
                zero = b.instruction(ops.TILE_FILL, Fill.shaped(value.shape, zero).args(), zero.dtype)
            return _Pair(dtype, (b.cast(value, dtype.real), zero))
        if not dtype.is_complex and dtype is not bool_:
            raise CompileError("a complex number cannot become a real one", "Use .real, .imag or abs().", instr.where)
        parts = tuple(b.cast(_part(value, at), dtype.real) for at in range(2))
        return b.emit(ops.OR, *parts) if dtype is bool_ else _Pair(dtype, parts)

    def on_part(self, instr: Instr, args: tuple[Value, ...], at: int) -> Value:
        target, operands = instr.target, [_part(arg, at) if arg.dtype.is_complex else arg for arg in args]
        if isinstance(target, Cell):
            part = replace(target, dtype=target.dtype.real, name=f"{target.name}_{('re', 'im')[at]}")
            target = self.cell_parts.setdefault((target, at), part)
        elif isinstance(target, Buffer):
            assert isinstance(target, ComplexBuffer)
            after_indices = len(operands) if instr.op.rule is Rule.TILE else len(target.shape)
            operands.insert(after_indices, const(target.parts.shape[-1].dtype, at))
            target.parts.name = target.name  # a shared or local array is named after its variable
            target = target.parts
        return self.b.instruction(instr.op, tuple(operands), instr.dtype.real, target)


def _part(value: Value, at: int) -> Value:
    if isinstance(value, Const):
        return const(value.dtype.real, value.value.imag if at else value.value.real)
    assert isinstance(value, _Pair)
    return value.parts[at]
