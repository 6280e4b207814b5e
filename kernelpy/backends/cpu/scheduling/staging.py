"""Transposes the rows that threads walk into a local array, where each element is one vector for all the lanes.

    for t in range(n): total += x[i, t]   ->   for strip in range(0, n, 64):
                                                   stage[0:64] = x[i, strip : strip + 64]
                                                   for t in range(strip, strip + 64): total += stage[t - strip]

The copies move blocks of neighbouring elements, so no access is a gather, and each thread keeps its order of
arithmetic. A row that is read many times, as a point is for each centre, is copied whole and once. Checks stay where
they were.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kernelpy.analysis.effects import accesses_by_buffer, has_exits, invariants, read_only_arrays
from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.scheduling.axes import executions
from kernelpy.backends.cpu.scheduling.example import SMALL, Example
from kernelpy.backends.cpu.scheduling.schedule import COPY_ROW, RARE, takes_turns
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import (
    Block,
    Breakable,
    Buffer,
    Const,
    For,
    Instr,
    Loop,
    Program,
    Space,
    Statement,
    Value,
    base_and_offset,
    const,
    fixed_buffer,
    is_const,
)
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.traversal import blocks, instructions
from kernelpy.ir.types import bool_, i32

_STRIP = 64  # iterations
_STRIP_BYTES = 256  # of a row; with more, the memory is idle for too long between the copies
_LEAST_ITERATIONS = 8
_MAX_REACH = 8  # how far from the loop's index a recurrence may look
_MAX_WHOLE_ROW_BYTES = 1 << 19  # for all the lanes, which should stay in the second-level cache


class Row(NamedTuple):
    array: Buffer
    axis: int  # along which its stride is 1
    others: tuple[Value, ...]  # the indices along the other axes


@dataclass(eq=False)
class Stage:
    row: Row
    accesses: list[Instr]
    capacity: int
    # In a strip, an access is at the loop's index, plus `shift` if there is one, plus its own constant.
    offsets: dict[Instr, int] | None = None
    shift: tuple[ops.Op, Value] | None = None


Stages = dict[Statement, list[Stage]]  # by the loop that they come before, or cut into strips


def find_stages(program: Program, slopes: Slopes, example: Example, width: int) -> Stages:
    return _Finder(program, slopes, example, width).stages


def stage_rows(program: Program, stages: Stages, example: Example) -> Program:
    return _Stager(program, stages, example).run()


class _Finder:
    def __init__(self, program: Program, slopes: Slopes, example: Example, width: int) -> None:
        self.slopes, self.example, self.width = slopes, example, width
        self.read_only = read_only_arrays(program)
        self.stages: Stages = defaultdict(list)
        self.taken: set[Instr] = set()
        self.visit(program.body)

    def visit(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, For | Loop):
                rows = self.rows(statement)
                for stage in (*self.whole_rows(statement, rows), *self.strips(statement, rows)):
                    if self.taken.isdisjoint(stage.accesses):
                        self.taken.update(stage.accesses)
                        self.stages[statement].append(stage)
            for inner in () if takes_turns(statement) else blocks(statement):
                self.visit(inner)

    def rows(self, loop: For | Loop) -> dict[Row, list[Instr]]:
        """The accesses of a loop at which each lane stays in a row of its own, and all are at the same place in it."""
        _, changing = invariants(loop)
        found = defaultdict(list)
        for access in instructions(loop.body):
            if access.op not in (ops.LOAD, ops.STORE) or access.buffer.space is not Space.GLOBAL:
                continue
            array = access.buffer
            axis = next((axis for axis, stride in enumerate(array.strides) if is_const(stride, 1)), None)
            if axis is None or array.dtype is bool_ or access.indices[axis] in self.slopes:
                continue
            if self.example.bound(array.shape[axis]) > array.shape[axis].dtype.max:  # the end of a strip could overflow
                continue
            others = (*access.indices[:axis], *access.indices[axis + 1 :])
            if changing.isdisjoint(others) and any(index in self.slopes for index in others):
                found[Row(array, axis, others)].append(access)
        return found

    def whole_rows(self, loop: For | Loop, rows: dict[Row, list[Instr]]) -> Iterator[Stage]:
        times = dict(executions([loop], self.example))
        for row, accesses in rows.items():
            length = row.array.shape[row.axis]
            capacity = self.example.bound(length)
            fits = self.width * capacity * row.array.dtype.itemsize <= _MAX_WHOLE_ROW_BYTES
            is_reused = sum(map(times.__getitem__, accesses)) > 2 * self.example.number(length)
            if row.array in self.read_only and fits and is_reused:
                yield Stage(row, accesses, capacity)

    def strips(self, loop: For | Loop, rows: dict[Row, list[Instr]]) -> Iterator[Stage]:
        if not isinstance(loop, For) or loop.start in self.slopes or loop.index.dtype.kind != "i":
            return
        is_unit_step = isinstance(loop.step, Const) and abs(loop.step.value) == 1
        if has_exits(loop) or not is_unit_step or self.example.likely_iterations(loop) < _LEAST_ITERATIONS:
            return
        by_array, (_, changing) = accesses_by_buffer(loop.body), invariants(loop)
        for row, accesses in rows.items():
            is_written = any(access.op is not ops.LOAD for access in by_array[row.array])
            groups: dict[tuple[ops.Op, Value] | None, dict[Instr, int]] = defaultdict(dict)
            for access in accesses:
                if place := _place(access.indices[row.axis], loop.index, changing, may_wrap=not is_written):
                    groups[place[0]][access] = place[1]
            for shift, offsets in groups.items():
                reach = max(offsets.values()) - min(offsets.values())
                if reach <= _MAX_REACH and (not is_written or self.can_write(loop, offsets, by_array[row.array])):
                    yield Stage(row, list(offsets), _STRIP + reach, offsets, shift)

    def can_write(self, loop: For, offsets: dict[Instr, int], every_access: list[Instr]) -> bool:
        """Whether the stage sees every access to its array, and each iteration stores the next element for certain."""
        stores = [access for access in offsets if access.op is ops.STORE]
        is_certain = loop.stop not in self.slopes and any(store in loop.body for store in stores)
        return is_certain and len(offsets) == len(every_access) and len({offsets[store] for store in stores}) == 1


def _place(
    index: Value, counter: Value, changing: set[Value], *, may_wrap: bool
) -> tuple[tuple[ops.Op, Value] | None, int] | None:
    """`index` as the loop's counter, an invariant shift of it, and a constant."""
    if may_wrap and isinstance(index, Instr) and index.op is ops.WRAP:
        index = index.args[0]
    base, offset = base_and_offset(index)
    if base is counter:
        return None, offset
    if may_wrap and isinstance(base, Instr) and base.op in (ops.ADD, ops.SUB):
        first, second = base.args[::-1] if base.op is ops.ADD and base.args[1] is counter else base.args
        if first is counter and second not in changing:
            return (base.op, second), offset
    return None


class _Window(NamedTuple):
    """`local[0]` holds the row's element `start`."""

    local: Buffer
    start: Value
    others: tuple[Value, ...]


class _Stager(Rewriter):
    def __init__(self, program: Program, stages: Stages, example: Example) -> None:
        super().__init__(program)
        self.stages, self.example = stages, example
        self.windows: dict[Instr, tuple[Stage, _Window]] = {}

    def region(self, old: Breakable) -> None:
        if old not in self.stages or not isinstance(old, For | Loop):
            return super().region(old)
        b = self.b
        hoister = Hoister(self.program, b, invariants(old)[0])
        hoister.values = dict(self.values)
        strips = []
        for stage in self.stages[old]:
            array, axis, others = stage.row
            length = array.shape[axis]
            local = fixed_buffer(array.dtype, array.name, Space.LOCAL, [stage.capacity], i32)
            window = _Window(local, const(length.dtype, 0), tuple(map(hoister.value, others)))
            if stage.offsets is None:
                b.where = old.where
                self.fetch(stage.row, window, window.start, const(length.dtype, stage.capacity))
                self.windows |= dict.fromkeys(stage.accesses, (stage, window))
            else:
                strips.append((stage, window, stage.shift and hoister.value(stage.shift[1])))
        b.where = old.where
        if strips and isinstance(old, For):
            self.cut_into_strips(old, strips)
        else:
            super().region(old)

    def cut_into_strips(self, old: For, strips: list[tuple[Stage, _Window, Value | None]]) -> None:
        b, dtype, is_rising = self.b, old.index.dtype, is_const(old.step, 1)
        start, stop, step = self.value(old.start), self.value(old.stop), 1 if is_rising else -1
        length = min(_STRIP, *(_STRIP_BYTES // stage.row.array.dtype.itemsize for stage, _, _ in strips))
        outer = b.add(For(Value(dtype, name="strip"), start, stop, const(dtype, step * length)))
        with b.inside(outer.body):
            first = outer.index
            # The distance may not fit the signed type.
            left = b.cast(b.emit(ops.SUB, *((stop, first) if is_rising else (first, stop))), dtype.unsigned)
            count = b.cast(b.emit(ops.MIN, left, length), dtype)
            # Lanes may stop apart, and then the copies take a whole strip.
            extent = count if any(_stores(stage) for stage, _, _ in strips) else const(dtype, length)
            lowest = first if is_rising else b.emit(ops.SUB, first, b.emit(ops.SUB, extent, 1))
            for stage, window, shift in strips:
                assert stage.offsets
                base = b.emit(stage.shift[0], lowest, shift) if stage.shift and shift else lowest
                window = window._replace(start=b.emit(ops.ADD, base, min(stage.offsets.values())))
                self.windows |= dict.fromkeys(stage.accesses, (stage, window))
                if needed := _read_first(stage, step):
                    far = b.emit(ops.ADD, base, extent)
                    low, high = (b.emit(ops.ADD, far if is_far else base, added) for is_far, added in needed)
                    self.fetch(stage.row, window, low, high)
            inner = b.add(
                For(
                    Value(dtype, name=old.index.name),
                    first,
                    b.emit(ops.ADD, first, b.emit(ops.MUL, count, step)),
                    old.step,
                )
            )
            self.values[old.index] = inner.index
            self.block_into(old.body, inner.body)
            b.where = old.where
            for stage, _, _ in strips:
                for store in _stores(stage)[:1]:
                    assert stage.offsets
                    written = b.emit(ops.ADD, lowest, stage.offsets[store])
                    self.copy(stage.row, self.windows[store][1], written, b.emit(ops.ADD, written, count), ops.STORE)

    def fetch(self, row: Row, window: _Window, start: Value, stop: Value) -> None:
        """Loads those of these elements that exist. The checks are still to come, and will refuse the others."""
        b = self.b
        shape = [n if (known := self.example.exact(n)) is None else const(n.dtype, known) for n in row.array.shape]
        lengths = (*shape[: row.axis], *shape[row.axis + 1 :])
        with b.when(b.all_of([b.emit(ops.LT, 0, length) for length in lengths])):
            others = tuple(_clamped(b, *pair) for pair in zip(window.others, lengths, strict=True))
            stop = b.emit(ops.MIN, stop, b.cast(shape[row.axis], start.dtype))
            self.copy(row, window._replace(others=others), b.emit(ops.MAX, start, 0), stop, ops.LOAD)

    def copy(self, row: Row, window: _Window, start: Value, stop: Value, access: ops.Op) -> None:
        b = self.b

        def in_array(index: Value) -> tuple[Value, ...]:
            return *window.others[: row.axis], index, *window.others[row.axis :]

        def in_stage(index: Value) -> tuple[Value, ...]:
            return (b.emit(ops.SUB, index, window.start),)

        sides = [(row.array, in_array), (window.local, in_stage)]
        (source, there), (destination, here) = sides if access is ops.LOAD else sides[::-1]
        if isinstance(start, Const) and isinstance(stop, Const) and stop.value - start.value < SMALL:
            indices = [const(start.dtype, index) for index in range(start.value, stop.value)]
            elements = [b.emit(ops.LOAD, *there(index), target=source) for index in indices]  # which `packs` merges
            for index, element in zip(indices, elements, strict=True):
                b.emit(ops.STORE, *here(index), element, target=destination)
        else:
            places = [
                b.emit(ops.PLACE, *there(index), target=source) for index in (start, b.emit(ops.MAX, start, stop))
            ]
            b.emit(COPY_ROW, *here(start), *places, target=destination)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.windows:
            return super().instr(instr, args)
        b, (stage, window) = self.b, self.windows[instr]
        index, written = args[stage.row.axis], args[len(instr.indices) :]
        place = b.emit(ops.SUB, index, b.cast(window.start, index.dtype))
        old = instr.indices[stage.row.axis]
        if stage.offsets is None or not (isinstance(old, Instr) and old.op is ops.WRAP):
            return b.emit(instr.op, place, *written, target=window.local)
        element = b.declare(instr.name, const(instr.dtype, 0))
        with b.when(b.emit(ops.LE, 0, self.value(old.args[0]))) as branch:
            b.write(element, b.emit(ops.LOAD, place, target=window.local))
        with b.inside(branch.otherwise):  # it counts from the end of the row
            b.emit(RARE)
            b.write(element, super().instr(instr, args))
        return b.read(element)


def _clamped(b: Builder, index: Value, length: Value) -> Value:
    """A lane whose row does not exist reads the last one, which is cheaper than a mask."""
    unsigned = index.dtype.unsigned
    return b.cast(b.emit(ops.MIN, b.cast(index, unsigned), b.cast(b.emit(ops.SUB, length, 1), unsigned)), index.dtype)


def _stores(stage: Stage) -> list[Instr]:
    return [access for access in stage.accesses if access.op is ops.STORE]


def _read_first(stage: Stage, step: int) -> tuple[tuple[bool, int], tuple[bool, int]] | None:
    """The part of the row that a strip may read before it stores there.

    Each end says whether it counts from past the strip's highest index, or else from its lowest, and what is added.
    """
    assert stage.offsets
    loaded = [offset for access, offset in stage.offsets.items() if access.op is ops.LOAD]
    if not loaded:
        return None
    stored = next((stage.offsets[store] for store in _stores(stage)), None)
    if stored is None or any((offset - stored) * step >= 0 for offset in loaded):
        return (False, min(loaded)), (True, max(loaded))
    return ((False, min(loaded)), (False, stored)) if step > 0 else ((True, stored), (True, max(loaded)))
