"""Emits the threads of a kernel that has no workgroups, with the lanes where its schedule puts them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from kernelpy.analysis.effects import buffers, reference_counts, written_cells
from kernelpy.backends.cpu.assembly import I32, I64, Function, Operand, Type
from kernelpy.backends.cpu.instruction_set import constant, element, emit_op, emit_reduction
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.memory import Place
from kernelpy.backends.cpu.plan import Plan
from kernelpy.backends.cpu.scheduling.schedule import (
    ALONG_LANES,
    COPY_ROW,
    RARE,
    TAKE_TURNS,
    is_along_lanes,
    takes_turns,
)
from kernelpy.backends.cpu.vectoriser import Context, Vectoriser
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, Cell, Const, For, Id, If, Instr, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import bool_
from kernelpy.ir.updates import identity


class ThreadEmitter(Vectoriser):
    def __init__(self, f: Function, plan: Plan, context: Context) -> None:
        super().__init__(f, plan, context)
        self.context = context
        self.partial_totals: dict[Instr, Operand | None] = {}  # of a loop's reductions; None if it must keep its order
        for array in (*buffers(plan.program.body, Space.LOCAL), *buffers(plan.program.body, Space.SHARED)):
            if array not in context.addresses:
                copies = plan.width if plan.threads_are_lanes else 1
                context.addresses[array] = context.scratch.reserve(
                    copies * array.size * array.dtype.itemsize, array.name
                )

    @property
    def threads_at_once(self) -> int:
        return self.plan.width if self.plan.threads_are_lanes else 1

    def place(self, position: Sequence[Operand]) -> None:
        """Says where the next thread, or the first of a vector, is in the grid."""
        for id, index in zip(self.plan.program.positions(Id.GLOBAL), position, strict=True):
            first = self.f.convert("trunc nuw nsw", index, element(id.dtype))
            self.values[id] = Lanes(None, first, int(id.axis == self.plan.axis))

    def run_threads(self, position: Sequence[Operand], count: Operand | None = None) -> None:
        """Runs a whole vector of them, or no more than `count`."""
        self.place(position)
        self.mask = self.lanes.leading_mask(count) if count and self.plan.threads_are_lanes else None
        self.block(self.plan.program.body)

    def instr(self, instr: Instr) -> None:
        if instr in self.partial_totals:
            self.reduce(instr)
        elif instr.op is ops.PLACE:
            self.values[instr] = self.value(instr.args[0])
        elif instr.op is COPY_ROW:
            (here, first, stop), source = map(self.value, instr.args), instr.args[1]
            assert isinstance(source, Instr)
            self.memory.copy_row(Place(source.buffer, first), stop, Place(instr.buffer, here), self.mask)
        elif instr.op not in (ALONG_LANES, RARE, TAKE_TURNS):
            super().instr(instr)

    # Lanes along a loop

    def loop(self, loop: Breakable) -> None:
        if not isinstance(loop, For) or not is_along_lanes(loop):
            return super().loop(loop)
        f, width, dtype = self.f, self.plan.width, loop.index.dtype
        start, stop = self.value(loop.start).scalar, self.value(loop.stop).scalar
        reductions = [instr for instr in instructions(loop.body) if instr.op.effect is Effect.ATOMIC]
        with f.when(emit_op(f, ops.LT, (start, stop), dtype, bool_)):
            for instr in reductions:
                self.start_reduction(instr)
            count = f.convert("zext", f.binary("sub", stop, start), "i64")
            whole = f.binary("udiv", count, width)
            with f.when(f.binary("icmp ne", whole, 0)), f.repeat(I64.constant(0), whole, "vector") as vector:
                if loop in self.plan.long_loops:
                    self.budget.charge(self.work_per_iteration(loop))
                self.iterations(loop, start, f.binary("mul", vector, width), None)
            left = f.binary("urem", count, width)
            with f.when(f.binary("icmp ne", left, 0)):
                self.iterations(loop, start, f.binary("sub", count, left), self.lanes.leading_mask(left))
            for instr in reductions:
                self.finish_reduction(instr)

    def iterations(self, loop: For, start: Operand, done: Operand, mask: Operand | None) -> None:
        first = self.f.binary("add", start, self.f.convert("trunc", done, start.type.element))
        self.values[loop.index], self.mask = Lanes(None, first, 1), mask
        self.block(loop.body)
        self.mask = None

    def neutral(self, reduction: Instr) -> Operand:
        assert reduction.op.combine is not None
        return self.f.splat(constant(identity(reduction.op.combine, reduction.dtype)), self.plan.width)

    def combined(self, reduction: Instr, a: Operand, b: Operand) -> Operand:
        assert reduction.op.combine is not None
        return emit_op(self.f, reduction.op.combine, (a, b), reduction.dtype, reduction.dtype, reduction.fast)

    def start_reduction(self, instr: Instr) -> None:
        self.partial_totals[instr] = None
        if instr.fast or not (instr.dtype.is_float and instr.op.combine is ops.ADD):
            neutral = self.neutral(instr)
            slot = self.partial_totals[instr] = self.f.slot(neutral.type, instr.buffer.name)
            self.f.store(neutral, slot)

    def reduce(self, instr: Instr) -> None:
        f, terms = self.f, self.vector(instr.args[1])
        terms = f.select(self.mask, terms, self.neutral(instr)) if self.mask else terms
        if slot := self.partial_totals[instr]:
            f.store(self.combined(instr, f.load(terms.type, slot), terms), slot)
        else:
            self.add_to_total(instr, [f.extract(terms, I32.constant(lane)) for lane in range(self.plan.width)])

    def finish_reduction(self, instr: Instr) -> None:
        assert instr.op.combine is not None
        if slot := self.partial_totals.pop(instr):
            totals = self.f.load(Type(element(instr.dtype), self.plan.width), slot)
            self.add_to_total(instr, [emit_reduction(self.f, instr.op.combine, totals, instr.dtype)])

    def add_to_total(self, instr: Instr, terms: Sequence[Operand]) -> None:
        address = self.context.addresses[instr.buffer]
        total = self.f.load(terms[0].type, address)
        for term in terms:
            total = self.combined(instr, total, term)
        self.f.store(total, address)

    # Threads that take turns

    @cached_property
    def one_thread(self) -> Plan:
        return Plan(self.plan.program, self.plan.machine, None)

    def branch(self, branch: If) -> None:
        if not takes_turns(branch):
            return super().branch(branch)
        f, mentioned = self.f, reference_counts(branch.then)
        cells = [cell for cell in mentioned if isinstance(cell, Cell) and cell in self.cells]
        values = [x for x in mentioned if isinstance(x, Value) and x in self.values and not isinstance(x, Const)]
        alone, written = ThreadEmitter(f, self.one_thread, self.context), written_cells(branch.then)
        held = [f.load(self.cell_type(cell), self.cells[cell]) for cell in cells]
        inputs = [*(Lanes(x) if x.type.width else Lanes.uniform(x) for x in held), *map(self.value, values)]
        with self.lanes.each_lane(inputs, self.mask) as (lane, scalars):
            for cell, scalar in zip(cells, scalars, strict=False):
                alone.cells[cell] = f.slot(scalar.type, cell.name)
                f.store(scalar, alone.cells[cell])
            alone.values |= zip(values, map(Lanes.uniform, scalars[len(cells) :]), strict=True)
            alone.block(branch.then)
            for cell in (cell for cell in cells if cell in written):
                type = self.cell_type(cell)
                new = f.insert(f.load(type, self.cells[cell]), f.load(type.scalar, alone.cells[cell]), lane)
                f.store(new, self.cells[cell])
