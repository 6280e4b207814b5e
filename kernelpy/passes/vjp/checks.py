"""Checks the accesses that are left in a backward program, and gives each array a single buffer again."""

from __future__ import annotations

from functools import partial

from kernelpy.analysis.effects import use_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Message, Program, Value
from kernelpy.ir.ops import Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access


def check_indices(program: Program) -> Program:
    """It also skips the atomics that add 0."""
    return _Check(program).run()


class _Check(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.arrays = {array.slot: array for array in program.arrays}
        self.uses = use_counts(program.body)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, buffer = self.b, instr.target
        if not isinstance(buffer, Buffer):
            return super().instr(instr, args)
        holes = ", ".join("{}" for _ in buffer.shape) + "," * (len(buffer.shape) == 1)
        for axis, offset in _indices(instr, args).items():
            index = offset.args[0] if isinstance(offset, Instr) and offset.op is ops.WRAP else offset
            text = f"index {{}} is out of range for axis {axis} of {buffer.name}, whose shape is ({holes})"
            is_inside = b.emit(ops.IN_RANGE, offset, b.cast(buffer.shape[axis], offset.dtype))
            b.emit(ops.CHECK, is_inside, index, *buffer.shape, target=Message(text, IndexError))
        access = partial(b.instruction, instr.op, args, instr.dtype, self.arrays.get(buffer.slot, buffer))
        is_addition = instr.op in (ops.ATOMIC_ADD, ops.ATOMIC_ADD_PARTIAL) and instr.dtype.is_float
        if not is_addition or instr.shape or self.uses[instr]:
            return access()
        with b.when(b.emit(ops.NE, args[-1], 0)):
            return access()


def _indices(access: Instr, args: tuple[Value, ...]) -> dict[int, Value]:
    """By axis. A tile stops at the edges of the axes that it lies along."""
    if access.op.rule is not Rule.TILE:
        return dict(enumerate(args[: len(access.buffer.shape)]))
    fields = Access.of(args)
    along = {side.axis for side in fields.sides}
    return {axis: index for axis, index in enumerate(fields.corner) if axis not in along}
