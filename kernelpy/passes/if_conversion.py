"""If-conversion: replaces a branch that only does a little arithmetic with selects.

if c: y = x + 1   ->   y = select(c, x + 1, y)
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, If, Instr, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter

_MAX_COST = 16


def if_convert(program: Program) -> Program:
    return _IfConvert(program).run()


class _IfConvert(Rewriter):
    def branch(self, old: If) -> None:
        new = If(self.value(old.condition))
        self.block_into(old.then, new.then)
        self.block_into(old.otherwise, new.otherwise)
        self.b.where = old.where
        if _is_cheap(new.then + new.otherwise):
            self.predicate(new.then, new.condition, holds=True)
            self.predicate(new.otherwise, new.condition, holds=False)
        else:
            self.b.add(new)

    def predicate(self, block: Block, condition: Value, *, holds: bool) -> None:
        """Appends `block`, with its writes to outer cells taking effect only if `condition == holds`."""
        own = set()
        for instr in block:
            assert isinstance(instr, Instr)
            if instr.op is ops.DECLARE:
                own.add(instr.cell)
            if instr.op is ops.WRITE and instr.cell not in own:
                sides = instr.args[0], self.b.read(instr.cell)
                chosen = self.b.emit(ops.SELECT, condition, *(sides if holds else sides[::-1]))
                chosen.name = instr.cell.name
                self.b.write(instr.cell, chosen)
            else:
                self.b.block.append(instr)


def _is_cheap(block: Block) -> bool:
    cost = 0
    for instr in block:
        if not isinstance(instr, Instr) or instr.op.partial or instr.op.effect not in (Effect.NONE, Effect.CELL):
            return False
        if instr.shape:
            return False
        cost += instr.op.cost
    return cost <= _MAX_COST
