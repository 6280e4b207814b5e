"""Turns the indices of each memory access into one offset: `x[i, j]` becomes `x[i * stride0 + j * stride1]`."""

from __future__ import annotations

from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import i32, i64


def flatten_indices(program: Program, *, is_wide: bool = False) -> Program:
    return replace(_Offsets(program, is_wide).run(), flat=True)


class _Offsets(Rewriter):
    def __init__(self, program: Program, is_wide: bool) -> None:
        super().__init__(program)
        self.is_wide = is_wide

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if not isinstance(instr.target, Buffer):
            return super().instr(instr, args)
        b, strides = self.b, instr.target.strides
        has_wide_index = self.program.is_lockstep and any(index.dtype is i64 for index in args[: len(strides)])
        dtype = i64 if self.is_wide or has_wide_index else strides[0].dtype if strides else i32
        offset: Value = const(dtype, 0)
        for index, stride in zip(args, strides, strict=False):
            offset = b.emit(ops.ADD, offset, b.emit(ops.MUL, b.cast(index, dtype), b.cast(stride, dtype)))
        return super().instr(instr, (offset, *args[len(strides) :]))
