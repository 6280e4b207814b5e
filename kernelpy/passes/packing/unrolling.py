"""Unrolls a loop in which a thread walks along its own row, so that one pack serves several iterations.

    for k in range(n): s += x[i, k]   ->   for k in range(0, n - 3, 4): p = load_pack(x, i, k); s += p[0]; s += p[1]...
                                           then the remaining iterations, as they were written

Neighbouring threads are a row apart there, so each access costs a warp as many transactions as it has threads.
"""

from __future__ import annotations

from kernelpy.analysis.alignment import Alignment
from kernelpy.analysis.effects import (
    accesses_by_buffer,
    has_effect,
    has_exits,
    read_only_arrays,
    trip_count,
    written_arrays,
)
from kernelpy.analysis.steps import Steps
from kernelpy.analysis.uniformity import within_workgroup
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, For, Program, is_const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, loops
from kernelpy.ir.types import PACK_BYTES
from kernelpy.passes.normalise_loops import emit_trip_count, remaining_iterations
from kernelpy.passes.packing.plans import Plan, Planner
from kernelpy.passes.packing.registers import Guard, can_guard_once, emit_packed, iterations_that_fit
from kernelpy.passes.packing.rows import Rows, element_bytes
from kernelpy.passes.target import Target

_MAX_COST = 600  # of the unrolled body


def unroll_row_loops(program: Program, target: Target) -> Program:
    return _Unroll(program, target).run() if program.coarsening == 1 and loops(program.body) else program


class _Unroll(Rewriter):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self.divergence, self.alignment = within_workgroup(program), Alignment(program)
        self.constant_arrays = read_only_arrays(program)
        excluded = [] if target.mixes_access_widths else written_arrays(program.body)
        arrays = (array for array in accesses_by_buffer(program.body) if array not in excluded)
        self.widths = {array: PACK_BYTES // element_bytes(array) for array in arrays}

    def region(self, old: Breakable) -> None:
        if not isinstance(old, For) or not _is_plain(old):
            return super().region(old)
        steps = Steps.across_iterations(old, self.constant_arrays)
        plan = self.plan(old, steps)
        if plan is None or not can_guard_once(plan, old, steps):
            return super().region(old)
        b, start, count = self.b, self.value(old.start), plan.lanes
        self.values[old.index] = start
        most = b.emit(ops.QUOT, emit_trip_count(b, start, self.value(old.stop), old.step), count)
        packs = iterations_that_fit(self, plan, steps, b.emit(ops.MUL, old.step, count), most)
        with b.counting(packs, "pack") as loop:
            index = b.emit(ops.ADD, start, b.emit(ops.MUL, b.cast(loop.index, start.dtype), count))
            lanes = [Rewriter(self.program, b) for _ in range(count)]
            for number, lane in enumerate(lanes):
                lane.values, lane.cells = self.values | {old.index: b.emit(ops.ADD, index, number)}, self.cells
            emit_packed(old.body, Guard(lanes[0], plan), lanes, steps)
        rest = Rewriter(self.program, b)
        rest.values, rest.cells = self.values, self.cells
        rest.block(remaining_iterations(self.program, old, b.emit(ops.MUL, packs, count)))

    def plan(self, loop: For, steps: Steps) -> Plan | None:
        rows = Rows(steps, self.constant_arrays)
        found = {access: place.row for access, place in rows.find(loop.body).items() if access.target in self.widths}
        # Where all the threads read one element, the hardware broadcasts it.
        apart = [row for access, row in found.items() if any(index in self.divergence for index in access.indices)]
        count = max((row.lanes_in_a_pack for row in apart), default=1)
        cost = count * sum(instr.op.cost for instr in instructions(loop.body))
        if count == 1 or cost > _MAX_COST or (trip_count(loop) or count) < count:
            return None
        narrow = {row.buffer for row in found.values() if row.lanes_in_a_pack > count}
        widths = {array: width for array, width in self.widths.items() if array not in narrow}
        alignment = Alignment(self.program, {loop.index: min(self.alignment.of(loop.start), count)})
        return Planner(rows, count, alignment, widths, are_threads=False).plan(loop.body)


def _is_plain(loop: For) -> bool:
    is_innermost = not loops(loop.body) and not has_exits(loop) and not has_effect(loop.body, Effect.COLLECTIVE)
    return is_innermost and is_const(loop.step, 1) and loop.index.dtype.bits >= 32
