"""Cuts a long block into functions, which pass the values that they share through memory.

What LLVM spends on a function grows faster than the function does.
"""

from __future__ import annotations

from kernelpy.ir.nodes import Block, Instr
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import walk

MAX_WHOLE_COST = 5000
_PART_COST = 400
_ACCESS_COST = 4  # of an access, a check, a branch or a loop, where arithmetic costs 1


def parts_of(block: Block) -> list[Block]:
    """`block` whole, or cut into the parts that LLVM is to compile apart."""
    costs = [compile_cost([statement]) for statement in block]
    # One long statement has its own blocks cut, which is enough if there is little beside it.
    if sum(costs) < MAX_WHOLE_COST or sum(costs) - max(costs) < _PART_COST:
        return [block]
    parts: list[Block] = []
    room = 0
    for statement, cost in zip(block, costs, strict=True):
        if room <= 0:
            parts.append([])
            room = _PART_COST
        parts[-1].append(statement)
        is_cell = isinstance(statement, Instr) and statement.op.effect is Effect.CELL
        room -= _ACCESS_COST if is_cell else cost  # a cell that parts share is in memory
    return parts


def compile_cost(block: Block) -> int:
    cheap = Effect.NONE, Effect.CELL
    return sum(1 if isinstance(s, Instr) and s.op.effect in cheap else _ACCESS_COST for s in walk(block))
