"""Emits a run for several lanes at once, with its rows in registers.

    if every lane's elements are in range: load the packs; run each lane on registers; store the packs

The caller adds the `else`, which runs the lanes as they were written, so that edges and errors behave as before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, For, Instr, Statement, Value, const
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.types import bool_, i32, pack
from kernelpy.passes.packing.plans import Bound, Plan, bounds_of
from kernelpy.passes.packing.rows import Row, parts_of, shape_of


class Guard(Hoister):
    """Computes the first lane's indices ahead of a run, and the conditions on which it may use packs."""

    def __init__(self, first: Rewriter, plan: Plan) -> None:
        super().__init__(first.program, first.b, plan.movable)
        # The lane may remember the values of an earlier copy of the run.
        self.values, self.plan = {old: new for old, new in first.values.items() if old not in plan.movable}, plan

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.LOAD:
            return super().instr(instr, args)
        # If it is out of range, the run skips it or fails its check.
        b, result = self.b, self.b.declare(instr.name, const(instr.dtype, 0))
        with b.when(b.all_of([b.emit(ops.IN_RANGE, *pair) for pair in zip(args, instr.buffer.shape, strict=True)])):
            b.write(result, super().instr(instr, args))
        return b.read(result)

    def holds(self) -> Value:
        return self.b.all_of([self.test(self.plan.bounds), *map(self._are_apart, self.plan.apart)])

    def test(self, bounds: Sequence[Bound]) -> Value:
        b, conditions = self.b, []
        for bound in bounds:
            if bound.is_index:
                conditions.append(b.emit(ops.LE, 0, self.first(bound)))
            conditions.append(b.emit(ops.LT, self.first(bound), self._limit(bound)))
        return b.all_of(conditions)

    def room(self, bound: Bound) -> Value:
        """How much the number may grow, if the bound holds now."""
        room = self.b.emit(ops.SUB, self.b.emit(ops.SUB, self._limit(bound), 1), self.first(bound))
        return self.b.cast(room, room.dtype.unsigned)

    def first(self, bound: Bound | Row) -> Value:
        return self.b.emit(ops.ADD if bound.start >= 0 else ops.SUB, self.value(bound.base), abs(bound.start))

    def _limit(self, bound: Bound) -> Value:
        length, spare = self.value(bound.length), bound.span - 1
        return self.b.emit(ops.SUB, self.b.emit(ops.MAX, length, length.dtype.min + spare), spare)

    def _are_apart(self, rows: tuple[Row, Row]) -> Value:
        b = self.b
        result: Value = const(bool_, False)
        for low, high in (rows, rows[::-1]):
            distance = b.emit(ops.SUB, self.first(high), self.first(low))
            result = b.emit(ops.OR, result, b.emit(ops.LE, low.step * self.plan.lanes, distance))
        for pair in zip(rows[0].outer, rows[1].outer, strict=True):
            result = b.emit(ops.OR, result, b.emit(ops.NE, *map(self.value, pair)))
        return result


def can_guard_once(plan: Plan, loop: For, steps: Steps) -> bool:
    """Whether the indices only grow, and steadily, as the loop runs. `steps` is across its iterations."""
    rates = [steps.of(bound.base) for bound in plan.bounds]
    lengths = {steps.of(bound.length) for bound in plan.bounds}
    if lengths != {0} or any(rate is None or not 0 <= rate <= loop.index.dtype.max for rate in rates):
        return False
    pairs = (pair for a, b in plan.apart for pair in zip((*a.outer, a.base), (*b.outer, b.base), strict=True))
    return all(steps.of(x) == steps.of(y) for x, y in pairs)


def iterations_that_fit(first: Rewriter, plan: Plan, steps: Steps, stride: Value, most: Value) -> Value:
    """Of at most `most`, when the loop's index starts as `first` has it and grows by a positive `stride`."""
    b, guard = first.b, Guard(first, plan)
    holds, unsigned = guard.holds(), most.dtype
    for bound in plan.bounds:
        if rate := steps.of(bound.base):
            room = b.emit(ops.QUOT, b.cast(guard.room(bound), unsigned), rate)
            most = b.emit(ops.MIN, most, b.emit(ops.ADD, b.emit(ops.QUOT, room, b.cast(stride, unsigned)), 1))
    return b.emit(ops.SELECT, holds, most, 0)


def emit_packed(run: Block, guard: Guard, lanes: Sequence[Rewriter], steps: Steps) -> None:
    """The guard must hold. The lanes do not learn the values that the run defines."""
    plan = guard.plan
    loaded, stored = ({plan.places[x].row for x in plan.places if x.op is op} for op in (ops.LOAD, ops.STORE))
    rows = {row: _Registers(row, guard, row in loaded) for row in plan.widths}
    shared = {x: new for x, new in guard.values.items() if x in plan.movable and steps.of(x) == 0}
    shared |= dict.fromkeys(plan.settled, const(bool_, True))
    for number, lane in enumerate(lanes):
        elements = {access: rows[row].of_lane(number)[offset] for access, (row, offset) in plan.places.items()}
        _Lane(lane, shared, elements).block(run)
    for row, registers in rows.items():
        if row in stored:
            registers.store()


@dataclass
class _Element:
    value: Cell
    is_written: Cell


class _Registers:
    """The elements of one row, or their parts if they are complex."""

    def __init__(self, row: Row, guard: Guard, is_loaded: bool) -> None:
        b, plan = guard.b, guard.plan
        self.b, self.buffer, self.parts, self.is_optional = b, row.buffer, parts_of(row.buffer), row in plan.optional
        self.width, self.per_lane = plan.widths[row] * self.parts, row.step * self.parts
        self.outer, self.first = [*map(guard.value, row.outer)], guard.first(row)
        misalignment = b.emit(ops.AND, self.first, 0 if row in plan.aligned else plan.widths[row] - 1)
        is_inside = guard.test(bounds_of(row, plan.lanes) if self.is_optional else ())
        self.has_packs = b.all_of([b.emit(ops.EQ, misalignment, 0), is_inside])
        zero, no = const(row.buffer.dtype, 0), const(bool_, False)
        self.elements = [
            _Element(b.declare(row.buffer.name, zero), b.declare("written", no))
            for _ in range(self.per_lane * plan.lanes)
        ]
        if is_loaded:
            self._load()

    def of_lane(self, number: int) -> list[_Element]:
        return self.elements[self.per_lane * number : self.per_lane * (number + 1)]

    def _indices(self, position: int, *, may_wrap: bool = False) -> tuple[Value, ...]:
        last = self.b.emit(ops.ADD, self.first, position // self.parts)
        last = self.b.emit(ops.WRAP, last, shape_of(self.buffer)[-1]) if may_wrap else last
        return *self.outer, last, *[const(last.dtype, position % self.parts)] * self.buffer.is_complex

    def _load(self) -> None:
        b, buffer, width = self.b, self.buffer, self.width
        with b.when(self.has_packs) as branch:
            for start in range(0, len(self.elements), width):
                packed = b.emit(ops.LOAD_PACK, *self._indices(start), dtype=pack(buffer.dtype, width), target=buffer)
                packed.name = f"{buffer.name}_pack"
                for position, element in enumerate(self.elements[start : start + width]):
                    b.write(element.value, b.emit(ops.UNPACK, packed, const(i32, position), dtype=buffer.dtype))
        with b.inside(branch.otherwise):
            for position, element in enumerate(self.elements):
                indices = self._indices(position, may_wrap=self.is_optional)
                pairs = zip(indices, buffer.shape, strict=True) if self.is_optional else ()
                with b.when(b.all_of([b.emit(ops.IN_RANGE, *pair) for pair in pairs])):
                    b.write(element.value, b.emit(ops.LOAD, *indices, target=buffer))

    def store(self) -> None:
        b, width = self.b, self.width
        values = [b.read(element.value) for element in self.elements]
        written = [b.read(element.is_written) for element in self.elements]
        with b.when(b.all_of([self.has_packs, *written])) as branch:
            for start in range(0, len(values), width):
                b.emit(ops.STORE_PACK, *self._indices(start), *values[start : start + width], target=self.buffer)
        with b.inside(branch.otherwise):
            for position, (value, is_written) in enumerate(zip(values, written, strict=True)):
                with b.when(is_written):
                    b.emit(ops.STORE, *self._indices(position, may_wrap=self.is_optional), value, target=self.buffer)


class _Lane(Rewriter):
    def __init__(self, lane: Rewriter, shared: dict[Value, Value], elements: dict[Instr, _Element]) -> None:
        super().__init__(lane.program, lane.b)
        self.values, self.cells = lane.values | shared, dict(lane.cells)
        self.shared, self.elements = shared, elements

    def statement(self, statement: Statement) -> None:
        if statement not in self.shared:
            super().statement(statement)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        element = self.elements.get(instr)
        if element is None:
            return super().instr(instr, args)
        if instr.op is ops.STORE:
            self.b.write(element.value, args[-1])
            self.b.write(element.is_written, True)
        return self.b.read(element.value)
