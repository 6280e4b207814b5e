"""Runs a kernel whose workgroup is one vector, as after `passes.tiles.panels`. A unit is one workgroup."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from kernelpy.analysis.effects import buffers
from kernelpy.backends.cpu import amx
from kernelpy.backends.cpu.assembly import Function, Operand, Type
from kernelpy.backends.cpu.dot_instructions import emit_dot
from kernelpy.backends.cpu.instruction_set import element, emit_reduction, stored_element
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.plan import Plan
from kernelpy.backends.cpu.vectoriser import Context, Vectoriser
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, Const, Id, If, Instr, LaneOrder, Position, Space, Value, position
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import loops

_MANY_LOOPS = 64  # as a sorting network has; LLVM would take seconds to unroll them


class LockstepEmitter(Vectoriser):
    def __init__(self, f: Function, plan: Plan, context: Context) -> None:
        super().__init__(f, plan, context)
        for array in buffers(plan.program.body, Space.SHARED):
            self.memory.addresses[array] = context.scratch.reserve(array.size * array.dtype.itemsize, array.name)

    def run_unit(self, indices: Sequence[Operand]) -> None:
        program = self.plan.program
        dtype = program.grid[0].dtype
        for axis, index in enumerate(indices):
            self.values[position(Id.GLOBAL, axis, dtype, None)] = Lanes.uniform(
                self.f.convert("trunc", index, element(dtype))
            )
        lane = position(Id.LOCAL, len(indices), dtype, program.workgroup)
        self.values[lane] = Lanes(None, Type(element(dtype)).constant(0), stride=1)
        with self.f.not_unrolled() if len(loops(program.body)) > _MANY_LOOPS else nullcontext():
            self.block(program.body)

    def branch(self, branch: If) -> None:
        """Under `if lane < constant`, accesses use a narrower vector instead of a mask."""
        test = branch.condition
        if isinstance(test, Instr) and test.op is ops.LT and self.mask is None and not branch.otherwise:
            lane, count = test.args
            if isinstance(lane, Position) and lane.id is Id.LOCAL and isinstance(count, Const) and count.value > 0:
                self.mask = self.memory.first_lanes(count.value)
                self.block(branch.then)
                self.mask = None
                return
        super().branch(branch)

    def loop(self, loop: Breakable) -> None:
        """One that waits for memory is slower if it is unrolled."""
        is_streaming = any(isinstance(each, Instr) and each.op is ops.PREFETCH for each in loop.body)
        with self.f.not_unrolled() if is_streaming else nullcontext():
            super().loop(loop)

    def instr(self, instr: Instr) -> None:
        if isinstance(instr.target, LaneOrder):
            a, b = map(self.vector, instr.args)
            self.values[instr] = Lanes(self.f.shuffle(a, instr.target.lanes, b))
        elif instr.op in ops.DOTS:
            self.values[instr] = Lanes(emit_dot(self.f, self.plan.machine, instr.op, [*map(self.vector, instr.args)]))
        elif instr.op is ops.PLACE:
            self.values[instr] = self.value(instr.args[0])
        elif instr.op is ops.PREFETCH:
            (place,) = instr.args
            assert isinstance(place, Instr)
            self.memory.prefetch(place.buffer, self.value(place))
        elif instr.op in ops.BLOCK_DOTS:
            amx.emit_block_dot(self.f, instr, self.scalar_or_address)
        elif instr.op is ops.LOAD_WORD:
            self.values[instr] = self.memory.load_words(instr.buffer, self.value(instr.args[0]), self.mask)
        elif instr.op.effect is Effect.COLLECTIVE:
            assert instr.op.combine is not None
            total = emit_reduction(self.f, instr.op.combine, self.vector(instr.args[0]), instr.dtype)
            self.values[instr] = Lanes.uniform(total)
        else:
            super().instr(instr)

    def scalar_or_address(self, value: Value) -> Operand:
        scalar = self.value(value).scalar
        if isinstance(value, Instr) and value.op is ops.PLACE:
            return self.f.offset(self.memory.addresses[value.buffer], Type(stored_element(value.dtype)), scalar)
        return scalar
