"""Finds how tiles change along their rows, within each aligned run of a few columns.

    column = 64 * k + tile_index(1, 64)      counts: a multiple of 8, plus 0 to 7
    tap = column // 16                       is constant
    channel = column % 16                    counts

So `x[tap, channel]` gathers whole runs of neighbouring elements, which need one address and one mask each.
"""

from __future__ import annotations

from kernelpy.analysis.alignment import Alignment
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Program, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.traversal import instructions


class Contiguity:
    def __init__(self, program: Program, run: int) -> None:
        """`run` is a power of two."""
        self.run, self._alignment = run, Alignment(program)
        self._constant: set[Value] = set()
        self._counting: set[Value] = set()
        for instr in instructions(program.body):
            if self.is_constant(instr):
                continue
            if self._stays_constant(instr):
                self._constant.add(instr)
            elif instr.dtype.is_integer and self._starts_counting(instr):
                self._counting.add(instr)

    def is_constant(self, value: Value) -> bool:
        return value.shape[1:] in ((), (1,)) or value in self._constant

    def counts(self, value: Value) -> bool:
        """Whether each run starts at a multiple of its length, and goes up by one. It never wraps within a run."""
        return value in self._counting

    def _is_multiple(self, value: Value) -> bool:
        return self.is_constant(value) and self._alignment.of(value) % self.run == 0

    def _stays_constant(self, instr: Instr) -> bool:
        op, args = instr.op, instr.args
        is_elementwise = op in (ops.LOAD, ops.TILE_FILL) or (op.effect is Effect.NONE and op.rule is not Rule.TILE)
        if is_elementwise and all(map(self.is_constant, args)):
            return True
        if op is ops.LE:
            return self._is_multiple(args[0]) and self.counts(args[1])
        if len(args) != 2 or not self.counts(args[0]):
            return False
        if op is ops.SHR_WRAPPING:
            return isinstance(args[1], Const) and 1 << args[1].value % instr.dtype.bits >= self.run
        if op is ops.FLOORDIV:
            may_be_negative = args[1].value < 0 if isinstance(args[1], Const) else instr.dtype.kind == "i"
            return not may_be_negative and self._is_multiple(args[1])
        return op in (ops.LT, ops.IN_RANGE) and self._is_multiple(args[1])

    def _starts_counting(self, instr: Instr) -> bool:
        op, args = instr.op, instr.args
        if op is ops.TILE_INDEX:
            return instr.shape[0] == 1
        if op is ops.ADD:
            return any(self.counts(x) and self._is_multiple(y) for x, y in (args, args[::-1]))
        if op is ops.SELECT:
            return self.is_constant(args[0]) and self.counts(args[1]) and self.counts(args[2])
        if not args or not self.counts(args[0]):
            return False
        if op in (ops.AND, ops.MOD) and isinstance(args[1], Const):
            kept = args[1].value + (op is ops.AND)
            return bool(kept % self.run == 0 and (kept > 0 or op is ops.AND))
        return op is ops.CAST or (op in (ops.SUB, ops.WRAP) and self._is_multiple(args[1]))
