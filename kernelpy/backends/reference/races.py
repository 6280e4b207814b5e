"""Finds data races and uninitialised reads while the interpreter runs.

Two accesses to one element race if they come from different threads, are not both reads or both
atomics, and no barrier of a workgroup that holds both threads stands between them. That does not
depend on the order in which threads happen to run, so one run in lockstep finds it.

An access is remembered as a *stamp*: the thread's number in the high half, and in the low half the
*time*, which counts the accesses that the interpreter has made. 0 is no access.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from kernelpy.analysis.effects import written_arrays
from kernelpy.backends.reference.interpreter import Index, Interpreter, of_arguments
from kernelpy.errors import RaceError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Id, Instr, Program, Space
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Effect

_TIME_BITS = 32
_TIME = (1 << _TIME_BITS) - 1
_WRITES = (Effect.STORE, Effect.ATOMIC)
_RACES_WITH = {Effect.LOAD: _WRITES, Effect.ATOMIC: (Effect.STORE, Effect.LOAD), Effect.STORE: (*_WRITES, Effect.LOAD)}
_VERBS = {Effect.LOAD: "reads", Effect.STORE: "writes", Effect.ATOMIC: "atomically updates"}


class _ShadowMemory:
    """Two accesses of one kind for each element: if any races with a later access, so does one of these.

    They are by the lowest and the highest thread, forgetting what a thread's workgroup did before its last barrier.
    """

    def __init__(self, elements: int) -> None:
        self.lowest = np.zeros(elements, np.int64)
        self.highest = np.zeros(elements, np.int64)


class RaceChecker(Interpreter):
    def __init__(
        self, program: Program, block: bytes, grid: tuple[int, ...], uninitialised: Collection[Buffer] = ()
    ) -> None:
        """The arguments in `uninitialised` may not be read before they are written, like shared memory."""
        super().__init__(program, block, grid)
        self.uninitialised = uninitialised
        self.watched = {*written_arrays(program.body), *uninitialised}
        self.shadows: dict[Buffer, dict[Effect, _ShadowMemory]] = {}
        self.accesses: list[Instr | None] = [None]
        self.contended: set[Buffer] = set()  # arrays in which two threads' atomics may run in either order

    def start_batch(self, first_group: int, groups: int) -> None:
        super().start_batch(first_group, groups)
        self.shadows = of_arguments(self.shadows)
        self.last_barrier = np.zeros(len(self.threads), np.int64)  # its time, for each thread

    def instr(self, instr: Instr, mask: Array) -> None:
        if instr.op is ops.BARRIER:
            self.last_barrier[mask] = len(self.accesses) - 1
        super().instr(instr, mask)

    def access(self, instr: Instr, mask: Array, index: Index) -> None:
        if instr.buffer.space is Space.SHARED or instr.buffer in self.watched:
            self.check(instr, mask, np.ravel_multi_index(index, self.memory(instr.buffer).shape))
        super().access(instr, mask, index)

    def check(self, instr: Instr, mask: Array, elements: Array) -> None:
        buffer, effect = instr.buffer, instr.op.effect
        threads, last_barrier = self.first_thread + self.threads[mask], self.last_barrier[mask]
        stamps = threads << _TIME_BITS | len(self.accesses)
        self.accesses.append(instr)

        def is_ordered(earlier: Array) -> Array:
            is_in_group = (earlier >> _TIME_BITS) // self.size == threads // self.size
            ordered: Array = (earlier == 0) | is_in_group & (earlier & _TIME <= last_barrier)
            return ordered

        starts_empty = buffer.space is Space.SHARED or buffer in self.uninitialised
        if starts_empty and instr.op not in (ops.STORE, ops.ATOMIC_EXCHANGE):
            for at in np.flatnonzero(self.last_writes(buffer, elements) == 0)[:1]:
                raise self.uninitialised_read(buffer, elements[at], stamps[at])

        kinds = self.shadows.setdefault(buffer, {})
        if effect not in kinds:
            kinds[effect] = _ShadowMemory(self.memory(buffer).size)
        # Threads are in rising order, and the last of several assignments to one element stays.
        lowest, highest = kinds[effect].lowest, kinds[effect].highest
        replaces = (threads <= lowest[elements] >> _TIME_BITS) | is_ordered(lowest[elements])
        lowest[elements[replaces][::-1]] = stamps[replaces][::-1]
        replaces = (stamps > highest[elements]) | is_ordered(highest[elements])
        highest[elements[replaces]] = stamps[replaces]

        if effect is Effect.ATOMIC and ((lowest[elements] ^ highest[elements]) >> _TIME_BITS).any():
            self.contended.add(buffer)
        for conflicting in (kinds[other] for other in _RACES_WITH[effect] if other in kinds):
            for earlier in (conflicting.lowest[elements], conflicting.highest[elements]):
                for at in np.flatnonzero((earlier >> _TIME_BITS != threads) & ~is_ordered(earlier))[:1]:
                    raise self.race(buffer, elements[at], earlier[at], stamps[at])

    def last_writes(self, buffer: Buffer, elements: Array) -> Array:
        """The stamp of the last write to each of these elements, which are counted in C order."""
        last = np.zeros(len(elements), np.int64)
        for effect, shadow in self.shadows.get(buffer, {}).items():
            if effect in _WRITES:
                stamps = shadow.highest[elements]
                last = np.where(stamps & _TIME > last & _TIME, stamps, last)
        return last

    # Reports

    def thread_of(self, stamp: Any) -> str:
        axes = range(len(self.groups))
        position = tuple(int(self.position(Id.GLOBAL, axis, stamp >> _TIME_BITS)) for axis in axes)
        return f"thread {position if len(position) > 1 else position[0]}"

    def instr_of(self, stamp: Any) -> Instr:
        instr = self.accesses[int(stamp & _TIME)]
        assert instr is not None
        return instr

    def quote(self, stamp: Any) -> str:
        instr = self.instr_of(stamp)
        assert instr.where is not None
        return f"{self.thread_of(stamp)} {_VERBS[instr.op.effect]} it here:\n{instr.where.quote()}"

    def name(self, buffer: Buffer, element: int) -> str:
        index = np.unravel_index(element, self.memory(buffer).shape)[1:]
        return f"{buffer.name}[{', '.join(map(str, index)) or '()'}]"

    def race(self, buffer: Buffer, element: int, earlier: Any, later: Any) -> RaceError:
        effects = [self.instr_of(stamp).op.effect for stamp in (earlier, later)]
        if (earlier >> _TIME_BITS) // self.size == (later >> _TIME_BITS) // self.size:
            hint = "No barrier stands between them. Put kp.barrier() there, or give each thread its own element."
        else:
            hint = (
                f"{'They are in different workgroups, so nothing' if self.program.workgroup else 'Nothing'} "
                "orders them. Give each thread its own element, make both accesses atomic, or use two launches."
            )
        kind = "read-write" if Effect.LOAD in effects else "write-write"
        summary = f"in kernel {self.program.name}: {kind} race on {self.name(buffer, element)}"
        return RaceError("\n".join([summary, self.quote(earlier), self.quote(later), hint]))

    def uninitialised_read(self, buffer: Buffer, element: int, stamp: Any) -> RaceError:
        hint = (
            "Shared memory starts with no value. Write the element first, and then call kp.barrier()."
            if buffer.space is Space.SHARED
            else "An output starts with no value. If the kernel adds to it, preset it with fill=."
        )
        summary = f"in kernel {self.program.name}: {self.name(buffer, element)} is read while it is uninitialised"
        return RaceError("\n".join([summary, self.quote(stamp), hint]))
