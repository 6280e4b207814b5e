"""Unrolls the short loops that index arrays, so that later passes see each access with its own constant offset.

    for c in range(3): out[i, c] = x[i, c]   ->   out[i, 0] = x[i, 0]; out[i, 1] = x[i, 1]; out[i, 2] = x[i, 2]

LLVM would unroll them too, but only after the accesses had become gathers.
"""

from __future__ import annotations

from kernelpy.analysis.effects import has_exits, trip_count
from kernelpy.backends.cpu.scheduling.example import SMALL
from kernelpy.ir.nodes import Block, Breakable, Buffer, For, Program, Statement, Value, const, constants
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import blocks, computed_from, instructions, loops, operands

_MAX_STATEMENTS = 3000  # that unrolling may add to a kernel


def unroll_short_loops(program: Program) -> Program:
    accesses = (instr for instr in instructions(program.body) if isinstance(instr.target, Buffer))
    chosen = _Choice(computed_from([index for access in accesses for index in access.indices], program.body))
    chosen.size(program.body)
    return _Unroll(program, chosen.loops).run() if chosen.loops else program


class _Choice:
    """Takes inner loops first, until there is no room left."""

    def __init__(self, indices: set[Value]) -> None:
        self.indices, self.room = indices, _MAX_STATEMENTS
        self.loops: set[Statement] = set()

    def size(self, block: Block) -> int:
        total = 0
        for statement in block:
            inner = sum(map(self.size, blocks(statement)))
            count = self.copies(statement) if isinstance(statement, For) else None
            if count and (count - 1) * inner <= self.room:
                self.room -= (count - 1) * inner
                self.loops.add(statement)
                inner *= count
            total += 1 + inner
        return total

    def copies(self, loop: For) -> int | None:
        count = trip_count(loop)
        if count is None or count > SMALL or loop.index not in self.indices:
            return None
        return None if has_exits(loop) or not self.loops.issuperset(loops(loop.body)) else count


class _Unroll(Rewriter):
    def __init__(self, program: Program, chosen: set[Statement]) -> None:
        super().__init__(program)
        self.chosen = chosen

    def region(self, old: Breakable) -> None:
        if old not in self.chosen or not isinstance(old, For):
            return super().region(old)
        for index in range(*constants(operands(old))):
            self.values[old.index] = const(old.index.dtype, index)
            self.block(old.body)
