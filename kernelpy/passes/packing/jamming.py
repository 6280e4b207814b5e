"""Emits one GPU thread that does the work of several neighbours, its *lanes*.

In `for j in range(t, n, 256)` the lanes share the iterations that all of them have, and then each finishes its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelpy.analysis.effects import (
    definitions,
    reference_counts,
    written_cells,
)
from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import (
    Block,
    Cell,
    Const,
    For,
    If,
    Instr,
    Program,
    Value,
    const,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import operands, walk
from kernelpy.ir.types import bool_, i32
from kernelpy.passes.collectives import thread_number
from kernelpy.passes.normalise_loops import emit_trip_count, remaining_iterations
from kernelpy.passes.packing.neighbours import Neighbours
from kernelpy.passes.packing.plans import Plan, Planner, bounds_of
from kernelpy.passes.packing.registers import Guard, can_guard_once, emit_packed, iterations_that_fit


class Jam:
    def __init__(self, neighbours: Neighbours, planner: Planner, warp_size: int) -> None:
        self.program = program = neighbours.program
        self.neighbours, self.steps, self.planner, self.warp_size = neighbours, neighbours.steps, planner, warp_size
        self.count = count = planner.lanes
        self.references = reference_counts(program.body)
        for plan in filter(None, map(planner.plan, neighbours.runs(program.body))):  # guards use values too
            bounds = (*plan.bounds, *(bound for row in plan.optional for bound in bounds_of(row, count)))
            self.references.update(value for bound in bounds for value in (bound.base, bound.length))
        self.b = Builder()
        self.lanes = [Rewriter(program, self.b) for _ in range(count)]
        for (number, lane), position in itertools.product(enumerate(self.lanes), neighbours.positions):
            lane.values[position] = self.b.emit(ops.ADD, position, number)

    def run(self) -> Program:
        program, b = self.program, self.b
        if program.workgroup:
            self.block(program.body)
            return replace(program, body=b.block)
        # The grid may end among the lanes.
        position, length = self.neighbours.positions[0], program.grid[-1]
        exists = Instr(bool_, ops.LT, (position, length))
        is_whole = b.emit(ops.LT, position, b.emit(ops.SUB, length, self.count - 1))
        ragged: Block = [exists, If(exists, program.body)]
        if plan := self.plan(program.body):
            self.guarded(program.body, plan, ragged, is_whole)
        else:
            with b.when(is_whole) as branch:
                self.block(program.body)
            with b.inside(branch.otherwise):
                self.one_by_one(ragged)
        return replace(program, body=b.block)

    def plan(self, run: Block) -> Plan | None:
        """None unless it is one run, with rows."""
        is_a_run = list(self.neighbours.pieces(run)) == [run]
        return self.planner.plan(run) if is_a_run else None

    def block(self, block: Block) -> None:
        for piece in self.neighbours.pieces(block):
            if isinstance(piece, list):
                if plan := self.plan(piece):
                    self.run_with_results(piece, plan)
                else:
                    self.in_step(piece)
                continue
            self.b.where = piece.where or self.b.where
            if isinstance(piece, For):
                self.loop(piece)
            elif isinstance(piece, If):
                self.branch(piece)
            elif isinstance(piece, Instr) and piece.op is ops.SUBGROUP_SHUFFLE:
                self.shuffle(piece)
            else:
                self.lanes[0].statement(piece)

    def in_step(self, run: Block) -> None:
        first, *others = self.lanes
        for statement in run:
            first.statement(statement)
            is_read = isinstance(statement, Instr) and statement.op.effect in (Effect.NONE, Effect.LOAD)
            for lane in others:
                if is_read and isinstance(statement, Instr) and self.steps.of(statement) == 0:
                    lane.values[statement] = first.values[statement]
                else:
                    lane.statement(statement)

    def run_with_results(self, run: Block, plan: Plan) -> None:
        """What the run defines for later statements must leave its branches in cells."""
        inside = reference_counts(run)
        results = [each for each in definitions(run) if self.references[each] > inside[each]]
        cells = {each: each if isinstance(each, Cell) else Cell(each.dtype, each.name) for each in results}
        for lane, cell in itertools.product(self.lanes, cells.values()):
            lane.cells[cell] = self.b.declare(cell.name, const(cell.dtype, 0))
        body: Block = [
            replace(s, op=ops.WRITE) if isinstance(s, Instr) and s.op is ops.DECLARE and s.cell in cells else s
            for s in run
        ]
        writes = Builder()
        values = [each for each in results if isinstance(each, Value)]
        for value in values:
            writes.write(cells[value], value)
        self.guarded(body + writes.block, plan, body + writes.block, const(bool_, True))
        for value in values:
            reads = [self.b.read(lane.cells[cells[value]]) for lane in self.lanes]
            for lane, read in zip(self.lanes, reads, strict=True):
                lane.values[value] = reads[0] if self.steps.of(value) == 0 else read

    def guarded(self, run: Block, plan: Plan, otherwise: Block, condition: Value) -> None:
        guard = Guard(self.lanes[0], plan)
        with self.b.when(self.b.all_of([condition, guard.holds()])) as branch:
            emit_packed(run, guard, self.lanes, self.steps)
        with self.b.inside(branch.otherwise):
            self.one_by_one(otherwise)

    def one_by_one(self, block: Block, given: Mapping[Value, Value] = {}) -> None:
        """Runs the lanes in a loop, which is slow and short. `given` has values that are new, and the same for all."""
        b, statements = self.b, list(walk(block))
        own = {s.index if isinstance(s, For) else s for s in statements}
        own_cells = {s.cell for s in statements if isinstance(s, Instr) and s.op is ops.DECLARE}
        inputs = dict.fromkeys(value for s in statements for value in operands(s) if value not in own)
        used = (s.target for s in statements if isinstance(s, Instr))
        cells = dict.fromkeys(cell for cell in used if isinstance(cell, Cell) and cell not in own_cells)
        with b.counting(const(i32, self.count), "lane") as loop:
            is_lane = [b.emit(ops.EQ, loop.index, number) for number in range(self.count)]

            def chosen(options: Sequence[Value]) -> Value:
                result = options[0]
                for test, option in zip(is_lane[1:], options[1:], strict=True):
                    result = b.emit(ops.SELECT, test, option, result)
                return result

            copy = Rewriter(self.program, b)
            for value in inputs:
                first, step = self.lanes[0].value(value), self.steps.of(value)
                if value in given or step == 0:
                    copy.values[value] = given.get(value, first)
                elif step == 1:
                    copy.values[value] = b.emit(ops.ADD, first, b.cast(loop.index, value.dtype))
                else:
                    copy.values[value] = chosen([lane.value(value) for lane in self.lanes])
            for cell in cells:
                copy.cells[cell] = b.declare(cell.name, chosen([b.read(lane.cells[cell]) for lane in self.lanes]))
            copy.block(block)
            written = written_cells(block)
            for cell in filter(written.__contains__, cells):
                for test, lane in zip(is_lane, self.lanes, strict=True):
                    old = b.read(lane.cells[cell])
                    b.write(lane.cells[cell], b.emit(ops.SELECT, test, b.read(copy.cells[cell]), old))

    def branch(self, old: If) -> None:
        b, (first, *others) = self.b, (lane.value(old.condition) for lane in self.lanes)
        is_divergent = old in self.neighbours.divergence
        with b.when(b.all_of([b.emit(ops.EQ, first, other) for other in others if is_divergent])) as agreement:
            with b.when(first) as new:
                self.block(old.then)
            with b.inside(new.otherwise):
                self.block(old.otherwise)
        if is_divergent:
            with b.inside(agreement.otherwise):
                self.one_by_one([old])

    def loop(self, old: For) -> None:
        steps = Steps.across_iterations(old, self.neighbours.constant_arrays)
        # Bounds that are tested ahead of the loop leave its loads free to overlap.
        plan = self.plan(old.body)
        if plan and (plan.is_speculative or not can_guard_once(plan, old, steps)):
            plan = None
        rises = isinstance(old.step, Const) and old.step.value > 0 and old.index.dtype.bits >= 32
        if old in self.neighbours.divergence or (plan and rises):
            return self.split_loop(old, plan, steps)
        new = self.lanes[0].open_region(old)
        for lane in self.lanes:
            lane.values[old.index] = self.lanes[0].value(old.index)
        with self.b.inside(new.body):
            self.block(old.body)

    def split_loop(self, old: For, plan: Plan | None, steps: Steps) -> None:
        """Emits the iterations that all the lanes have, and for which any plan holds; and then the rest."""
        b, first = self.b, self.lanes[0]
        starts, stop, step = (
            [lane.value(old.start) for lane in self.lanes],
            first.value(old.stop),
            first.value(old.step),
        )
        most = emit_trip_count(b, starts[0], stop, step)
        wraps = b.emit(ops.LT, starts[-1], starts[0])
        shared = b.emit(ops.SELECT, wraps, 0, emit_trip_count(b, starts[-1], stop, step))
        if plan:
            first.values[old.index] = starts[0]
            shared = iterations_that_fit(first, plan, steps, step, shared)
        with b.counting(shared, "iteration") as loop:
            distance = b.emit(ops.MUL, b.cast(loop.index, step.dtype), step)
            index = b.emit(ops.ADD, starts[0], distance)
            for number, lane in enumerate(self.lanes):
                lane.values[old.index] = b.emit(ops.ADD, index, number * (self.steps.of(old.start) or 0))
            if plan:
                emit_packed(old.body, Guard(first, plan), self.lanes, self.steps)
            else:
                self.block(old.body)
        done = Value(shared.dtype)
        with b.when(b.emit(ops.OR, b.emit(ops.LT, shared, most), wraps)):
            self.one_by_one(remaining_iterations(self.program, old, done), {done: shared})

    def shuffle(self, old: Instr) -> None:
        b, count, butterfly = self.b, self.count, self.neighbours.butterfly(old)
        assert butterfly
        mask, threads_in_a_warp = butterfly[1] % self.warp_size, max(self.warp_size // count, 1)
        thread = b.emit(ops.FLOORDIV, thread_number(b, self.program), count)
        within = b.emit(ops.FLOORDIV, b.emit(ops.MOD, self.lanes[0].value(old.args[1]), self.warp_size), count)
        source = b.emit(ops.OR, b.emit(ops.AND, thread, -threads_in_a_warp), within)
        sent = [lane.value(old.args[0]) for lane in self.lanes]
        for number, lane in enumerate(self.lanes):
            lane.values[old] = b.emit(ops.SUBGROUP_SHUFFLE, sent[number ^ mask % count], source, dtype=old.dtype)
