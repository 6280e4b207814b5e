"""Emits a run for several lanes at once, with its rows in registers.

    if every lane's elements are in range: load the packs; run each lane on registers; store the packs

The caller adds the `else`, which runs the lanes as they were written, so that edges and errors behave as before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Cell, For, Instr, Statement, Value, const
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.types import bool_, i32, pack
from kernelpy.passes.packing.rows import Bound, Plan, Row


class Guard(Hoister):
    """Computes the first lane's indices ahead of a run, and collects the conditions on which it may use packs."""

    def __init__(self, first: Rewriter, plan: Plan) -> None:
        super().__init__(first.program, first.b, plan.movable)
        self.values, self.plan = _outside(first, plan), plan
        self._conditions: list[Value] = []

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.LOAD:
            return super().instr(instr, args)
        b, result = self.b, self.b.declare(instr.name, const(instr.dtype, 0))
        inside = b.all_of([b.emit(ops.IN_RANGE, *pair) for pair in zip(args, instr.buffer.shape, strict=True)])
        self._conditions.append(inside)
        with b.when(inside):
            b.write(result, super().instr(instr, args))
        return b.read(result)

    def holds(self) -> Value:
        b, conditions = self.b, []
        for bound in self.plan.bounds:
            first = self._first(bound)
            conditions += [b.emit(ops.LE, 0, first), b.emit(ops.LT, first, self._limit(bound))]
        return b.all_of([*conditions, *map(self._are_apart, self.plan.apart), *self._conditions])

    def room(self, bound: Bound) -> Value:
        """How much the index may grow, if the bound holds now."""
        return self.b.emit(ops.SUB, self.b.emit(ops.SUB, self._limit(bound), 1), self._first(bound))

    def _first(self, bound: Bound | Row) -> Value:
        return _plus(self.b, self.value(bound.base), bound.start)

    def _limit(self, bound: Bound) -> Value:
        return self.b.emit(ops.SUB, self.b.emit(ops.MAX, self.value(bound.length), 0), bound.span - 1)

    def _are_apart(self, rows: tuple[Row, Row]) -> Value:
        b = self.b
        result: Value = const(bool_, False)
        for low, high in (rows, rows[::-1]):
            distance = b.emit(ops.SUB, self._first(high), self._first(low))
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


def emit_packed(
    run: Block, plan: Plan, lanes: Sequence[Rewriter], steps: Steps, hoisted: Hoister | None = None
) -> None:
    """The plan's bounds must hold. The lanes do not learn the values that the run defines."""
    b, first = lanes[0].b, lanes[0]
    if hoisted is None:
        hoisted = Hoister(first.program, b, plan.movable)
        hoisted.values = _outside(first, plan)
    loaded, stored = ({plan.places[x].row for x in plan.places if x.op is op} for op in (ops.LOAD, ops.STORE))
    rows = {row: _Registers(b, row, plan, hoisted, row in loaded) for row in plan.widths}
    shared = {x: new for x, new in hoisted.values.items() if x in plan.movable and steps.of(x) == 0}
    shared |= dict.fromkeys(plan.settled, const(bool_, True))
    for number, lane in enumerate(lanes):
        elements = {
            access: rows[row].elements[row.step * number + offset] for access, (row, offset) in plan.places.items()
        }
        _Lane(lane, shared, elements).block(run)
    for row, registers in rows.items():
        if row in stored:
            registers.store()


def _outside(lane: Rewriter, plan: Plan) -> dict[Value, Value]:
    """What a lane has for the values from before the run. It may also remember an earlier copy of the run."""
    return {old: new for old, new in lane.values.items() if old not in plan.movable}


def _plus(b: Builder, value: Value, number: int) -> Value:
    return b.emit(ops.ADD if number >= 0 else ops.SUB, value, abs(number))


@dataclass
class _Element:
    value: Cell
    is_written: Cell


class _Registers:
    """The elements of one row."""

    def __init__(self, b: Builder, row: Row, plan: Plan, hoisted: Hoister, is_loaded: bool) -> None:
        self.b, self.buffer, self.width = b, row.buffer, plan.widths[row]
        self.outer, self.first = [*map(hoisted.value, row.outer)], _plus(b, hoisted.value(row.base), row.start)
        misalignment = b.emit(ops.AND, self.first, 0 if row in plan.aligned else self.width - 1)
        self.is_aligned = b.emit(ops.EQ, misalignment, 0)
        zero, no = const(row.buffer.dtype, 0), const(bool_, False)
        self.elements = [
            _Element(b.declare(row.buffer.name, zero), b.declare("written", no)) for _ in range(row.step * plan.lanes)
        ]
        if is_loaded:
            self._load()

    def _index(self, position: int) -> tuple[Value, ...]:
        return *self.outer, self.b.emit(ops.ADD, self.first, position)

    def _load(self) -> None:
        b, buffer, width = self.b, self.buffer, self.width
        with b.when(self.is_aligned) as branch:
            for start in range(0, len(self.elements), width):
                packed = b.emit(ops.LOAD_PACK, *self._index(start), dtype=pack(buffer.dtype, width), target=buffer)
                packed.name = f"{buffer.name}_pack"
                for position, element in enumerate(self.elements[start : start + width]):
                    b.write(element.value, b.emit(ops.UNPACK, packed, const(i32, position), dtype=buffer.dtype))
        with b.inside(branch.otherwise):
            for position, element in enumerate(self.elements):
                b.write(element.value, b.emit(ops.LOAD, *self._index(position), target=buffer))

    def store(self) -> None:
        b, width = self.b, self.width
        values = [b.read(element.value) for element in self.elements]
        written = [b.read(element.is_written) for element in self.elements]
        with b.when(b.all_of([self.is_aligned, *written])) as branch:
            for start in range(0, len(values), width):
                b.emit(ops.STORE_PACK, *self._index(start), *values[start : start + width], target=self.buffer)
        with b.inside(branch.otherwise):
            for position, (value, is_written) in enumerate(zip(values, written, strict=True)):
                with b.when(is_written):
                    b.emit(ops.STORE, *self._index(position), value, target=self.buffer)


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
