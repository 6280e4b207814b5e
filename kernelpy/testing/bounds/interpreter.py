"""An interpreter that finds, for each element which a kernel writes, every value that a device may give it.

Each value has an interval beside it, unless it is exact. A thread whose condition could go either way
runs both sides *speculatively*, and what it writes there widens an interval rather than replacing it.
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
from kernelpy.testing.bounds.intervals import ANYTHING, Interval, between, exactly, hull, is_inexact
from kernelpy.testing.bounds.memory import BoundedMemory, collective
from kernelpy.testing.bounds.propagation import is_exact, propagate

_MAX_SPECULATIVE_ITERATIONS = 64  # a loop whose exit is uncertain need never end
_MAX_CANDIDATES = 16  # the elements that an inexact index may stand for before it stands for all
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
        self.expanded_updates: dict[Instr, Block] = {}

    def start_batch(self, first_group: int, groups: int) -> None:
        super().start_batch(first_group, groups)
        self.bounded = of_arguments(self.bounded)
        self.inexact: dict[Value | Cell, Interval | None] = {}
        self.forked = np.zeros(len(self.threads), bool)  # running both sides of some branch
        self.speculative_iterations = np.zeros(len(self.threads), int)
        self.has_speculated = False

    def bounded_memory(self, buffer: Buffer) -> BoundedMemory:
        if buffer not in self.bounded:
            self.bounded[buffer] = BoundedMemory(self.memory(buffer), buffer.dtype)
        return self.bounded[buffer]

    # Intervals

    def inexact_interval(self, value: Value | Cell) -> Interval | None:
        if value not in self.inexact and isinstance(value, Const | Param) and value.dtype.is_float:
            self.inexact[value] = self.rounded_constant(value) if self.accuracy.rounds_constants else None
        return self.inexact.get(value)

    def rounded_constant(self, constant: Value) -> Interval | None:
        """The numbers that round to a constant. One that needs few of its bits, such as 0.5 or 255, is exact."""
        (number,), (epsilon, *_) = exactly(self.value(constant)), precision(constant.dtype)
        half_its_bits = round(-math.log2(epsilon)) // 2 + 1
        if not np.ldexp(np.frexp(number)[0], half_its_bits) % 1 > 0:
            return None
        return between(number - abs(number) * epsilon, number + abs(number) * epsilon, constant.dtype)

    def interval(self, value: Value | Cell) -> Interval:
        inexact = self.inexact_interval(value)
        if inexact is not None:
            return inexact
        return exactly(self.values[value] if isinstance(value, Cell) else self.value(value))

    def for_all(self, interval: Interval) -> Interval:
        return np.broadcast_to(interval, (2, len(self.threads)))

    def set(self, value: Value | Cell, interval: Interval | None) -> None:
        self.inexact[value] = interval if interval is not None and is_inexact(interval).any() else None

    def is_speculative(self, mask: Array) -> Array:
        """The threads that are running both sides of a branch, or that may already have left a region."""
        speculative = self.forked
        for left in self.left.values() if self.has_speculated else ():
            speculative = speculative if left is None else speculative | left
        return speculative & mask

    # Control flow

    def branch(self, branch: If, mask: Array) -> Mask:
        condition = self.inexact_interval(branch.condition)
        if condition is None:
            return super().branch(branch, mask)
        taken, other = split(mask, condition[1] > 0)[0], split(mask, condition[0] > 0)[1]
        with self.forking(mask & is_inexact(condition)):
            return either(self.block(branch.then, taken), self.block(branch.otherwise, other))

    @contextmanager
    def forking(self, threads: Array) -> Iterator[None]:
        outer, self.forked = self.forked, self.forked | threads
        self.has_speculated |= bool(threads.any())
        yield
        self.forked = outer

    def count(self, loop: For, mask: Mask) -> Mask:
        for interval in [self.inexact_interval(bound) for bound in operands(loop)]:
            if interval is not None and mask is not None:
                mask = self.give_up(loop, mask, is_inexact(interval))
        return super().count(loop, mask)

    def iteration(self, loop: For | Loop, mask: Mask) -> Mask:
        if mask is not None and self.has_speculated:
            speculative = self.is_speculative(mask)
            self.speculative_iterations += speculative
            mask = self.give_up(loop, mask, speculative & (self.speculative_iterations > _MAX_SPECULATIVE_ITERATIONS))
        return super().iteration(loop, mask)

    def give_up(self, loop: For | Loop, mask: Array, which: Array) -> Mask:
        """Takes threads out of a loop, after one iteration that stands for any number. Returns those that stay."""
        leaving, staying = split(mask, which)
        if leaving is None:
            return staying
        self.left[loop] = either(self.left[loop], leaving)
        self.has_speculated = True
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
        if op.effect is not Effect.REPORT:  # a speculating thread may fail a check that no device fails
            super().instr(instr, mask)
        if op is ops.DECLARE:
            self.inexact[instr.cell] = self.inexact_interval(instr.args[0])
        elif op is ops.READ:
            self.inexact[instr] = self.inexact_interval(instr.cell)
        elif op.evaluate is not None:
            accuracy = self.accuracy.of(instr)
            if is_exact(instr, accuracy) and all(self.inexact_interval(arg) is None for arg in instr.args):
                self.inexact[instr] = None
            else:
                self.set(instr, propagate(instr, self.interval, self.values[instr], accuracy))
        elif op in (ops.SUBGROUP_SHUFFLE, ops.SUBGROUP_BALLOT):
            self.set(instr, self.exchanged(instr))
        elif op.effect is Effect.COLLECTIVE and op.combine is not None:
            self.set(instr, self.combined(instr))

    def written(self, write: Instr, mask: Array) -> Interval | None:
        cell, speculative = write.cell, self.is_speculative(mask)
        if speculative.any():
            old, new = self.interval(cell), self.interval(write.args[0])
            return np.where(speculative, hull(old, new, cell.dtype), np.where(mask, new, old))
        if mask.all() or (self.inexact_interval(cell) is None and self.inexact_interval(write.args[0]) is None):
            return self.inexact_interval(write.args[0])
        return np.where(mask, self.interval(write.args[0]), self.interval(cell))

    def combined(self, instr: Instr) -> Interval:
        op, operand = instr.op, self.for_all(self.interval(instr.args[0]))
        interval = self.by_group(op, lambda rows: collective(op, rows, instr.dtype, self.accuracy.of(instr)), operand)
        if op.combine is ops.ADD and instr.dtype.is_float:
            return interval
        return np.where(self.anywhere_in_group(op, is_inexact(operand)), interval, exactly(self.values[instr]))

    def exchanged(self, instr: Instr) -> Interval:
        op, operands = instr.op, [self.for_all(self.interval(arg)) for arg in instr.args]
        if op is ops.SUBGROUP_BALLOT:
            return np.where(self.anywhere_in_group(op, is_inexact(operands[0])), ANYTHING, exactly(self.values[instr]))
        moved = self.by_group(op, shuffled, operands[0], self.value(instr.args[1]))
        return np.where(is_inexact(operands[1]), ANYTHING, moved)

    # Memory

    def access(self, instr: Instr, mask: Array, index: Index) -> None:
        buffer, effect = instr.buffer, instr.op.effect
        shape, rank = self.memory(buffer).shape, len(buffer.shape)
        if 0 in shape:  # only a speculating thread gets here
            self.values[instr] = np.zeros((), buffer.dtype.dtype)
            return self.set(instr, ANYTHING)
        has_inexact_index = any(self.inexact_interval(arg) is not None for arg in instr.args[:rank])
        if has_inexact_index or self.has_speculated:
            index = tuple(np.clip(axis.astype(np.int64), 0, n - 1) for axis, n in zip(index, shape, strict=True))
        if effect is Effect.LOAD and not (has_inexact_index or buffer in self.bounded or buffer in self.unsettled):
            self.inexact[instr] = None
            return super().access(instr, mask, index)

        is_alone = buffer not in self.contended and buffer not in self.unsettled
        if isinstance(instr.op, AtomicUpdate) and is_alone and not (has_inexact_index or self.has_speculated):
            return self.update_alone(instr, instr.op, mask)

        memory = self.bounded_memory(buffer)
        super().access(instr, mask, index)
        running, elements, counts = self.candidates(instr, mask, index)
        threads = self.threads[mask][running]
        if effect is not Effect.STORE:
            self.set(instr, self.loaded(instr, threads, memory.intervals[:, elements], mask, counts))
        if effect is Effect.LOAD:
            return
        speculative = self.is_speculative(mask)[threads] | (counts[running] > 1)
        operand = self.for_all(self.interval(instr.args[-1]) if instr.args else ANYTHING)[:, threads]
        if effect is Effect.STORE:
            memory.store(elements, operand, speculative)
        else:
            if instr.op is ops.ATOMIC_CAS:
                speculative |= is_inexact(self.for_all(self.interval(instr.args[-2])))[threads]
            operand = np.where(buffer in self.unsettled, ANYTHING, operand)
            memory.atomic(instr.op, elements, operand, speculative, self.accuracy.of(instr))
            if buffer in self.contended or self.has_speculated or has_inexact_index:
                self.set(instr, ANYTHING)  # it depends on which threads came first
        memory.forget(np.unique(index[0][counts == 0]))

    def update_alone(self, instr: Instr, op: AtomicUpdate, mask: Array) -> None:
        """Where no two threads' atomics meet, an update is as good as a load, its arithmetic and a store."""
        if instr not in self.expanded_updates:
            b, element = Builder(), instr.indices
            new = op.emit(b, b.emit(ops.LOAD, *element, target=instr.buffer), *instr.args[len(element) :])
            b.emit(ops.STORE, *element, new, target=instr.buffer)
            self.expanded_updates[instr] = b.block
        self.block(self.expanded_updates[instr], mask)

    def candidates(self, instr: Instr, mask: Array, index: Index) -> tuple[Array, Array, Array]:
        """Pairs of a running thread and an element that it may mean, and how many each has: 0 for too many."""
        shape = self.memory(instr.buffer).shape
        firsts, spans = list(index), [np.ones(len(index[0]), np.int64)] * len(shape)
        for axis, arg in enumerate(instr.args[: len(shape) - 1], start=1):
            if (interval := self.inexact_interval(arg)) is not None:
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
