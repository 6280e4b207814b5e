"""Loads and stores for a vector of threads."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kernelpy.backends.cpu.assembly import I8, I32, PTR, VOID, Function, Operand, Type, sequence
from kernelpy.backends.cpu.instruction_set import stored_element
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.local_arrays import LocalArray, is_searched
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.records import MAX_STRIDE, Records
from kernelpy.backends.cpu.transposing import FOR_READING_SOON, Transposition
from kernelpy.ir.nodes import Buffer, Space
from kernelpy.ir.types import bool_, i32

CACHE_LINE = 64
_MAX_STACK_BYTES = 1 << 16  # a thread's stack can be as small as 512 KiB


class Pattern(enum.Enum):
    """Where the lanes of an access are."""

    UNIFORM = enum.auto()
    CONTIGUOUS = enum.auto()
    STRIDED = enum.auto()
    SEARCHED = enum.auto()  # each at its own element of a short local array
    SCATTERED = enum.auto()


class Place(NamedTuple):
    buffer: Buffer
    offset: Lanes


class Scratch:
    """Working memory for one call: on the stack while it is small, then in a block from the heap."""

    def __init__(self, f: Function, heap: Operand) -> None:
        self.f = f
        self.heap = heap
        self.stack_bytes = self.heap_bytes = 0

    def reserve(self, nbytes: int, name: str) -> Operand:
        nbytes = -(-nbytes // CACHE_LINE) * CACHE_LINE
        if self.stack_bytes + nbytes <= _MAX_STACK_BYTES:
            self.stack_bytes += nbytes
            return self.f.slot(f"[{nbytes} x i8]", name)
        self.heap_bytes += nbytes
        return self.f.at_entry(PTR, f"getelementptr i8, {self.heap}, i64 {self.heap_bytes - nbytes}", name)


class Memory:
    def __init__(
        self, lanes: LaneArithmetic, machine: Machine, addresses: dict[Buffer, Operand], *, threads_are_lanes: bool
    ) -> None:
        self.f, self.lanes, self.width = lanes.f, lanes, lanes.width
        self.machine, self.addresses, self.threads_are_lanes = machine, addresses, threads_are_lanes
        self._counts: dict[Operand, int] = {}  # of the lanes that are on, in the masks from `first_lanes`

    def first_lanes(self, count: int) -> Operand:
        """A constant mask, under which a contiguous access is that of a narrower vector."""
        mask = sequence("i1", [int(lane < count) for lane in range(self.width)])
        self._counts[mask] = min(count, self.width)
        return mask

    def pattern(self, buffer: Buffer, offset: Lanes, *, is_store: bool) -> Pattern:
        """How an access is made, as long as its offset's guard holds."""
        if self._is_interleaved(buffer):
            is_short = is_searched(buffer.size, buffer.dtype.itemsize, self.machine)
            return Pattern.CONTIGUOUS if offset.is_uniform else Pattern.SEARCHED if is_short else Pattern.SCATTERED
        if offset.is_uniform or (offset.base and offset.stride == 0 and not is_store):
            return Pattern.UNIFORM
        if offset.base and abs(offset.stride) == 1:
            return Pattern.CONTIGUOUS
        is_strided = offset.base and 1 < abs(offset.stride) <= MAX_STRIDE and buffer.space is not Space.SHARED
        return Pattern.STRIDED if is_strided else Pattern.SCATTERED

    def load(self, buffer: Buffer, offset: Lanes, mask: Operand | None) -> Lanes:
        f, type = self.f, Type(stored_element(buffer.dtype), self.width)
        pattern = self.pattern(buffer, offset, is_store=False)

        def gather(offsets: Operand | None = None) -> Operand:
            return self._masked("gather", type, self._addresses(buffer, offsets or self.lanes.vector(offset)), mask)

        def regular() -> Operand:
            if pattern is Pattern.UNIFORM:
                return f.splat(f.load(type.scalar, self._start(buffer, offset)), self.width)
            if pattern is Pattern.STRIDED:
                return self._records(buffer).load_strided(offset, 1)[0]
            return self._ordered(offset, self._move(buffer, type, offset, mask))

        if self._is_interleaved(buffer):
            loaded = self._local(buffer).load(offset, mask, gather)
        elif offset.is_uniform:
            loaded = f.load(type.scalar, self._start(buffer, offset))
        else:
            loaded = gather() if pattern is Pattern.SCATTERED else f.either(self._guard(offset, mask), regular, gather)
        value = f.binary("icmp ne", loaded, 0) if buffer.dtype is bool_ else loaded
        return Lanes(value) if loaded.type.width else Lanes.uniform(value)

    def store(self, buffer: Buffer, offset: Lanes, value: Lanes, mask: Operand | None) -> None:
        f, stored, pattern = self.f, stored_element(buffer.dtype), self.pattern(buffer, offset, is_store=True)
        if pattern is Pattern.UNIFORM:  # any one of the threads may win
            scalar = value.scalar if value.is_uniform else self.lanes.lane(value, self.lanes.first_lane(mask))
            f.store(f.convert("zext", scalar, stored), self._start(buffer, offset))
            return
        vector = f.convert("zext", self.lanes.vector(value), stored)

        def scatter(offsets: Operand | None = None) -> Operand:
            addresses = self._addresses(buffer, offsets or self.lanes.vector(offset))
            return self._masked("scatter", vector.type, addresses, mask, vector)

        def regular() -> Operand:
            if pattern is Pattern.STRIDED:
                return self._records(buffer).store_strided(offset, [vector])
            return self._move(buffer, vector.type, offset, mask, self._ordered(offset, vector))

        if self._is_interleaved(buffer):
            self._local(buffer).store(offset, vector, mask, scatter)
        elif pattern is Pattern.SCATTERED:
            scatter()
        else:
            f.either(self._guard(offset, mask), regular, scatter)

    def prefetch(self, buffer: Buffer, offset: Lanes) -> None:
        """Only lanes that are side by side are worth it."""
        if offset.base and offset.stride == 1:
            start = self._start(buffer, offset)
            for distance in range(0, self.width * buffer.dtype.itemsize, CACHE_LINE):
                line = self.f.offset(start, I8, I32.constant(distance))
                self.f.call(VOID, "llvm.prefetch.p0", line, *map(I32.constant, FOR_READING_SOON))

    def load_words(self, buffer: Buffer, offset: Lanes, mask: Operand | None) -> Lanes:
        """32 bits from a narrow element on: the same for every lane, or each lane's after the last's."""
        assert offset.is_uniform or (offset.stride * buffer.dtype.itemsize == 4 and offset.guard is None)
        words = replace(buffer, dtype=i32)
        self.addresses[words] = self._addresses(buffer, offset.scalar)
        return self.load(words, Lanes(None, I32.constant(0), stride=int(not offset.is_uniform)), mask)

    def load_pack(self, buffer: Buffer, offset: Lanes, count: int, mask: Operand | None) -> list[Lanes]:
        if offset.is_uniform:
            return [self.load(buffer, self._further(offset, field), mask) for field in range(count)]
        records = self._records(buffer)

        def scattered() -> list[Operand]:
            return records.load_scattered(self.lanes.vector(offset), count, mask)

        def shared_by_all() -> list[Operand]:
            fields = self.load_pack(buffer, Lanes.uniform(offset.scalar), count, mask)
            return list(map(self.lanes.vector, fields))

        if (pattern := self.pattern(buffer, offset, is_store=False)) is Pattern.UNIFORM:
            return list(map(Lanes, self.f.either_of_lists(offset.guard, shared_by_all, scattered)))
        if pattern is not Pattern.STRIDED:
            return list(map(Lanes, scattered()))
        fields = self.f.either_of_lists(
            self._guard(offset, mask),
            lambda: records.load_strided(offset, count),
            scattered if mask else lambda: records.load_seldom(self.lanes.vector(offset), count),
        )
        return list(map(Lanes, fields))

    def store_pack(self, buffer: Buffer, offset: Lanes, values: Sequence[Lanes], mask: Operand | None) -> None:
        if offset.is_uniform:
            for field, value in enumerate(values):
                self.store(buffer, self._further(offset, field), value, mask)
            return
        records, fields = self._records(buffer), list(map(self.lanes.vector, values))

        def scattered() -> Operand:
            return records.store_scattered(self.lanes.vector(offset), fields, mask)

        if self.pattern(buffer, offset, is_store=True) is Pattern.STRIDED:
            can_mask = self.machine.masks_for_free and offset.stride == len(fields) and offset.guard is None
            some = partial(records.store_some, offset, fields, mask) if mask and can_mask else scattered
            self.f.either(self._guard(offset, mask), lambda: records.store_strided(offset, fields), some)
        else:
            scattered()

    def copy_row(self, source: Place, stop: Lanes, destination: Place, mask: Operand | None) -> None:
        """One of the arrays is local. The lanes that are off may change their part of it."""
        f, is_store, lane = self.f, source.buffer.space is Space.LOCAL, self.lanes.first_lane(mask)
        local, row = (source, destination) if is_store else (destination, source)
        type = Type(stored_element(row.buffer.dtype), self.width)
        count = f.binary("sub", self.lanes.lane(stop, lane), self.lanes.lane(source.offset, lane))
        rows = self._addresses(row.buffer, self.lanes.vector(row.offset))
        if mask is not None:
            other = f.slot(f"[{local.buffer.size} x {type.scalar}]", "unused") if is_store else f.extract(rows, lane)
            rows = f.select(mask, rows, f.splat(other, self.width))
        start = f.offset(self.addresses[local.buffer], type, self.lanes.lane(local.offset, lane))
        Transposition(type, self.machine, is_store).copy(f, rows, start, f.convert("zext", count, "i64"))

    def _is_interleaved(self, buffer: Buffer) -> bool:
        return buffer.space is Space.LOCAL and self.threads_are_lanes

    def _local(self, buffer: Buffer) -> LocalArray:
        type = Type(stored_element(buffer.dtype), self.width)
        return LocalArray(self.lanes, self.machine, self.addresses[buffer], type, buffer.size)

    def _records(self, buffer: Buffer) -> Records:
        return Records(self.lanes, self.machine, self.addresses[buffer], Type(stored_element(buffer.dtype)))

    def _guard(self, offset: Lanes, mask: Operand | None) -> Operand | None:
        """A strided access needs every lane to be on."""
        return self.f.both(offset.guard, self.f.all(mask) if mask and abs(offset.stride) > 1 else None)

    def _further(self, offset: Lanes, elements: int) -> Lanes:
        return self.lanes.shifted(offset, offset.scalar.type.constant(elements))

    def _start(self, buffer: Buffer, offset: Lanes) -> Operand:
        """The lowest address of an affine index."""
        lowest = self.f.binary("sub", offset.scalar, self.width - 1) if offset.stride < 0 else offset.scalar
        return self._addresses(buffer, lowest)

    def _addresses(self, buffer: Buffer, offsets: Operand) -> Operand:
        return self.f.offset(self.addresses[buffer], Type(stored_element(buffer.dtype)), offsets)

    def _ordered(self, offset: Lanes, vector: Operand) -> Operand:
        return self.f.shuffle(vector, range(self.width)[::-1]) if offset.stride < 0 else vector

    def _move(
        self, buffer: Buffer, type: Type, offset: Lanes, mask: Operand | None, new: Operand | None = None
    ) -> Operand:
        """Loads a contiguous run of elements, or stores `new` there."""
        f, address = self.f, self._start(buffer, offset)

        def whole() -> Operand:
            return f.load(type, address) if new is None else f.store(new, address)

        if mask is None:
            return whole()
        mask = self._ordered(offset, mask)
        if count := self._counts.get(mask):
            if new is not None:
                return f.store(f.shuffle(new, range(count)), address)
            narrow = f.load(Type(type.element, count), address)
            zeros = Operand(narrow.type, "zeroinitializer")
            return f.shuffle(narrow, [min(lane, count) for lane in range(self.width)], zeros)

        def part() -> Operand:
            return self._masked("load" if new is None else "store", type, address, mask, new)

        return part() if self.machine.masks_for_free else f.either(f.all(mask), whole, part)

    def _masked(
        self, access: str, type: Type, address: Operand, mask: Operand | None, new: Operand | None = None
    ) -> Operand:
        mask = mask or type.of("i1").constant("true")
        if access == "store" and self.machine.vector_bits == 512 and type.element in ("i8", "i16", "i32"):
            # LLVM 22 folds a truncation into the store. If it then finds that one lane is on, it writes
            # that lane at its full width, over the elements that follow.
            mask = self.f.unrecognisable(mask)
        operands = [address, mask] if new is None else [address, mask, new]
        if self.machine.has_access(access, 8 * type.element_bytes):
            return self.f.masked(access, type, *operands)
        # LLVM expands it to a branch for each lane, so all the accesses share one copy.
        name = f"{access}.{type.suffix}"
        operands[1] = self.f.convert("sext", mask, "i8")  # LLVM 22 may abort on a call that passes a vector of i1
        if name not in self.f.module.definitions:
            shared = Function(self.f.module)
            given = [shared.parameter(x.type, "") for x in operands]
            result = shared.masked(access, type, given[0], shared.convert("trunc", given[1], "i1"), *given[2:])
            shared.end(f"ret {result}")
            shared.define(f"internal {result.type}", name, "noinline")
        return self.f.call(type if new is None else VOID, name, *operands)
