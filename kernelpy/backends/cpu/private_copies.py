"""Gives each worker its own copy of the arrays that a kernel only updates, and merges the copies afterwards.

A worker fills its copy with the identity when it first takes part. A second launch, `merge`, then combines the copies
that were used into the array. It updates only the elements that changed, so the gaps of a strided array are safe, and
it does so atomically.

The copies lie in one block, after a flag for each worker. Slots that follow the kernel's own say where.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from kernelpy.backends.cpu.assembly import I8, I32, I64, PTR, VOID, Function, Module, Operand, Type
from kernelpy.backends.cpu.atomics import update_atomically, update_in_words
from kernelpy.backends.cpu.instruction_set import constant, emit_op, stored_element
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.memory import CACHE_LINE
from kernelpy.backends.cpu.scheduling.schedule import Private
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.ir.updates import identity

_LANES = 16
_UNIT = 2048  # elements of each array, in a unit of `merge`


class Layout:
    """Of the block, for arrays of these spans: the offset of the lowest element, and the elements up to the highest."""

    def __init__(self, arrays: Sequence[Private], spans: Sequence[tuple[int, int]], workers: int) -> None:
        self.flag_bytes = self.nbytes = CACHE_LINE * workers
        self.units = max(-(-count // _UNIT) for _, count in spans)
        self._workers, self._copies = workers, []
        for private, (lowest, count) in zip(arrays, spans, strict=True):
            padded = -(-count // CACHE_LINE) * CACHE_LINE
            self._copies += [self.nbytes, lowest, padded]
            self.nbytes += workers * padded * private.array.dtype.itemsize

    def slots(self, address: int) -> bytes:
        return struct.pack(f"<{2 + len(self._copies)}q", address, self._workers, *self._copies)


class _Slots:
    """Reads what `Layout.slots` wrote."""

    def __init__(self, f: Function, arguments: Operand, first_slot: int) -> None:
        self.f, self.arguments, self.first_slot = f, arguments, first_slot
        self.block, self.workers = self.read(first_slot, PTR), self.read(first_slot + 1, I64)

    def read(self, slot: int, type: Type) -> Operand:
        return self.f.load(type, self.f.offset(self.arguments, I8, I64.constant(SLOT_BYTES * slot)))

    def flag(self, worker: Operand) -> Operand:
        return self.f.offset(self.block, I8, self.f.binary("mul", worker, CACHE_LINE))

    def is_used(self, worker: Operand) -> Operand:
        return self.f.binary("icmp ne", self.f.load(I8, self.flag(worker)), 0)

    def geometry(self, number: int) -> list[Operand]:
        """The address of the first copy, the offset of the array's lowest element, and the length of a copy."""
        start, lowest, length = (self.read(self.first_slot + 2 + 3 * number + field, I64) for field in range(3))
        return [self.f.offset(self.block, I8, start), lowest, length]


def _neutral(f: Function, private: Private) -> Operand:
    return f.splat(constant(identity(private.combine, private.array.dtype)), _LANES)


def claim(
    f: Function, arguments: Operand, first_slot: int, arrays: Sequence[Private], worker: Operand
) -> list[Operand]:
    """The address that stands for each array's own, in this worker."""
    slots, addresses = _Slots(f, arguments, first_slot), []
    is_ready = slots.is_used(worker)
    for number, private in enumerate(arrays):
        (copies, lowest, length), element = slots.geometry(number), Type(stored_element(private.array.dtype))
        own = f.offset(copies, element, f.binary("mul", worker, length))
        with f.unless(is_ready), f.stepping(I64.constant(0), length, _LANES, "element") as at:
            f.store(_neutral(f, private), f.offset(own, element, at))
        addresses.append(f.offset(own, element, f.binary("sub", I64.constant(0), lowest)))
    f.store(I8.constant(1), slots.flag(worker))
    return addresses


def define_merge(module: Module, machine: Machine, first_slot: int, arrays: Sequence[Private]) -> None:
    """It has the parameters of `run_units`."""
    f = Function(module)
    arguments, _, first, last, _ = (f.parameter(type, "") for type in (PTR, PTR, I64, I64, I64))
    slots = _Slots(f, arguments, first_slot)
    for number, private in enumerate(arrays):
        (copies, lowest, length), dtype, neutral = slots.geometry(number), private.array.dtype, _neutral(f, private)
        element, held = neutral.type.scalar, f.slot(neutral.type, "total")
        array = f.offset(slots.read(private.array.slot, PTR), element, lowest)
        stop = f.intrinsic("smin", f.binary("mul", last, _UNIT), length)
        with f.stepping(f.binary("mul", first, _UNIT), stop, _LANES, "element") as at:
            f.store(neutral, held)
            with f.repeat(I64.constant(0), slots.workers, "worker") as worker, f.when(slots.is_used(worker)):
                part = f.load(
                    neutral.type, f.offset(copies, element, f.binary("add", f.binary("mul", worker, length), at))
                )
                f.store(emit_op(f, private.combine, (f.load(neutral.type, held), part), dtype, dtype), held)
            _update_changed(f, machine, private, f.offset(array, element, at), f.load(neutral.type, held))
    f.end(f"ret {I32.constant(0)}")
    f.define("i32", "merge")


def _update_changed(f: Function, machine: Machine, private: Private, address: Operand, total: Operand) -> None:
    dtype, pair = private.array.dtype, (total, _neutral(f, private))
    has_changed = f.binary("icmp ne", *(f.convert("bitcast", x, f"i{dtype.bits}") for x in pair))

    def one_by_one() -> Operand:
        with LaneArithmetic(f, _LANES).each_lane([Lanes(total)], has_changed) as (lane, (term,)):
            update_atomically(f, f.offset(address, total.type.scalar, lane), private.combine, dtype, term)
        return Operand(VOID, "")

    update_in_words(f, machine, address, private.combine, dtype, total, f.all(has_changed), one_by_one)
