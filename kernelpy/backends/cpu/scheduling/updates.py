"""Chooses how the workers share the arrays that a kernel updates atomically.

| Way | Pays for |
|---|---|
| Atomics on the array itself | Each update, and much more if the workers want the same cache lines |
| One worker, whose updates are plain | The other cores |
| A private copy for each worker, merged at the end | The size of the array, for each worker |
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis.effects import buffers, commuting_updates
from kernelpy.backends.cpu.scheduling.axes import executions
from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.backends.cpu.scheduling.schedule import Private, Schedule
from kernelpy.ir.nodes import Buffer, Program, Space
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import loops

# In cycles.
_ATOMIC, _CONTENDED_ATOMIC = 20, 80
_FEW_BYTES = 1 << 16  # for each worker; the cache lines of a smaller array go back and forth
_COPIED_BYTE = 0.4  # to clear it, and to merge it
_NEW_BYTE = 1.5  # the same, when the allocator takes fresh pages from the system
_MERGE = 20_000
_SHORT = 1_000_000  # a longer launch may be bound by memory, which the estimates ignore
_CLOSE = 1.5  # ways whose estimates are within this factor are both worth timing
_RECYCLED_BYTES, _MAX_BYTES = 1 << 25, 1 << 28  # of all the copies


class Estimate(NamedTuple):
    schedule: Schedule
    cycles: float


def _as_private(program: Program, array: Buffer) -> list[Private]:
    """The array, if nothing reads it and all its updates commute."""
    op = commuting_updates(program).get(array)
    return [Private(array, op.combine)] if op and op.combine and not array.dtype.is_narrow_float else []


def share_updates(schedule: Schedule, cycles: float, workers: int, example: Example) -> list[Estimate]:
    """The ways that are worth trying, for work that would take one worker this many cycles."""
    program = schedule.general
    threads = example.threads
    for _, factor in schedule.factors:
        threads //= factor
    sizes: dict[Buffer, int] = {}
    updates: Counter[Buffer] = Counter()
    for instr, times in executions(schedule.main.body, example):
        if instr.op.effect is Effect.ATOMIC and (array := instr.buffer).space is Space.GLOBAL:
            sizes[array] = example.span(array)[1] * array.dtype.itemsize
            updates[array] += round(times * threads * math.prod(instr.shape))
    if not updates:
        return [Estimate(schedule, cycles / workers)]
    private, room, shared_cycles = [], _MAX_BYTES, cycles / workers
    for array, count in updates.items():
        stall = (
            count * (_CONTENDED_ATOMIC if sizes[array] < _FEW_BYTES * workers and workers > 1 else _ATOMIC) / workers
        )
        nbytes = sizes[array] * workers
        copying = _MERGE + sizes[array] * (_COPIED_BYTE if nbytes < _RECYCLED_BYTES else _NEW_BYTE)
        copying += _ATOMIC * min(count, sizes[array] // array.dtype.itemsize) / workers
        copied = _as_private(program, array) if copying < stall and nbytes <= room else []
        private += copied
        room -= nbytes * len(copied)
        shared_cycles += copying if copied else stall
    shared = Estimate(replace(schedule, private_arrays=tuple(private)), shared_cycles)
    alone = Estimate(replace(schedule, has_one_worker=True), cycles)
    if example.may_be_plain and workers == 1:
        return [alone]
    if not example.may_be_plain or cycles > _CLOSE * shared_cycles:
        return [shared]
    if None in map(example.iterations, loops(schedule.main.body)):  # the work may be far more than it seems
        return [shared, alone._replace(cycles=max(cycles, shared_cycles))]
    if shared_cycles > _CLOSE * cycles and cycles < _SHORT:
        return [alone]
    return sorted([shared, alone], key=lambda way: way.cycles)


def every_way_to_update(schedules: Sequence[Schedule]) -> list[Schedule]:
    """The schedules, which take turns at each way, after the first has had them all."""

    def ways(schedule: Schedule) -> list[Schedule]:
        program = schedule.general
        updated = buffers(program.body, Space.GLOBAL, Effect.ATOMIC)
        private = tuple(each for array in updated for each in _as_private(program, array))
        atomic = replace(schedule, has_one_worker=False, private_arrays=())
        return [
            atomic,
            *[replace(atomic, private_arrays=private), replace(atomic, has_one_worker=True)] * bool(updated),
        ]

    first, *others = map(ways, schedules)
    return [*first, *(some[(number + 1) % len(some)] for number, some in enumerate(others))]
