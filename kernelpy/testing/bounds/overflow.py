"""Tells an infinity that comes from accumulating finite terms from one that is the kernel's fault."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from kernelpy.backends.reference.interpreter import Index, Interpreter
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Instr, Program, Value
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions, reachable

_SUMS = (ops.ADD, ops.SUB, ops.GROUP_SUM, ops.GROUP_SCAN, ops.SUBGROUP_SUM, ops.SUBGROUP_SCAN)
_GROWING = (ops.EXP, ops.EXP2, ops.EXPM1, ops.SINH, ops.COSH, ops.POW, ops.GAMMA, ops.I0, ops.I1)
_PASS_ON = (*_SUMS, ops.FMA, ops.NEG, ops.ABS, ops.MIN, ops.MAX, ops.SELECT, ops.CAST, ops.SUBGROUP_SHUFFLE)


class FunctionOverflowMasker(Interpreter):
    """Replaces each result of a maths function that overflows with 1. What is then finite had that cause."""

    def instr(self, instr: Instr, mask: Array) -> None:
        super().instr(instr, mask)
        if instr.op in _GROWING and instr.dtype.is_float:
            is_finite = np.all(np.broadcast_arrays(*(np.isfinite(self.value(arg)) for arg in instr.args)), axis=0)
            self.values[instr] = _masked(self.values[instr], is_finite & np.isinf(self.values[instr]))


class SumOverflowMasker(Interpreter):
    """Replaces each sum that overflows with 1. What is still not finite then has another cause.

    It does the same with a product that is only ever added up, since `fma` might not have overflowed.
    """

    def __init__(self, program: Program, block: bytes, grid: tuple[int, ...]) -> None:
        super().__init__(program, block, grid)
        self.computed_with = _computed_with(program)

    def instr(self, instr: Instr, mask: Array) -> None:
        super().instr(instr, mask)
        op = instr.op
        is_term = op in (ops.MUL, ops.FMA) and instr not in self.computed_with
        if instr.dtype.is_float and (op in _SUMS or op is ops.FMA or is_term):
            args = [self.value(arg) for arg in instr.args]
            if op is ops.FMA and not is_term:
                args.append(args[0] * args[1])
            is_finite = np.all(np.broadcast_arrays(*map(np.isfinite, args), mask)[:-1], axis=0)
            if op.effect is Effect.COLLECTIVE:
                is_finite = ~self.anywhere_in_group(op, ~is_finite)
            self.values[instr] = _masked(self.values[instr], is_finite)

    def access(self, instr: Instr, mask: Array, index: Index) -> None:
        if instr.op.combine not in (ops.ADD, ops.SUB) or not instr.dtype.is_float:
            return super().access(instr, mask, index)
        memory = self.memory(instr.buffer)
        elements = np.ravel_multi_index(index, memory.shape)
        is_finite = np.isfinite(memory[index]) & np.isfinite(self.of_running(instr.args[-1], mask))
        super().access(instr, mask, index)
        memory[index] = _masked(memory[index], ~np.isin(elements, elements[~is_finite]))


def _masked(results: Array, had_finite_terms: Array) -> Array:
    return np.where(had_finite_terms & ~np.isfinite(results), np.ones((), results.dtype), results)


def _computed_with(program: Program) -> set[Value | Cell | Buffer]:
    """All that reaches some float arithmetic other than a sum."""
    sources: defaultdict[Value | Cell | Buffer, list[Value | Cell | Buffer]] = defaultdict(list)
    pending: list[Value | Cell | Buffer] = []
    for instr in instructions(program.body):
        if isinstance(instr.target, Cell | Buffer):
            sources[instr].append(instr.target)
            sources[instr.target] += instr.args
        elif instr.op in _PASS_ON:
            sources[instr] += instr.args
            pending += instr.args[:2] if instr.op is ops.FMA else ()
        elif instr.dtype.is_float:
            pending += instr.args
    floats = {node: [source for source in some if source.dtype.is_float] for node, some in sources.items()}
    return reachable((node for node in pending if node.dtype.is_float), floats)
