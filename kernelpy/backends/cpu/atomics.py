"""Atomics for a vector of threads, one lane at a time. If the result is unused, lanes with one address are combined,
and floats at consecutive addresses share a compare-and-swap.

On memory that only this worker uses, an atomic is a plain load and store.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from kernelpy.backends.cpu.assembly import I1, I32, I64, VOID, Function, Operand, Type, sequence
from kernelpy.backends.cpu.instruction_set import constant, emit_op, emit_reduction, stored_element
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.memory import Memory
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Space
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, bool_, f32, f64
from kernelpy.ir.updates import identity

_FOR_WRITING_SOON = 1, 3, 1  # the arguments of a prefetch: to write, into the nearest cache, data


class Atomics:
    def __init__(self, memory: Memory, own_arrays: Container[Buffer]) -> None:
        self.f, self.lanes, self.width = memory.f, memory.lanes, memory.width
        self.memory, self.addresses, self.own_arrays = memory, memory.addresses, own_arrays

    def is_plain(self, instr: Instr) -> bool:
        return instr.buffer.space is Space.SHARED or instr.buffer in self.own_arrays  # one worker runs a workgroup

    def apply_once(self, instr: Instr, args: Sequence[Lanes]) -> Lanes:
        old = self._update(instr, *(arg.scalar for arg in args))
        return Lanes.uniform(self.f.binary("icmp ne", old, 0) if instr.dtype is bool_ else old)

    def apply(self, instr: Instr, args: Sequence[Lanes], mask: Operand | None, *, is_used: bool) -> Lanes:
        f, type, combine = self.f, Type(stored_element(instr.dtype), self.width), instr.op.combine
        if combine is not None and not is_used:
            self._combine(instr, combine, *args, mask=mask)
            return Lanes(Operand(type, "zeroinitializer"))
        olds = f.slot(type, "olds")
        f.store(Operand(type, "zeroinitializer"), olds)
        with self.lanes.each_lane(args, mask) as (lane, scalars):
            f.store(self._update(instr, *scalars), f.offset(olds, type.scalar, lane))
        found = f.load(type, olds)
        return Lanes(f.binary("icmp ne", found, 0) if instr.dtype is bool_ else found)

    def _combine(self, instr: Instr, combine: Op, offset: Lanes, operand: Lanes, *, mask: Operand | None) -> None:
        dtype, nothing = instr.dtype, Operand(VOID, "")

        def at_one_address() -> Operand:
            self._update(instr, offset.scalar, self._reduce(combine, self.lanes.vector(operand), mask, dtype))
            return nothing

        def at_consecutive_addresses() -> Operand:
            place = Lanes(None, offset.base, 1)
            pair = map(self.lanes.vector, (self.memory.load(instr.buffer, place, mask), operand))
            self.memory.store(instr.buffer, place, Lanes(emit_op(self.f, combine, [*pair], dtype, dtype)), mask)
            return nothing

        def anywhere() -> Operand:
            if not self.is_plain(instr):
                self._update_combining_neighbours(instr, combine, (offset, operand), mask)
                return nothing
            with self.lanes.each_lane((offset, operand), mask) as (_, scalars):
                self._update(instr, *scalars)
            return nothing

        def in_words() -> Operand:
            address = self.f.offset(self.addresses[instr.buffer], Type(stored_element(dtype)), offset.scalar)
            is_whole, terms = self.f.both(offset.guard, mask and self.f.all(mask)), self.lanes.vector(operand)
            return update_in_words(self.f, self.memory.machine, address, combine, dtype, terms, is_whole, anywhere)

        if offset.base and offset.stride == 0:
            self.f.either(offset.guard, at_one_address, anywhere)
        elif offset.base and offset.stride == 1 and self.is_plain(instr):
            self.f.either(offset.guard, at_consecutive_addresses, anywhere)
        elif offset.base and offset.stride == 1:
            in_words()
        else:
            anywhere()

    def _update_combining_neighbours(
        self, instr: Instr, combine: Op, args: Sequence[Lanes], mask: Operand | None
    ) -> None:
        """Neighbouring lanes with one address share an atomic: adding 1 at [3, 3, 3, 7] adds 3 at 3, and 1 at 7."""
        f, (offsets, totals) = self.f, map(self.lanes.vector, args)

        def earlier(vector: Operand, distance: int) -> Operand:
            return f.shuffle(vector, [max(lane - distance, 0) for lane in range(self.width)])

        # Whether each lane has the address of the lane before it.
        joins = f.binary("icmp ne", sequence("i32", range(self.width)), 0)
        joins = f.binary("and", joins, f.binary("icmp eq", offsets, earlier(offsets, 1)))
        if mask is not None:
            joins = f.binary("and", joins, f.binary("and", mask, earlier(mask, 1)))
        has_duplicates = f.any(joins)
        with f.when(f.invert(has_duplicates)):
            self._update_each(instr, offsets, totals, mask)
        with f.when(has_duplicates):
            is_last = f.both(mask, f.invert(f.shuffle(joins, [*range(1, self.width), 0])))
            for distance in (1 << step for step in range((self.width - 1).bit_length())):  # a segmented scan
                combined = emit_op(f, combine, (earlier(totals, distance), totals), instr.dtype, instr.dtype)
                totals, joins = f.select(joins, combined, totals), f.binary("and", joins, earlier(joins, distance))
            self._update_each(instr, offsets, totals, is_last)

    def _update_each(self, instr: Instr, offsets: Operand, values: Operand, mask: Operand | None) -> None:
        with self.lanes.each_lane([Lanes(offsets)], mask) as (_, (offset,)):  # prefetches overlap; atomics do not
            address = self.f.offset(self.addresses[instr.buffer], values.type.scalar, offset)
            self.f.call(VOID, "llvm.prefetch.p0", address, *map(I32.constant, _FOR_WRITING_SOON))
        with self.lanes.each_lane([Lanes(offsets), Lanes(values)], mask) as (_, scalars):
            self._update(instr, *scalars)

    def _reduce(self, combine: Op, vector: Operand, mask: Operand | None, dtype: DType) -> Operand:
        f = self.f
        if mask is not None:
            vector = f.select(mask, vector, f.splat(constant(identity(combine, dtype)), self.width))
        return emit_reduction(f, combine, vector, dtype)

    def _update(self, instr: Instr, offset: Operand, *operands: Operand) -> Operand:
        """One thread's atomic. It returns the old element, as memory holds it."""
        f, op, dtype = self.f, instr.op, instr.dtype
        type, bits = Type(stored_element(dtype)), Type(f"i{dtype.bits}")
        address = f.offset(self.addresses[instr.buffer], type, offset)

        def as_bits(x: Operand) -> Operand:
            return f.convert("bitcast", x, bits.element)

        def updated(old: Operand) -> Operand:
            if dtype is bool_:  # it has only compare-and-swap, and any byte but 0 is true
                is_expected = f.binary("icmp eq", f.binary("icmp ne", old, 0), operands[0])
                return f.select(is_expected, f.convert("zext", operands[1], type.element), old)
            if op is ops.ATOMIC_CAS:
                return f.select(f.binary("icmp eq", as_bits(old), as_bits(operands[0])), operands[1], old)
            return emit_op(f, op.combine, (old, operands[0]), dtype, dtype) if op.combine else operands[0]

        if self.is_plain(instr):
            old = f.load(type, address)
            f.store(updated(old), address)
            return old
        if op.combine:
            return update_atomically(f, address, op.combine, dtype, operands[0])
        if dtype.is_integer and op is ops.ATOMIC_EXCHANGE:
            return f.emit(type, f"atomicrmw xchg {address}, {operands[0]} seq_cst")
        return _compare_and_swap(f, address, dtype, updated)


def update_atomically(f: Function, address: Operand, combine: Op, dtype: DType, term: Operand) -> Operand:
    if not dtype.is_integer:
        return _compare_and_swap(f, address, dtype, lambda old: emit_op(f, combine, (old, term), dtype, dtype))
    prefix = "u" if dtype.kind == "u" and combine in (ops.MIN, ops.MAX) else ""
    return f.emit(term.type, f"atomicrmw {prefix}{combine.name} {address}, {term} seq_cst")


def update_in_words(
    f: Function,
    machine: Machine,
    address: Operand,
    combine: Op,
    dtype: DType,
    terms: Operand,
    is_whole: Operand | None,
    one_by_one: Callable[[], Operand],
) -> Operand:
    """Updates consecutive floats, as many at once as a compare-and-swap takes, if they are aligned and all wanted."""
    size = machine.atomic_bytes
    count, word = size // dtype.itemsize, Type(f"i{8 * size}")
    if dtype not in (f32, f64) or count == 1 or terms.type.width % count:
        return one_by_one()
    floats, held = Type(terms.type.element, count), f.slot(terms.type, "terms")

    def update() -> Operand:
        f.store(terms, held)
        with f.repeat(I64.constant(0), I64.constant(terms.type.width // count), "word") as number:
            at, retry, done = f.offset(address, word, number), f.label("retry"), f.label("exchanged")
            f.start(retry)
            # The read may be torn, and the exchange then fails.
            seen = f.emit(word, f"freeze {f.emit(word, f'load volatile {word}, {at}, align {size}')}")
            pair = f.emit(floats, f"bitcast {seen} to {floats}"), f.load(floats, f.offset(held, word, number))
            new = f.emit(word, f"bitcast {emit_op(f, combine, pair, dtype, dtype)} to {word}")
            f.branch(_exchanged(f, at, seen, new), done, retry, likely=True)
            f.start(done)
        return Operand(VOID, "")

    is_aligned = f.binary("icmp eq", f.binary("and", f.convert("ptrtoint", address, "i64"), size - 1), 0)
    return f.either(f.both(is_whole, is_aligned), update, one_by_one)


def _exchanged(f: Function, address: Operand, seen: Operand, new: Operand) -> Operand:
    outcome = f.emit(Type(f"{{{seen.type}, i1}}"), f"cmpxchg weak {address}, {seen}, {new} seq_cst seq_cst")
    return f.emit(I1, f"extractvalue {outcome}, 1")


def _compare_and_swap(f: Function, address: Operand, dtype: DType, updated: Callable[[Operand], Operand]) -> Operand:
    bits, retry, done = Type(f"i{dtype.bits}"), f.label("retry"), f.label("exchanged")
    f.start(retry)
    seen = f.emit(bits, f"load atomic {bits}, {address} seq_cst, align {dtype.itemsize}")
    old = f.convert("bitcast", seen, stored_element(dtype))
    new = f.convert("bitcast", updated(old), bits.element)
    f.branch(_exchanged(f, address, seen, new), done, retry, likely=True)
    f.start(done)
    return old
