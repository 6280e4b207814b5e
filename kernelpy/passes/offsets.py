"""Turns the indices of each memory access into one offset: `x[i, j]` becomes `x[i * stride0 + j * stride1]`."""

from __future__ import annotations

from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import i32, i64


def flatten_indices(program: Program) -> Program:
    return replace(_Offsets(program).run(), flat=True)


class _Offsets(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if not isinstance(instr.target, Buffer):
            return super().instr(instr, args)
        b, strides = self.b, instr.target.strides
        is_wide = self.program.is_lockstep and any(index.dtype is i64 for index in args[: len(strides)])
        dtype = i64 if is_wide else strides[0].dtype if strides else i32
        offset: Value = const(dtype, 0)
        for index, stride in zip(args, strides, strict=False):
            offset = b.emit(ops.ADD, offset, b.emit(ops.MUL, b.cast(index, dtype), b.cast(stride, dtype)))
        return super().instr(instr, (offset, *args[len(strides) :]))
