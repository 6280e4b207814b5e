"""Visits the trips of a loop from last to first, each with the state that it started from.

Write a trip's number in base R. The state before the trip is kept in a slot that its lowest digit other than 0
names: one slot for each place and each value of that digit. To step back from trip k, lower that digit by one, which
gives a trip whose slot is still intact, and run forward to k - 1. So n trips need (R - 1) log_R n slots and at most
n log_R n repeated trips. If the derivative needs none of the state, all of this is dead code.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kernelpy.analysis.effects import has_effect, trip_count, written_cells
from kernelpy.analysis.uniformity import Divergence
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, For, Loop, Message, Space, Value, const, constants, fixed_buffer
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import bool_, i32
from kernelpy.passes.normalise_loops import emit_trip_count
from kernelpy.passes.vjp.exits import NO_BREAK, Record
from kernelpy.passes.vjp.replay import Replay, State, copy, stored_arrays
from kernelpy.passes.vjp.terms import gradient_type

_DIGIT_BITS = 2  # with only numbers to keep. With arrays, memory counts for more than time, and the base is 2.
_TOO_LONG = Message(
    "a while loop made over 4,294,967,294 trips, which is too many to reverse; write it as a for loop", OverflowError
)


class Rewind:
    def __init__(self, replay: Replay, loop: For | Loop, record: Record) -> None:
        """Call it just after the loop has been replayed."""
        self.replay, self.b, self.loop, self.record = replay, replay.b, loop, record
        self.body = loop.body[:-1] if record.reach else loop.body
        self.last_reach = self.b.read(replay.cells[record.reach]) if record.reach else NO_BREAK
        if record.trips:
            self.trips = self.b.read(replay.cells[record.trips])
        elif isinstance(loop, For):
            self.trips = emit_trip_count(self.b, *map(replay.value, (loop.start, loop.stop, loop.step)))
        else:  # only a failed assertion ends it
            self.trips = const(i32.unsigned, 0)

    def run(self, before: State, varying: Divergence, reverse: Callable[[Block], None]) -> None:
        """`varying` has the cells that differ between the threads of a workgroup."""
        b, replay, trips = self.b, self.replay, self.trips
        replay.restore(before)
        self.before, self.varying = before, varying
        self._allocate()
        if isinstance(self.loop, Loop):
            b.emit(ops.CHECK, b.emit(ops.NE, trips, trips.dtype.max), target=_TOO_LONG)
        self._save(const(i32, 0))
        replay.frozen.update(filter(None, [self.record.reach]))
        with b.counting(trips, "undone") as back:
            following = b.emit(ops.SUB, trips, back.index)
            trip = b.emit(ops.SUB, following, 1)
            is_last = b.emit(ops.EQ, back.index, 0)
            lowered = b.emit(ops.SUB, following, b.emit(ops.SHL_WRAPPING, 1, self._place(following)))
            start = b.emit(ops.SELECT, is_last, 0, lowered)
            self._load(self._slot(start))
            forward = b.add(For(Value(trip.dtype, name="trip"), start, trip, const(trip.dtype, 1)))
            with b.inside(forward.body):
                self._enter(forward.index, NO_BREAK)
                replay.block(self.body)
                self._save(self._slot(b.emit(ops.ADD, forward.index, 1)))
            self._enter(trip, b.emit(ops.SELECT, is_last, self.last_reach, NO_BREAK))
            reverse(self.body)
        replay.frozen.discard(self.record.reach)

    def _allocate(self) -> None:
        record, written = self.record, written_cells(self.body)
        self.own = self.replay.own_arrays(self.loop)
        cells = [c for c in self.before.cells if c in written and c not in (record.reach, record.trips, *record.steps)]
        arrays = [array for array in stored_arrays(self.body) if array not in self.own]
        most = trip_count(self.loop) or self.trips.dtype.max
        self.digit_bits = 1 if arrays else _DIGIT_BITS
        places, highest_digit = -(-most.bit_length() // self.digit_bits), 2**self.digit_bits - 1
        slots = 1 + min(most, places * highest_digit)

        def kept(thing: Buffer | Value, *shape: int) -> Buffer:
            return fixed_buffer(thing.dtype, f"{thing.name}_kept", Space.LOCAL, (slots, *shape), i32)

        self.cells = {cell: kept(Value(cell.dtype, name=cell.name)) for cell in cells}
        self.arrays = {array: kept(array, *constants(array.shape)) for array in arrays}

    def _place(self, trip: Value) -> Value:
        """The lowest bit of the lowest digit that is not 0."""
        return self.b.emit(ops.AND, self.b.emit(ops.CTZ, trip), trip.dtype.bits - self.digit_bits)

    def _slot(self, trip: Value) -> Value:
        b, place, highest_digit = self.b, self._place(trip), 2**self.digit_bits - 1
        digit = b.emit(ops.AND, b.emit(ops.SHR_WRAPPING, trip, place), highest_digit)
        level = b.emit(ops.SHR_WRAPPING, place, self.digit_bits.bit_length() - 1)
        return b.cast(b.emit(ops.ADD, b.emit(ops.MUL, level, highest_digit), digit), i32)

    def _save(self, slot: Value) -> None:
        for cell, kept in self.cells.items():
            self.b.emit(ops.STORE, slot, self.b.read(self.replay.cells[cell]), target=kept)
        for array, kept in self.arrays.items():
            copy(self.b, array.shape, (self.replay.arrays[array],), (kept, slot))

    def _load(self, slot: Value) -> None:
        b, cooperates = self.b, has_effect(self.body, Effect.COLLECTIVE)
        for cell, kept in self.cells.items():
            value = b.emit(ops.LOAD, slot, target=kept)
            if cooperates and cell not in self.varying:  # it may lead to a barrier, so it must be seen to be uniform
                wide = i32 if cell.dtype is bool_ else gradient_type(cell.dtype)
                value = b.cast(b.emit(ops.GROUP_MAX, b.cast(value, wide)), cell.dtype)
            b.write(self.replay.cells[cell], value)
        for array, kept in self.arrays.items():
            copy(b, array.shape, (kept, slot), (self.replay.arrays[array],))

    def _enter(self, trip: Value, reach: Value) -> None:
        """Sets what follows from the number of a trip."""
        b, replay, loop = self.b, self.replay, self.loop

        def moved(start: Value, op: ops.Op, step: Value) -> Value:
            return b.emit(op, start, b.emit(ops.MUL, b.cast(trip, start.dtype), replay.value(step)))

        if isinstance(loop, For):
            replay.values[loop.index] = moved(replay.value(loop.start), ops.ADD, loop.step)
        known = {cell: moved(self.before.cells[cell], *step) for cell, step in self.record.steps.items()}
        if self.record.reach:
            known[self.record.reach] = reach
        replay.restore(State(known, {array: replace(array) for array in self.own}))
