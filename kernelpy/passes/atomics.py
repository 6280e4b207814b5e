"""Builds the atomics that a backend lacks from compare-and-swap, which every backend has for every dtype.

x[i] *= v   ->   old = x[i]; repeat old = atomic_cas(x, i, old, old * v) until it finds `old` unchanged
"""

from __future__ import annotations

from kernelpy.analysis.effects import has_effect
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, Instr, Loop, Program, Value
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.passes.target import Target


def lower_atomics(program: Program, target: Target) -> Program:
    return _LowerAtomics(program, target).run() if has_effect(program.body, Effect.ATOMIC) else program


class _LowerAtomics(Rewriter):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self.target = target

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        op, dtype = instr.op, instr.dtype
        if op.effect is not Effect.ATOMIC or op is ops.ATOMIC_CAS or self.target.is_legal(op, dtype, dtype, False):
            return super().instr(instr, args)
        if isinstance(op, AtomicUpdate) or dtype.bits < 32:
            return self.retry(instr, args)
        return self.b.emit(ops.ATOMIC_ADD if op is ops.ATOMIC_ADD_EXACT else op, *args, target=instr.buffer)

    def retry(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, buffer = self.b, instr.buffer
        element, operands = args[: len(buffer.shape)], args[len(buffer.shape) :]
        seen = b.declare("seen", b.emit(ops.LOAD, *element, target=buffer))
        loop = b.add(Loop())
        with b.inside(loop.body):
            old = b.read(seen)
            new = self.updated(instr.op, old, operands)
            with b.when(have_same_bits(b, new, old)):  # threads that change nothing need not take turns
                b.add(Break(loop))
            found = b.emit(ops.ATOMIC_CAS, *element, old, new, target=buffer)
            b.write(seen, found)
            with b.when(have_same_bits(b, found, old)):
                b.add(Break(loop))
        return b.read(seen)

    def updated(self, op: Op, old: Value, operands: tuple[Value, ...]) -> Value:
        if isinstance(op, AtomicUpdate):
            return op.emit(self.b, old, *operands)
        return self.b.emit(op.combine, old, *operands) if op.combine else operands[0]


def have_same_bits(b: Builder, *pair: Value) -> Value:
    return b.emit(ops.EQ, *(b.emit(ops.BITCAST, x, dtype=x.dtype.unsigned) if x.dtype.is_float else x for x in pair))
