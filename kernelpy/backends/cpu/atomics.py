"""Atomics for a vector of threads, one lane at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelpy.backends.cpu.assembly import I1, I32, VOID, Operand, Type
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.spellings import constant, element, spell
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Space, const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType

_FOR_WRITING_SOON = 1, 3, 1  # the arguments of a prefetch: to write, into the nearest cache, data


class Atomics:
    def __init__(self, lanes: LaneArithmetic, addresses: dict[Buffer, Operand]) -> None:
        self.f, self.lanes, self.width = lanes.f, lanes, lanes.width
        self.addresses = addresses

    def apply(self, instr: Instr, args: Sequence[Lanes], mask: Operand | None, *, is_used: bool) -> Lanes:
        f, type, combine = self.f, Type(element(instr.dtype), self.width), instr.op.combine
        if args[0].is_uniform and combine is not None and not is_used:
            total = self._reduce(combine, self.lanes.vector(args[1]), mask, instr.dtype)
            return Lanes.uniform(self._update(instr, args[0].scalar, total))
        if combine is not None and not is_used and instr.buffer.space is Space.GLOBAL:
            self._update_in_runs(instr, combine, args, mask)
            return Lanes(Operand(type, "zeroinitializer"))
        olds = f.slot(type, "olds")
        f.store(Operand(type, "zeroinitializer"), olds)
        with self.lanes.each_lane(args, mask) as (lane, scalars):
            f.store(self._update(instr, *scalars), f.offset(olds, type.scalar, lane))
        return Lanes(f.load(type, olds))

    def _update_in_runs(self, instr: Instr, combine: Op, args: Sequence[Lanes], mask: Operand | None) -> None:
        """Neighbouring lanes with one address share an atomic, which costs more than all the rest."""
        f, dtype, type = self.f, instr.dtype, Type(element(instr.dtype))
        offset_type = self.lanes.vector(args[0]).type.scalar
        is_open, place, total = f.slot(I1, "in_run"), f.slot(offset_type, "place"), f.slot(type, "total")

        def close() -> None:
            with f.when(f.load(I1, is_open)):
                self._update(instr, f.load(offset_type, place), f.load(type, total))

        with self.lanes.each_lane(args[:1], mask) as (_, (offset,)):  # an atomic waits alone for its cache line
            address = f.offset(self.addresses[instr.buffer], type, offset)
            f.call(VOID, "llvm.prefetch.p0", address, *map(I32.constant, _FOR_WRITING_SOON))
        f.store(I1.constant(0), is_open)
        f.store(offset_type.constant(0), place)
        nothing = constant(const(dtype, _identity(combine, dtype)))
        f.store(nothing, total)
        with self.lanes.each_lane(args, mask) as (_, (offset, value)):
            with f.when(f.binary("icmp ne", offset, f.load(offset_type, place))):
                close()
                f.store(nothing, total)
            f.store(spell(f, combine, (f.load(type, total), value), dtype, dtype), total)
            f.store(offset, place)
            f.store(I1.constant(1), is_open)
        close()

    def _reduce(self, combine: Op, vector: Operand, mask: Operand | None, dtype: DType) -> Operand:
        f = self.f
        if mask is not None:
            vector = f.select(mask, vector, f.splat(constant(const(dtype, _identity(combine, dtype))), self.width))
        while (width := vector.type.width) > 1:
            halves = [f.shuffle(vector, range(start, start + width // 2)) for start in (0, width // 2)]
            vector = spell(f, combine, halves, dtype, dtype)
        return f.extract(vector, I32.constant(0))

    def _update(self, instr: Instr, offset: Operand, *operands: Operand) -> Operand:
        """One thread's atomic. It returns the old element."""
        f, op, dtype = self.f, instr.op, instr.dtype
        type, bits = Type(element(dtype)), Type(f"i{dtype.bits}")
        address = f.offset(self.addresses[instr.buffer], type, offset)

        def as_bits(x: Operand) -> Operand:
            return f.convert("bitcast", x, bits.element)

        def updated(old: Operand) -> Operand:
            if op is ops.ATOMIC_CAS:
                return f.select(f.binary("icmp eq", as_bits(old), as_bits(operands[0])), operands[1], old)
            return spell(f, op.combine, (old, operands[0]), dtype, dtype) if op.combine else operands[0]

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
