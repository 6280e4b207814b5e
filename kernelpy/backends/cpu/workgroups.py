"""Runs a workgroup on one system thread, by splitting the kernel at its barriers.

The code between two barriers is a *phase*, and runs for each chunk of the workgroup in turn:

    a = f(); barrier(); g(a)   ->   for chunk: row[chunk] = f()      for chunk: g(row[chunk])

A value that is live across a barrier is spilled to a row with a slot for each chunk. Branches and loops that hold a
barrier are uniform, and stay outside the phases as scalar code.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence

from kernelpy.analysis.effects import buffers, definitions, exited_regions, reference_counts, written_cells
from kernelpy.analysis.uniformity import within_workgroup
from kernelpy.backends.cpu.assembly import I8, I32, Function, Operand, Type
from kernelpy.backends.cpu.instruction_set import element
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.plan import Plan
from kernelpy.backends.cpu.subgroups import EXCHANGES
from kernelpy.backends.cpu.vectoriser import Context, Vectoriser
from kernelpy.ir.nodes import Block, Breakable, Cell, Id, Instr, Space, Statement, Value, position
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions


class WorkgroupEmitter(Vectoriser):
    def __init__(self, f: Function, plan: Plan, context: Context) -> None:
        super().__init__(f, plan, context)
        assert plan.program.workgroup is not None
        self.workgroup = plan.program.workgroup
        self.scratch = scratch = context.scratch
        self.per_thread = within_workgroup(plan.program)
        self.reference_counts = reference_counts(plan.program.body)
        self.chunks_along = (*self.workgroup[:-1], -(-self.workgroup[-1] // plan.width))
        self.chunks = math.prod(self.chunks_along)
        self.group: Sequence[Operand] = ()
        self.in_phase = False
        self.available: Container[Value | Cell] = ()  # what the phase computes or has reloaded
        self.rows: dict[Value | Cell, list[tuple[Type, Operand] | None]] = {}
        self.local_rows = {
            array: scratch.reserve(self.chunks * plan.width * array.size * array.dtype.itemsize, array.name)
            for array in buffers(plan.program.body, Space.LOCAL)
        }
        for array in buffers(plan.program.body, Space.SHARED):
            self.memory.addresses[array] = scratch.reserve(array.size * array.dtype.itemsize, array.name)

    def run_unit(self, indices: Sequence[Operand]) -> None:
        self.group = [self.f.convert("trunc", index, element(self.plan.program.grid[0].dtype)) for index in indices]
        for axis, index in enumerate(self.group):
            self.values[self.position(Id.GROUP, axis)] = Lanes.uniform(index)
            if self.workgroup[axis] == 1:  # the threads agree on these, so code outside any phase may use them
                self.values[self.position(Id.LOCAL, axis)] = Lanes.uniform(index.type.constant(0))
                self.values[self.position(Id.GLOBAL, axis)] = Lanes.uniform(index)
        self.block(self.plan.program.body)

    def position(self, id: Id, axis: int) -> Value:
        return position(id, axis, self.plan.program.grid[0].dtype, self.workgroup)

    def block(self, block: Block) -> None:
        if self.in_phase:
            return super().block(block)
        for part in self.parts(block):
            for is_shared, statements in itertools.groupby(part, _involves_whole_group):
                if is_shared:
                    super().block([statement for statement in statements if not isinstance(statement, Instr)])
                else:
                    self.phase(list(statements))

    def phase(self, block: Block) -> None:
        f, mentioned = self.f, reference_counts(block)
        made, written = set(definitions(block)), written_cells(block)
        live_in = [thing for thing in mentioned if thing not in made and thing in self.rows]
        live_out = [t for t in mentioned if t in self.rows and t in written] + [
            thing for thing in mentioned if thing in made and mentioned[thing] < self.reference_counts[thing]
        ]
        # Every chunk changes a cell that the threads agree on in the same way, from the same start.
        uniform_cells = [
            cell for cell in mentioned if cell in written and cell in self.cells and cell not in self.per_thread
        ]
        starts = {
            cell: f.load(self.cell_type(cell), self.cells[cell]) for cell in uniform_cells if isinstance(cell, Cell)
        }

        with f.repeat(I32.constant(0), I32.constant(self.chunks), "chunk") as chunk:
            self.enter_chunk(chunk)
            for cell, start in starts.items():
                f.store(start, self.cells[cell])
            for thing in live_in:
                self.reload(thing, chunk)
            self.in_phase, self.available = True, mentioned
            super().block(block)
            self.in_phase = False
            for thing in live_out:
                if thing in self.per_thread:
                    self.spill(thing, chunk)
        self.mask = None

    def work_per_iteration(self, loop: Breakable) -> int:
        return super().work_per_iteration(loop) * (1 if self.in_phase else self.chunks)

    def needed_before(self, check: Instr) -> list[Instr]:
        return [value for value in super().needed_before(check) if value in self.available]

    def enter_chunk(self, chunk: Operand) -> None:
        f, width = self.f, self.plan.width
        for array, row in self.local_rows.items():
            offset = f.binary("mul", f.convert("zext", chunk, "i64"), width * array.size * array.dtype.itemsize)
            self.memory.addresses[array] = f.offset(row, I8, offset)
        for axis, index in enumerate(f.unravel(chunk, [I32.constant(count) for count in self.chunks_along])):
            size, is_last = self.workgroup[axis], axis == len(self.workgroup) - 1
            if size == 1:
                continue
            local = f.binary("mul nuw nsw", index, width) if is_last else index
            if is_last and size % width:
                self.mask = self.lanes.leading_mask(f.binary("sub", I32.constant(size), local))
            group, stride = self.group[axis], int(is_last)
            local = f.convert("zext", local, group.type.element)
            self.values[self.position(Id.LOCAL, axis)] = Lanes(None, local, stride)
            first = f.binary("add nuw nsw", f.binary("mul nuw nsw", group, size), local)
            self.values[self.position(Id.GLOBAL, axis)] = Lanes(None, first, stride)

    def spill(self, thing: Value | Cell, chunk: Operand) -> None:
        f = self.f
        if isinstance(thing, Cell):
            parts: list[Operand | None] = [f.load(self.cell_type(thing), self.cells[thing])]
        else:
            parts = [self.values[thing].vector, self.values[thing].base, self.values[thing].guard]
        if thing not in self.rows:
            self.rows[thing] = [part and (part.type, self.reserve_row(part.type, thing.name)) for part in parts]
        for part, row in zip(parts, self.rows[thing], strict=True):
            if part and row:
                f.store(part, f.offset(row[1], part.type, chunk))

    def reserve_row(self, type: Type, name: str) -> Operand:
        return self.scratch.reserve(self.chunks * max(1, type.width) * type.element_bytes, name)

    def reload(self, thing: Value | Cell, chunk: Operand) -> None:
        f = self.f
        parts = [row and f.load(row[0], f.offset(row[1], row[0], chunk)) for row in self.rows[thing]]
        if isinstance(thing, Cell):
            assert parts[0] is not None
            f.store(parts[0], self.cells[thing])
            self.whole_mask[thing] = self.mask
        else:
            self.values[thing] = Lanes(parts[0], parts[1], self.values[thing].stride, parts[2])


def _involves_whole_group(statement: Statement) -> bool:
    waits = any(
        instr.op.effect is Effect.COLLECTIVE and instr.op not in EXCHANGES for instr in instructions([statement])
    )
    return waits or bool(exited_regions(statement))
