"""Builds group sums, extrema and scans from shared memory and barriers, in a fixed order."""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Id, Instr, Program, Space, Value, const, fixed_buffer, position
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import DType, i32


def lower_collectives(program: Program) -> Program:
    return _Collectives(program).run() if program.workgroup else program


class _Collectives(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.threads = math.prod(program.workgroup or ())
        self.steps = [1 << power for power in range((self.threads - 1).bit_length())]
        self.scratch: dict[DType, Buffer] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.effect is not Effect.COLLECTIVE or instr.op.combine is None:
            return super().instr(instr, args)
        if instr.dtype not in self.scratch:
            self.scratch[instr.dtype] = fixed_buffer(instr.dtype, "partial", Space.SHARED, [self.threads], i32)
        lower = self.scan if instr.op is ops.GROUP_SCAN else self.reduce
        return lower(instr.op.combine, args[0], self.scratch[instr.dtype], self.thread())

    def thread(self) -> Value:
        b, workgroup = self.b, self.program.workgroup
        thread: Value = const(i32, 0)
        for axis, size in enumerate(workgroup or ()):
            local = b.cast(position(Id.LOCAL, axis, self.program.grid[0].dtype, workgroup), i32)
            thread = b.emit(ops.ADD, b.emit(ops.MUL, thread, size), local)
        return thread

    def reduce(self, combine: Op, value: Value, scratch: Buffer, thread: Value) -> Value:
        b = self.b
        b.emit(ops.STORE, thread, value, target=scratch)
        b.emit(ops.BARRIER)
        for step in reversed(self.steps):
            with b.when(b.emit(ops.LT, thread, min(step, self.threads - step))):
                pair = [b.emit(ops.LOAD, index, target=scratch) for index in (thread, b.emit(ops.ADD, thread, step))]
                b.emit(ops.STORE, thread, b.emit(combine, *pair), target=scratch)
            b.emit(ops.BARRIER)
        total = b.emit(ops.LOAD, const(i32, 0), target=scratch)
        b.emit(ops.BARRIER)
        return total

    def scan(self, combine: Op, value: Value, scratch: Buffer, thread: Value) -> Value:
        b = self.b
        total = b.declare("prefix", value)
        with b.counting(const(i32, len(self.steps)), "round") as loop:
            step = b.emit(ops.SHL_WRAPPING, 1, loop.index)
            b.emit(ops.STORE, thread, b.read(total), target=scratch)
            b.emit(ops.BARRIER)
            with b.when(b.emit(ops.LE, step, thread)):
                earlier = b.emit(ops.LOAD, b.emit(ops.SUB, thread, step), target=scratch)
                b.write(total, b.emit(combine, earlier, b.read(total)))
            b.emit(ops.BARRIER)
        return b.read(total)
