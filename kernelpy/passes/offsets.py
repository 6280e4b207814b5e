"""Turns the indices of each memory access into one offset: `x[i, j]` becomes `x[i * stride0 + j * stride1]`."""

from __future__ import annotations

from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Program, Space, Value, const, constants
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import i32, i64


def flatten_indices(program: Program, *, is_wide: bool = False, is_planar: bool = False) -> Program:
    """With `is_planar`, a shared complex array has all its real parts first, so that vectors need no shuffles."""
    return replace(_Offsets(program, is_wide, is_planar).run(), flat=True)


class _Offsets(Rewriter):
    def __init__(self, program: Program, is_wide: bool, is_planar: bool) -> None:
        super().__init__(program)
        self.is_wide, self.is_planar = is_wide, is_planar

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if not isinstance(instr.target, Buffer):
            return super().instr(instr, args)
        b, strides = self.b, instr.target.strides
        if self.is_planar and instr.target.is_complex and instr.target.space is Space.SHARED:
            strides = tuple(const(strides[0].dtype, n // 2) for n in (*constants(strides[:-1]), instr.target.size))
        has_wide_index = self.program.is_lockstep and any(index.dtype is i64 for index in args[: len(strides)])
        dtype = i64 if self.is_wide or has_wide_index else strides[0].dtype if strides else i32
        offset: Value = const(dtype, 0)
        for index, stride in zip(args, strides, strict=False):
            offset = b.emit(ops.ADD, offset, b.emit(ops.MUL, b.cast(index, dtype), b.cast(stride, dtype)))
        return super().instr(instr, (offset, *args[len(strides) :]))
