"""An interpreter that finds, for each element which a kernel writes, every value that a device may give it.

Each value has an interval beside it, unless it is exact. A thread whose condition could go either way
runs both sides *in doubt*, and what it writes there widens an interval rather than replacing it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from kernelpy.analysis.effects import written_cells
from kernelpy.backends.reference.collectives import shuffled
from kernelpy.backends.reference.interpreter import Index, Interpreter, Mask, either, of_arguments, split
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Buffer, Cell, Const, For, If, Instr, Loop, Param, Program, Value
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions, operands
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.testing.bounds.accuracy import Accuracy, precision
from kernelpy.testing.bounds.intervals import ANYTHING, Interval, between, exactly, hull, is_loose
from kernelpy.testing.bounds.memory import BoundedMemory, collective
from kernelpy.testing.bounds.propagation import is_exact, propagate

_PATIENCE = 64  # the trips that a thread may make in doubt, since such a loop need never end
_MAX_CANDIDATES = 16  # the elements that a loose index may stand for before it stands for all
_WRITES = (Effect.STORE, Effect.ATOMIC)


class BoundedInterpreter(Interpreter):
    def __init__(
        self, program: Program, block: bytes, grid: tuple[int, ...], accuracy: Accuracy, contended: Collection[Buffer]
    ) -> None:
        """`contended` has the arrays in which the atomics of two threads meet."""
        super().__init__(program, block, grid)
        self.contended = contended
        self.accuracy = accuracy
        self.bounded: dict[Buffer, BoundedMemory] = {}
        self.unsettled: set[Buffer] = set()  # written by a loop that is being given up on
        self.spelled_out: dict[Instr, Block] = {}

    def start_batch(self, first_group: int, groups: int) -> None:
        super().start_batch(first_group, groups)
        self.bounded = of_arguments(self.bounded)
        self.loose: dict[Value | Cell, Interval | None] = {}
        self.forked = np.zeros(len(self.threads), bool)  # running both sides of some branch
        self.trips_in_doubt = np.zeros(len(self.threads), int)
        self.has_ever_doubted = False

    def bounded_memory(self, buffer: Buffer) -> BoundedMemory:
        if buffer not in self.bounded:
            self.bounded[buffer] = BoundedMemory(self.memory(buffer), buffer.dtype)
        return self.bounded[buffer]

    # Intervals

    def looseness(self, value: Value | Cell) -> Interval | None:
        if value not in self.loose and isinstance(value, Const | Param) and value.dtype.is_float:
            self.loose[value] = self.rounded_constant(value) if self.accuracy.rounds_constants else None
        return self.loose.get(value)

    def rounded_constant(self, constant: Value) -> Interval | None:
        """One that needs few of its bits, such as 0.5 or 255, is taken to be exact."""
        (number,), (epsilon, *_) = exactly(self.value(constant)), precision(constant.dtype)
        half_its_bits = round(-math.log2(epsilon)) // 2 + 1
        if not np.ldexp(np.frexp(number)[0], half_its_bits) % 1 > 0:
            return None
        return between(number - abs(number) * epsilon, number + abs(number) * epsilon, constant.dtype)

    def interval(self, value: Value | Cell) -> Interval:
        loose = self.looseness(value)
        if loose is not None:
            return loose
        return exactly(self.values[value] if isinstance(value, Cell) else self.value(value))

    def for_all(self, interval: Interval) -> Interval:
        return np.broadcast_to(interval, (2, len(self.threads)))

    def set(self, value: Value | Cell, interval: Interval | None) -> None:
        self.loose[value] = interval if interval is not None and is_loose(interval).any() else None

    def in_doubt(self, mask: Array) -> Array:
        """A thread that is still running, yet has left a region, may have done either."""
        doubt = self.forked
        for left in self.left.values() if self.has_ever_doubted else ():
            doubt = doubt if left is None else doubt | left
        return doubt & mask

    # Control flow

    def branch(self, branch: If, mask: Array) -> Mask:
        condition = self.looseness(branch.condition)
        if condition is None:
            return super().branch(branch, mask)
        taken, other = split(mask, condition[1] > 0)[0], split(mask, condition[0] > 0)[1]
        with self.forking(mask & is_loose(condition)):
            return either(self.block(branch.then, taken), self.block(branch.otherwise, other))

    @contextmanager
    def forking(self, threads: Array) -> Iterator[None]:
        outer, self.forked = self.forked, self.forked | threads
        self.has_ever_doubted |= bool(threads.any())
        yield
        self.forked = outer

    def count(self, loop: For, mask: Mask) -> Mask:
        for interval in [self.looseness(bound) for bound in operands(loop)]:
            if interval is not None and mask is not None:
                mask = self.give_up(loop, mask, is_loose(interval))
        return super().count(loop, mask)

    def trip(self, loop: For | Loop, mask: Mask) -> Mask:
        if mask is not None and self.has_ever_doubted:
            doubt = self.in_doubt(mask)
            self.trips_in_doubt += doubt
            mask = self.give_up(loop, mask, doubt & (self.trips_in_doubt > _PATIENCE))
        return super().trip(loop, mask)

    def give_up(self, loop: For | Loop, mask: Array, which: Array) -> Mask:
        """Takes threads out of a loop, after one trip that stands for any number. Returns those that stay."""
        leaving, staying = split(mask, which)
        if leaving is None:
            return staying
        self.left[loop] = either(self.left[loop], leaving)
        self.has_ever_doubted = True
        for cell in written_cells(loop.body) & self.values.keys():
            self.set(cell, np.where(leaving, ANYTHING, self.interval(cell)))
        index = [loop.index] if isinstance(loop, For) else []
        for value in index:
            self.values.setdefault(value, np.zeros((), value.dtype.dtype))
            self.set(value, ANYTHING)
        outer = self.unsettled
        self.unsettled = outer | {instr.buffer for instr in instructions(loop.body) if instr.op.effect in _WRITES}
        self.block(loop.body, leaving)
        self.unsettled = outer
        for value in index:
            self.set(value, None)
        return staying

    # Instructions

    def instr(self, instr: Instr, mask: Array) -> None:
        op = instr.op
        if op is ops.WRITE:
            self.set(instr.cell, self.written(instr, mask))
        if op.effect is not Effect.REPORT:  # a thread in doubt may fail a check that no device fails
            super().instr(instr, mask)
        if op is ops.DECLARE:
            self.loose[instr.cell] = self.looseness(instr.args[0])
        elif op is ops.READ:
            self.loose[instr] = self.looseness(instr.cell)
        elif op.evaluate is not None:
            accuracy = self.accuracy.of(instr)
            if is_exact(instr, accuracy) and all(self.looseness(arg) is None for arg in instr.args):
                self.loose[instr] = None
            else:
                self.set(instr, propagate(instr, self.interval, self.values[instr], accuracy))
        elif op in (ops.SUBGROUP_SHUFFLE, ops.SUBGROUP_BALLOT):
            self.set(instr, self.exchanged(instr))
        elif op.effect is Effect.COLLECTIVE and op.combine is not None:
            self.set(instr, self.combined(instr))

    def written(self, write: Instr, mask: Array) -> Interval | None:
        cell, doubt = write.cell, self.in_doubt(mask)
        if doubt.any():
            old, new = self.interval(cell), self.interval(write.args[0])
            return np.where(doubt, hull(old, new, cell.dtype), np.where(mask, new, old))
        if mask.all() or (self.looseness(cell) is None and self.looseness(write.args[0]) is None):
            return self.looseness(write.args[0])
        return np.where(mask, self.interval(write.args[0]), self.interval(cell))

    def combined(self, instr: Instr) -> Interval:
        op, operand = instr.op, self.for_all(self.interval(instr.args[0]))
        interval = self.by_team(op, lambda rows: collective(op, rows, instr.dtype, self.accuracy.of(instr)), operand)
        if op.combine is ops.ADD and instr.dtype.is_float:
            return interval
        return np.where(self.in_any_teammate(op, is_loose(operand)), interval, exactly(self.values[instr]))

    def exchanged(self, instr: Instr) -> Interval:
        op, operands = instr.op, [self.for_all(self.interval(arg)) for arg in instr.args]
        if op is ops.SUBGROUP_BALLOT:
            return np.where(self.in_any_teammate(op, is_loose(operands[0])), ANYTHING, exactly(self.values[instr]))
        moved = self.by_team(op, shuffled, operands[0], self.value(instr.args[1]))
        return np.where(is_loose(operands[1]), ANYTHING, moved)

    # Memory

    def access(self, instr: Instr, mask: Array, index: Index) -> None:
        buffer, effect = instr.buffer, instr.op.effect
        shape, rank = self.memory(buffer).shape, len(buffer.shape)
        if 0 in shape:  # only a thread in doubt gets here
            self.values[instr] = np.zeros((), buffer.dtype.dtype)
            return self.set(instr, ANYTHING)
        has_loose_index = any(self.looseness(arg) is not None for arg in instr.args[:rank])
        if has_loose_index or self.has_ever_doubted:
            index = tuple(np.clip(axis.astype(np.int64), 0, n - 1) for axis, n in zip(index, shape, strict=True))
        if effect is Effect.LOAD and not (has_loose_index or buffer in self.bounded or buffer in self.unsettled):
            self.loose[instr] = None
            return super().access(instr, mask, index)

        is_alone = buffer not in self.contended and buffer not in self.unsettled
        if isinstance(instr.op, AtomicUpdate) and is_alone and not (has_loose_index or self.has_ever_doubted):
            return self.update_alone(instr, instr.op, mask)

        memory = self.bounded_memory(buffer)
        super().access(instr, mask, index)
        running, elements, counts = self.candidates(instr, mask, index)
        threads = self.threads[mask][running]
        if effect is not Effect.STORE:
            self.set(instr, self.loaded(instr, threads, memory.intervals[:, elements], mask, counts))
        if effect is Effect.LOAD:
            return
        doubt = self.in_doubt(mask)[threads] | (counts[running] > 1)
        operand = self.for_all(self.interval(instr.args[-1]) if instr.args else ANYTHING)[:, threads]
        if effect is Effect.STORE:
            memory.store(elements, operand, doubt)
        else:
            if instr.op is ops.ATOMIC_CAS:
                doubt |= is_loose(self.for_all(self.interval(instr.args[-2])))[threads]
            operand = np.where(buffer in self.unsettled, ANYTHING, operand)
            memory.atomic(instr.op, elements, operand, doubt, self.accuracy.of(instr))
            if buffer in self.contended or self.has_ever_doubted or has_loose_index:
                self.set(instr, ANYTHING)  # it depends on which threads came first
        memory.forget(np.unique(index[0][counts == 0]))

    def update_alone(self, instr: Instr, op: AtomicUpdate, mask: Array) -> None:
        """Where no two threads' atomics meet, an update is as good as a load, its arithmetic and a store."""
        if instr not in self.spelled_out:
            b, element = Builder(), instr.indices
            new = op.emit(b, b.emit(ops.LOAD, *element, target=instr.buffer), *instr.args[len(element) :])
            b.emit(ops.STORE, *element, new, target=instr.buffer)
            self.spelled_out[instr] = b.block
        self.block(self.spelled_out[instr], mask)

    def candidates(self, instr: Instr, mask: Array, index: Index) -> tuple[Array, Array, Array]:
        """Pairs of a running thread and an element that it may mean, and how many each has: 0 for too many."""
        shape = self.memory(instr.buffer).shape
        firsts, spans = list(index), [np.ones(len(index[0]), np.int64)] * len(shape)
        for axis, arg in enumerate(instr.args[: len(shape) - 1], start=1):
            if (interval := self.looseness(arg)) is not None:
                low, high = np.clip(self.for_all(interval)[:, mask], 0, shape[axis] - 1).astype(np.int64)
                firsts[axis], spans[axis] = low, high - low + 1
        counts = np.prod(spans, axis=0)
        counts[counts > _MAX_CANDIDATES] = 0
        running = np.repeat(np.arange(len(counts)), counts)
        rest = np.arange(len(running)) - (counts.cumsum() - counts)[running]
        for axis, span in enumerate(spans):
            rest, offset = np.divmod(rest, span[running])
            firsts[axis] = firsts[axis][running] + offset
        return running, np.ravel_multi_index(firsts, shape), counts

    def loaded(self, load: Instr, threads: Array, found: Interval, mask: Array, counts: Array) -> Interval:
        if load.buffer in self.unsettled:
            return ANYTHING
        interval = np.zeros((2, len(mask)))
        interval[:, threads] = found
        if (counts != 1).any():
            np.minimum.at(interval[0], threads, found[0])
            np.maximum.at(interval[1], threads, found[1])
            unsure = self.threads[mask][counts != 1]
            low, high = interval[:, unsure]
            interval[:, unsure] = np.where(counts[counts != 1], between(low, high, load.dtype), ANYTHING)
        return interval
