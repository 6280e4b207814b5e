"""Loads and stores for a vector of threads."""

from __future__ import annotations

from kernelpy.backends.cpu.assembly import I32, PTR, VOID, Function, Operand, Type, sequence
from kernelpy.backends.cpu.instruction_set import stored_element
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.ir.nodes import Buffer, Space
from kernelpy.ir.types import bool_

CACHE_LINE = 64
_MAX_STACK_BYTES = 1 << 16  # a thread's stack can be as small as 512 KiB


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
    def __init__(self, lanes: LaneArithmetic, machine: Machine) -> None:
        self.f, self.lanes, self.width = lanes.f, lanes, lanes.width
        self.machine = machine
        self.addresses: dict[Buffer, Operand] = {}
        self._counts: dict[Operand, int] = {}  # of the lanes that are on, in the masks from `first_lanes`

    def first_lanes(self, count: int) -> Operand:
        """A constant mask, under which a contiguous access is that of a narrower vector."""
        mask = sequence("i1", [int(lane < count) for lane in range(self.width)])
        self._counts[mask] = min(count, self.width)
        return mask

    def load(self, buffer: Buffer, offset: Lanes, mask: Operand | None) -> Lanes:
        f, type = self.f, Type(stored_element(buffer.dtype), self.width)
        offset = self._interleaved(buffer, offset)

        def gather() -> Operand:
            return self._masked("gather", type, self._addresses(buffer, offset), mask)

        def contiguous() -> Operand:
            if offset.stride == 0:
                return f.splat(f.load(type.scalar, self._start(buffer, offset)), self.width)
            return self._ordered(offset, self._move(buffer, type, offset, mask))

        if offset.is_uniform:
            loaded = f.load(type.scalar, self._start(buffer, offset))
        else:
            loaded = f.either(offset.guard, contiguous, gather) if offset.base and abs(offset.stride) <= 1 else gather()
        value = f.binary("icmp ne", loaded, 0) if buffer.dtype is bool_ else loaded
        return Lanes.uniform(value) if offset.is_uniform else Lanes(value)

    def store(self, buffer: Buffer, offset: Lanes, value: Lanes, mask: Operand | None) -> None:
        f, stored = self.f, stored_element(buffer.dtype)
        offset = self._interleaved(buffer, offset)
        if offset.is_uniform:  # any one of the threads may win
            scalar = value.scalar if value.is_uniform else self.lanes.lane(value, self.lanes.first_lane(mask))
            f.store(f.convert("zext", scalar, stored), self._start(buffer, offset))
            return
        vector = f.convert("zext", self.lanes.vector(value), stored)

        def scatter() -> Operand:
            return self._masked("scatter", vector.type, self._addresses(buffer, offset), mask, vector)

        def contiguous() -> Operand:
            return self._move(buffer, vector.type, offset, mask, self._ordered(offset, vector))

        if offset.base and abs(offset.stride) == 1:
            f.either(offset.guard, contiguous, scatter)
        else:
            scatter()

    def _interleaved(self, buffer: Buffer, offset: Lanes) -> Lanes:
        """A local array holds each element for all the lanes side by side."""
        if buffer.space is not Space.LOCAL:
            return offset
        if offset.is_uniform:
            return Lanes(None, self.f.binary("mul", offset.scalar, self.width), 1)
        rows = self.f.binary("mul", self.lanes.vector(offset), self.width)
        return Lanes(self.f.binary("add", rows, self.lanes.vector(Lanes(None, rows.type.scalar.constant(0), 1))))

    def _start(self, buffer: Buffer, offset: Lanes) -> Operand:
        """The lowest address of an affine index."""
        lowest = self.f.binary("sub", offset.scalar, self.width - 1) if offset.stride < 0 else offset.scalar
        return self.f.offset(self.addresses[buffer], Type(stored_element(buffer.dtype)), lowest)

    def _addresses(self, buffer: Buffer, offset: Lanes) -> Operand:
        return self.f.offset(self.addresses[buffer], Type(stored_element(buffer.dtype)), self.lanes.vector(offset))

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
        if buffer.space is Space.LOCAL:  # no other thread uses it, and LLVM can keep plain accesses in registers
            new = new and f.select(mask, new, f.load(type, address))
            return whole()

        def part() -> Operand:
            return self._masked("load" if new is None else "store", type, address, mask, new)

        # Only AVX-512 masks an access for free.
        return part() if self.machine.vector_bits == 512 else f.either(f.all(mask), whole, part)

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
            return _masked_intrinsic(self.f, access, type, *operands)
        # LLVM expands it to a branch for each lane, so all the accesses share one copy.
        name = f"{access}.{type.suffix}"
        if name not in self.f.module.definitions:
            shared = Function(self.f.module)
            result = _masked_intrinsic(shared, access, type, *(shared.parameter(x.type, "") for x in operands))
            shared.end(f"ret {result}")
            shared.define(f"internal {result.type}", name, "noinline")
        return self.f.call(type if new is None else VOID, name, *operands)


def _masked_intrinsic(
    f: Function, access: str, type: Type, address: Operand, mask: Operand, new: Operand | None = None
) -> Operand:
    name, alignment = f"llvm.masked.{access}.{type.suffix}.{address.type.suffix}", I32.constant(type.element_bytes)
    if new is None:
        return f.call(type, name, address, alignment, mask, Operand(type, "zeroinitializer"))
    return f.call(VOID, name, new, address, alignment, mask)
