"""Loops over the threads of a kernel that has no workgroups. A *row* is the threads along the innermost axis.

A unit is one vector's worth of a row. The interior of a row runs in whole vectors without masks, and its edges run the
general program, under a mask or one thread at a time. If the kernel may run a thread twice, the last vector of the
interior moves back to overlap the one before. With `bands`, a unit is that vector in each row of a band.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernelpy.backends.cpu.assembly import I64, Function, Operand
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.plan import Plan
from kernelpy.backends.cpu.scheduling.schedule import INTERIOR, Schedule, is_idempotent
from kernelpy.backends.cpu.threads import ThreadEmitter
from kernelpy.backends.cpu.vectoriser import Context
from kernelpy.ir.nodes import Instr


@dataclass(frozen=True)
class RowPlans:
    interior: Plan
    edges: Plan
    bounds: Plan | None = None
    band_bounds: Plan | None = None


class RowEmitter:
    def __init__(self, f: Function, schedule: Schedule, plans: RowPlans, context: Context) -> None:
        self.f, self.order, self.band = f, schedule.order, schedule.split and schedule.split.band
        self.interior = ThreadEmitter(f, plans.interior, context)
        self.edges = self.interior if plans.edges is plans.interior else ThreadEmitter(f, plans.edges, context.quiet())
        self.bounds, self.band_bounds = (
            ThreadEmitter(f, plan, context.quiet()) if plan else None for plan in (plans.bounds, plans.band_bounds)
        )
        self.grid = schedule.general.grid
        self.width = self.interior.threads_at_once
        self.is_exact = self.edges.threads_at_once == 1  # whether the interior may start and end anywhere
        self.may_overlap = self.is_exact and self.width > 1 and is_idempotent(schedule.general)
        length = self.interior.value(schedule.general.grid[self.order[-1]])
        self.position_type = length.scalar.type.element
        self.row_length = f.convert("zext", length.scalar, "i64")

    def run_unit(self, indices: Sequence[Operand]) -> None:
        column = self.f.binary("mul nuw nsw", indices[-1], self.width)
        self.edges.run_threads(self.position(indices[:-1], column), self.f.binary("sub", self.row_length, column))

    def run_units(self, first: Operand, last: Operand, counts: Sequence[Operand]) -> None:
        f, per_row = self.f, counts[-1]
        if len(counts) == 1:
            return self.run_row([], first, last)
        end_row = f.binary("udiv", f.binary("add", last, f.binary("sub", per_row, 1)), per_row)
        with f.repeat(f.binary("udiv", first, per_row), end_row, "row") as row:
            outer, before = f.unravel(row, counts[:-1]), f.binary("mul", row, per_row)
            start = f.intrinsic("smax", f.binary("sub", first, before), I64.constant(0))
            self.run_row(outer, start, f.intrinsic("smin", f.binary("sub", last, before), per_row))

    def run_row(self, outer: Sequence[Operand], first: Operand, last: Operand) -> None:
        """Runs these units of it."""
        f = self.f
        start, stop = (f.binary("mul nuw nsw", end, self.width) for end in (first, last))
        if self.bounds:
            run = self.run_band if self.band else self.run_split_row
            return run(outer, start, f.intrinsic("smin", stop, self.row_length))
        whole = f.binary("and", self.row_length, -self.width)
        with f.stepping(start, f.intrinsic("smin", stop, whole), self.width, "column") as column:
            self.interior.run_threads(self.position(outer, column))
        with f.when(f.binary("icmp slt", self.row_length, stop)):
            self.edges.run_threads(self.position(outer, whole), f.binary("sub", self.row_length, whole))

    def run_band(self, outer: Sequence[Operand], start: Operand, stop: Operand) -> None:
        """In three parts, of which the first and the last have no interior."""
        f, band, emitters = self.f, self.band, (self.interior, self.edges, self.bounds)
        assert band
        length = self.interior.value(self.grid[self.order[-2]]).scalar
        top = f.binary("mul nuw nsw", outer[-1], band.rows)
        bottom = f.intrinsic("smin", f.binary("add", top, band.rows), f.convert("zext", length, "i64"))
        low, high = self.find_interior(self.band_bounds, [*outer[:-1], top], top, bottom)
        high = f.intrinsic("smax", low, high)
        with f.repeat(I64.constant(0), I64.constant(3), "part") as part:
            is_first, is_inside = (f.binary("icmp eq", part, number) for number in (0, 1))
            begin = f.select(is_first, top, f.select(is_inside, low, high))
            end = f.select(is_first, low, f.select(is_inside, high, bottom))
            with f.when(f.binary("icmp slt", begin, end)):
                count = Lanes.uniform(f.convert("trunc", f.binary("sub", end, begin), length.type.element))
                for emitter in filter(None, emitters):
                    emitter.values[band.at_once] = count
                self.run_split_row([*outer[:-1], begin], start, stop, is_inside)

    def run_split_row(
        self, outer: Sequence[Operand], start: Operand, stop: Operand, has_interior: Operand | None = None
    ) -> None:
        f, width, zero = self.f, self.width, I64.constant(0)
        limit = f.select(has_interior, self.row_length, zero) if has_interior else self.row_length
        low, high = self.find_interior(self.bounds, outer, zero, limit)
        left = f.intrinsic("smin", f.intrinsic("smax", start, low), stop)
        if not self.is_exact:
            left = f.intrinsic("smin", f.binary("and", f.binary("add", left, width - 1), -width), stop)
        count = f.intrinsic("smax", f.binary("sub", f.intrinsic("smin", stop, high), left), I64.constant(0))
        whole = f.binary("and", count, -width)
        if self.may_overlap:
            whole = f.select(f.binary("icmp sle", f.binary("add", low, width), high), count, whole)
        right = f.binary("add", left, whole)
        # LLVM widens a narrow counter, and then needs no conversion for each access. Steps of 1 cannot overflow it.
        begin, end = (f.convert("trunc", x, self.position_type) if width == 1 else x for x in (left, right))
        with f.stepping(begin, end, width, "column") as column:
            if self.may_overlap:
                column = f.intrinsic("smin", column, f.binary("sub", high, width))
            self.interior.run_threads(self.position(outer, column))
        with f.repeat(I64.constant(0), I64.constant(2), "side") as side:
            is_left = f.binary("icmp eq", side, 0)
            begin, end = f.select(is_left, start, right), f.select(is_left, left, stop)
            with f.stepping(begin, end, self.edges.threads_at_once, "edge") as column:
                self.edges.run_threads(self.position(outer, column), f.binary("sub", end, column))

    def find_interior(
        self, bounds: ThreadEmitter | None, outer: Sequence[Operand], least: Operand, most: Operand
    ) -> tuple[Operand, Operand]:
        assert bounds
        *body, result = bounds.plan.program.body
        assert isinstance(result, Instr) and result.op is INTERIOR
        bounds.place(self.position(outer, I64.constant(0)))
        bounds.block(body)
        f, ends = self.f, (bounds.value(end).scalar for end in result.args)
        low, high = (f.intrinsic("smin", f.intrinsic("smax", end, least), most) for end in ends)
        return low, high

    def position(self, outer: Sequence[Operand], column: Operand) -> list[Operand]:
        """In the order of the grid's own axes."""
        firsts = dict(zip(self.order, (*outer, column), strict=True))
        return [firsts[axis] for axis in sorted(firsts)]
