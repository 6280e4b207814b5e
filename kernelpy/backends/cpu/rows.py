"""Runs a kernel that has no workgroups. A unit is one chunk of a row of the grid."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.analysis.effects import buffers
from kernelpy.backends.cpu.assembly import I64, Function, Operand
from kernelpy.backends.cpu.instruction_set import element
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.memory import Scratch
from kernelpy.backends.cpu.plan import Plan
from kernelpy.backends.cpu.vectoriser import Context, Vectoriser
from kernelpy.ir.nodes import Id, Space, position


class RowEmitter(Vectoriser):
    def __init__(self, f: Function, plan: Plan, context: Context, scratch: Scratch) -> None:
        super().__init__(f, plan, context)
        self.row_length = f.convert("zext", self.value(plan.program.grid[-1]).scalar, "i64")
        for array in buffers(plan.program.body, Space.LOCAL):
            self.memory.addresses[array] = scratch.reserve(plan.width * array.size * array.dtype.itemsize, array.name)

    def run_unit(self, indices: Sequence[Operand], *, masked: bool = True) -> None:
        f, dtype = self.f, self.plan.program.grid[0].dtype
        column = f.binary("mul nuw nsw", indices[-1], self.plan.width)
        for axis, index in enumerate([*indices[:-1], column]):
            id = position(Id.GLOBAL, axis, dtype, None)
            stride = int(index is column and not self.plan.is_scalar)
            self.values[id] = Lanes(None, f.convert("trunc nuw nsw", index, element(dtype)), stride)
        is_ragged = masked and not self.plan.is_scalar
        self.mask = self.lanes.leading_mask(f.binary("sub", self.row_length, column)) if is_ragged else None
        self.block(self.plan.program.body)

    def run_units(self, first: Operand, last: Operand, counts: Sequence[Operand]) -> None:
        """Within each row, the whole chunks run without a mask, and then the ragged one with."""
        f, per_row = self.f, counts[-1]
        end_row = f.binary("udiv", f.binary("add", last, f.binary("sub", per_row, 1)), per_row)
        with f.repeat(f.binary("udiv", first, per_row), end_row, "row") as row:
            outer, before = f.unravel(row, counts[:-1]), f.binary("mul", row, per_row)
            start = f.intrinsic("smax", f.binary("sub", first, before), I64.constant(0))
            stop = f.intrinsic("smin", f.binary("sub", last, before), per_row)
            whole = f.binary("udiv", self.row_length, self.plan.width)
            whole_stop = f.intrinsic("smin", stop, whole)
            with f.when(f.binary("icmp slt", start, whole_stop)), f.repeat(start, whole_stop, "chunk") as chunk:
                self.run_unit([*outer, chunk], masked=False)
            with f.when(f.binary("icmp slt", whole, stop)):
                self.run_unit([*outer, whole])
