"""Runs the iterations of a loop from last to first, each from the state that it started with.

This is logarithmic checkpointing. In base 2, the state before iteration 13 = 0b1101 is reached through checkpoints at
0, 8, 12 and 13. Stepping back from 12 restores the one at 8, and runs forward to 11, saving 10 on the way.

In base R, an iteration's checkpoint goes in the slot that is named by the place and the value of its lowest nonzero
digit. Lowering that digit by one gives an iteration whose slot is still intact. So n iterations need (R - 1) log_R n
slots and at most n log_R n recomputed iterations. If the derivative needs none of the state, all of this is dead code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from kernelpy.analysis.effects import has_effect, trip_count, written_cells
from kernelpy.analysis.uniformity import Divergence
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Buffer,
    Cell,
    Const,
    For,
    Id,
    Loop,
    Message,
    Position,
    Program,
    Space,
    Value,
    const,
    constants,
    fixed_buffer,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import bool_, i32
from kernelpy.passes.normalise_loops import emit_trip_count
from kernelpy.passes.vjp.exits import NO_BREAK, LoopExit
from kernelpy.passes.vjp.replay import Replay, State, copy, stored_arrays
from kernelpy.passes.vjp.saving import load_whole, store_whole, stored_shape
from kernelpy.passes.vjp.terms import gradient_type

_DIGIT_BITS = 2  # base 4. If local arrays must be saved too, memory matters more than time, and the base is 2.
_TOO_LONG = Message(
    "a while loop ran over 4,294,967,294 iterations, which is too many to reverse; write it as a for loop",
    OverflowError,
)


class ReverseLoop:
    def __init__(self, replay: Replay, loop: For | Loop, record: LoopExit) -> None:
        """It must be made just after the loop has been replayed, since it reads how the loop ended."""
        self.replay, self.b, self.loop, self.record = replay, replay.b, loop, record
        self.body = loop.body[:-1] if record.break_number else loop.body
        self.last_break = self.b.read(replay.cells[record.break_number]) if record.break_number else NO_BREAK
        if record.iterations:
            self.iterations = self.b.read(replay.cells[record.iterations])
        elif isinstance(loop, For):
            self.iterations = emit_trip_count(self.b, *map(replay.value, (loop.start, loop.stop, loop.step)))
        else:  # only a failed assertion ends it
            self.iterations = const(i32.unsigned, 0)

    def run(self, before: State, varying: Divergence, reverse: Callable[[Block], None]) -> None:
        """`varying` has the cells that differ between the threads of a workgroup."""
        b, replay, iterations = self.b, self.replay, self.iterations
        self._start(before)
        self.varying = varying
        self._allocate()
        self._save(const(i32, 0))
        replay.frozen.update(filter(None, [self.record.break_number]))
        with self._backwards() as following:
            iteration, is_last = b.emit(ops.SUB, following, 1), b.emit(ops.EQ, following, iterations)
            lowered = b.emit(ops.SUB, following, b.emit(ops.SHL_WRAPPING, 1, self._place(following)))
            start = b.emit(ops.SELECT, is_last, 0, lowered)
            self._load(self._slot(start))
            forward = b.add(For(Value(iteration.dtype, name="iteration"), start, iteration, const(iteration.dtype, 1)))
            with b.inside(forward.body):
                self._enter(forward.index, NO_BREAK)
                replay.block(self.body)
                self._save(self._slot(b.emit(ops.ADD, forward.index, 1)))
            self._enter(iteration, b.emit(ops.SELECT, is_last, self.last_break, NO_BREAK))
            reverse(self.body)
        replay.frozen.discard(self.record.break_number)

    def run_forwards(self, before: State, reverse: Callable[[Block], None]) -> None:
        """For a loop whose iterations can be reversed in any order. It needs no checkpoints."""
        b, replay, loop, record = self.b, self.replay, self.loop, self.record
        self._start(before)
        if isinstance(loop, For) and not record.break_number:
            new = replay.open_region(loop)
            with b.inside(new.body):
                if isinstance(new, For) and isinstance(new.step, Const) and new.step.value > 0:
                    distance = b.cast(b.emit(ops.SUB, new.index, new.start), self.iterations.dtype)
                    self._enter(b.emit(ops.FLOORDIV, distance, new.step.value), NO_BREAK)
                    replay.values[loop.index] = new.index
                return reverse(self.body)
        replay.frozen.update(filter(None, [record.break_number]))
        with b.counting(self.iterations, "iteration") as each:
            is_last = b.emit(ops.EQ, b.emit(ops.ADD, each.index, 1), self.iterations)
            self._enter(each.index, b.emit(ops.SELECT, is_last, self.last_break, NO_BREAK))
            reverse(self.body)
        replay.frozen.discard(record.break_number)

    def _start(self, before: State) -> None:
        self.replay.restore(before)
        self.before, self.own = before, self.replay.own_arrays(self.loop)
        if isinstance(self.loop, Loop):
            self.b.emit(ops.CHECK, self.b.emit(ops.NE, self.iterations, self.iterations.dtype.max), target=_TOO_LONG)

    @contextmanager
    def _backwards(self) -> Iterator[Value]:
        """Counts from the number of iterations down to 1.

        In `range(t, n, 256)` every thread counts from the same number, and skips an iteration that it lacks. Neighbours
        then stay on neighbouring elements, in a way that later passes can see.
        """
        b, loop = self.b, self.loop
        if not isinstance(loop, For) or self.record.iterations or not _starts_within_a_step(self.replay.program, loop):
            with b.counting(self.iterations, "undone") as back:
                yield b.emit(ops.SUB, self.iterations, back.index)
            return
        stop, step = map(self.replay.value, (loop.stop, loop.step))
        most = emit_trip_count(b, const(stop.dtype, 0), stop, step)
        with b.counting(most, "undone") as back:
            following = b.emit(ops.SUB, most, back.index)
            distance = b.emit(ops.MUL, b.cast(b.emit(ops.SUB, following, 1), step.dtype), step)
            with b.when(b.emit(ops.LT, loop.start, b.emit(ops.SUB, stop, distance))):
                yield following

    def _allocate(self) -> None:
        record, written = self.record, written_cells(self.body)
        cells = [
            c
            for c in self.before.cells
            if c in written and c not in (record.break_number, record.iterations, *record.steps)
        ]
        arrays = [array for array in stored_arrays(self.body) if array not in self.own]
        most = trip_count(self.loop) or self.iterations.dtype.max
        self.digit_bits = 1 if arrays else _DIGIT_BITS
        places, highest_digit = -(-most.bit_length() // self.digit_bits), 2**self.digit_bits - 1
        slots = 1 + min(most, places * highest_digit)

        def checkpoints(thing: Buffer | Cell, *shape: int) -> Buffer:
            return fixed_buffer(thing.dtype, f"{thing.name}_kept", Space.LOCAL, (slots, *shape), i32)

        self.cells = {cell: checkpoints(cell, *stored_shape(cell.shape)) for cell in cells}
        self.arrays = {array: checkpoints(array, *constants(array.shape)) for array in arrays}

    def _place(self, iteration: Value) -> Value:
        """The lowest bit of the lowest digit that is not 0."""
        return self.b.emit(ops.AND, self.b.emit(ops.CTZ, iteration), iteration.dtype.bits - self.digit_bits)

    def _slot(self, iteration: Value) -> Value:
        b, place, highest_digit = self.b, self._place(iteration), 2**self.digit_bits - 1
        digit = b.emit(ops.AND, b.emit(ops.SHR_WRAPPING, iteration, place), highest_digit)
        level = b.emit(ops.SHR_WRAPPING, place, self.digit_bits.bit_length() - 1)
        return b.cast(b.emit(ops.ADD, b.emit(ops.MUL, level, highest_digit), digit), i32)

    def _save(self, slot: Value) -> None:
        for cell, checkpoints in self.cells.items():
            store_whole(self.b, checkpoints, (slot,), self.b.read(self.replay.cells[cell]))
        for array, checkpoints in self.arrays.items():
            copy(self.b, array.shape, (self.replay.arrays[array],), (checkpoints, slot))

    def _load(self, slot: Value) -> None:
        b, cooperates = self.b, has_effect(self.body, Effect.COLLECTIVE)
        for cell, checkpoints in self.cells.items():
            value = load_whole(b, checkpoints, (slot,), cell.shape)
            if cooperates and cell not in self.varying:  # it may lead to a barrier, so it must be seen to be uniform
                wide = i32 if cell.dtype is bool_ else gradient_type(cell.dtype)
                value = b.cast(b.emit(ops.GROUP_MAX, b.cast(value, wide)), cell.dtype)
            b.write(self.replay.cells[cell], value)
        for array, checkpoints in self.arrays.items():
            copy(b, array.shape, (checkpoints, slot), (self.replay.arrays[array],))

    def _enter(self, iteration: Value, break_number: Value) -> None:
        """Sets the loop's index and its induction variables from the number of an iteration."""
        b, replay, loop = self.b, self.replay, self.loop

        def moved(start: Value, op: ops.Op, step: Value) -> Value:
            return b.emit(op, start, b.emit(ops.MUL, b.cast(iteration, start.dtype), replay.value(step)))

        if isinstance(loop, For):
            replay.values[loop.index] = moved(replay.value(loop.start), ops.ADD, loop.step)
        known = {cell: moved(self.before.cells[cell], *step) for cell, step in self.record.steps.items()}
        if self.record.break_number:
            known[self.record.break_number] = break_number
        replay.restore(State(known, {array: replace(array) for array in self.own}))


def _starts_within_a_step(program: Program, loop: For) -> bool:
    """Whether it starts at the thread's position, and steps over the other threads' positions."""
    start, step = loop.start, loop.step
    if not isinstance(start, Position) or start.id is Id.GROUP or has_effect(loop.body, Effect.COLLECTIVE):
        return False
    spans_workgroup = start.id is Id.LOCAL and isinstance(step, Const) and step.value >= start.group_size
    return spans_workgroup or step is program.grid[start.axis]
