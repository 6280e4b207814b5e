"""Atomics for a vector of threads, one lane at a time. If the result is unused, lanes with one address are combined."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelpy.backends.cpu.assembly import I1, I32, VOID, Operand, Type, sequence
from kernelpy.backends.cpu.instruction_set import constant, emit_op, emit_reduction, stored_element
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Space, const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, bool_

_FOR_WRITING_SOON = 1, 3, 1  # the arguments of a prefetch: to write, into the nearest cache, data


class Atomics:
    def __init__(self, lanes: LaneArithmetic, addresses: dict[Buffer, Operand]) -> None:
        self.f, self.lanes, self.width = lanes.f, lanes, lanes.width
        self.addresses = addresses

    def apply(self, instr: Instr, args: Sequence[Lanes], mask: Operand | None, *, is_used: bool) -> Lanes:
        f, type, combine = self.f, Type(stored_element(instr.dtype), self.width), instr.op.combine
        if args[0].is_uniform and combine is not None and not is_used:
            total = self._reduce(combine, self.lanes.vector(args[1]), mask, instr.dtype)
            return Lanes.uniform(self._update(instr, args[0].scalar, total))
        if combine is not None and not is_used and instr.buffer.space is Space.GLOBAL:
            self._update_combining_neighbours(instr, combine, args, mask)
            return Lanes(Operand(type, "zeroinitializer"))
        olds = f.slot(type, "olds")
        f.store(Operand(type, "zeroinitializer"), olds)
        with self.lanes.each_lane(args, mask) as (lane, scalars):
            f.store(self._update(instr, *scalars), f.offset(olds, type.scalar, lane))
        found = f.load(type, olds)
        return Lanes(f.binary("icmp ne", found, 0) if instr.dtype is bool_ else found)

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
            vector = f.select(mask, vector, f.splat(constant(const(dtype, _identity(combine, dtype))), self.width))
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

        if instr.buffer.space is Space.SHARED:  # one system thread runs the whole workgroup
            old = f.load(type, address)
            f.store(updated(old), address)
            return old
        if dtype.is_integer and op is not ops.ATOMIC_CAS:
            name = "xchg" if op.combine is None else op.combine.name
            prefix = "u" if dtype.kind == "u" and op.combine in (ops.MIN, ops.MAX) else ""
            return f.emit(type, f"atomicrmw {prefix}{name} {address}, {operands[0]} seq_cst")
        retry, done = f.label("retry"), f.label("exchanged")
        f.start(retry)
        seen = f.emit(bits, f"load atomic {bits}, {address} seq_cst, align {dtype.itemsize}")
        old = f.convert("bitcast", seen, type.element)
        outcome = f.emit(
            Type(f"{{{bits}, i1}}"), f"cmpxchg weak {address}, {seen}, {as_bits(updated(old))} seq_cst seq_cst"
        )
        f.branch(f.emit(I1, f"extractvalue {outcome}, 1"), done, retry, likely=True)
        f.start(done)
        return old


def _identity(combine: Op, dtype: DType) -> float:
    if combine in (ops.MIN, ops.MAX):
        highest, lowest = (math.inf, -math.inf) if dtype.is_float else (dtype.max, dtype.min)
        return highest if combine is ops.MIN else lowest
    if combine is ops.AND:
        return -1 if dtype.kind == "i" else dtype.max
    return -0.0 if dtype.is_float else 0
