"""Decides which values are printed where they are used, so that generated source reads like the user's.

t = load x, i; u = mul a, t; store out, i, u   ->   out[i] = a * x[i];
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict

from kernelpy.analysis.effects import read_only_arrays, use_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, If, Instr, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import all_blocks, instructions, operands, walk
from kernelpy.ir.types import PackType

_MAX_DEPTH = 5


def inlined_values(program: Program) -> set[Value]:
    """Unnamed pure values with one use in their own block, and reads of cells that stay unchanged while in use."""
    uses = use_counts(program.body)
    constant = read_only_arrays(program)
    inlined: set[Value] = set()

    def is_movable(instr: Instr) -> bool:
        is_pure = instr.op.effect is Effect.NONE or (instr.op.effect is Effect.LOAD and instr.target in constant)
        return is_pure and uses[instr] == 1 and not isinstance(instr.dtype, PackType)

    for block in all_blocks(program.body):
        writes = _write_times(block)
        last_use: dict[Value, int] = {}  # the last time at which each value is needed
        depth: dict[Value, int] = {}
        for time, statement in reversed(list(enumerate(block))):
            needed = 2 * time
            if isinstance(statement, Instr):
                if statement.op is ops.READ:
                    times = writes[statement.cell]
                    if bisect_right(times, needed) >= bisect_right(times, last_use.get(statement, 0)):
                        inlined.add(statement)
                elif is_movable(statement) and depth.get(statement, _MAX_DEPTH) < _MAX_DEPTH:
                    inlined.add(statement)
                    needed = last_use[statement]
            if isinstance(statement, (Instr, If)):
                for value in operands(statement):
                    last_use[value] = max(needed, last_use.get(value, 0))
                    is_assignment = isinstance(statement, Instr) and statement.op.effect is Effect.CELL
                    if is_assignment or not value.name:
                        depth[value] = depth[statement] + 1 if statement in inlined else 0
            if not isinstance(statement, Instr):
                for inner in walk([statement]):
                    for value in () if inner is statement and isinstance(inner, If) else operands(inner):
                        last_use[value] = max(2 * time + 1, last_use.get(value, 0))
    return inlined


def _write_times(block: Block) -> defaultdict[Cell, list[int]]:
    """Statement `n` reads its operands at time `2n`, and may do anything else at `2n + 1`."""
    times: defaultdict[Cell, list[int]] = defaultdict(list)
    for time, statement in enumerate(block):
        for inner in instructions([statement]):
            if inner.op is ops.WRITE:
                times[inner.cell].append(2 * time + 1)
    return times
