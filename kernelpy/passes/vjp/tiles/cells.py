"""Gives a variable one cell, where the front end gave it another for each branch or loop that assigns it.

    declare inner, read outer; if c: write inner, x; write outer, read inner   ->   if c: write outer, x

Sums and running maxima are recognised by their cells.
"""

from __future__ import annotations

from kernelpy.analysis.effects import exited_regions
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, Instr, Program, Statement, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.passes.simplify import clean_up


def coalesce_cells(program: Program) -> Program:
    """One pair of each variable at a time, since each pair changes where the outer cell is free."""
    while merged := _pairs(program.body):
        program = _Merge(program, merged).run()
    return clean_up(program)


def _pairs(body: Block) -> dict[Cell, Cell]:
    pairs: dict[str, tuple[Cell, Cell]] = {}
    for block in all_blocks(body):
        used = [dict.fromkeys(i.target for i in instructions([s]) if isinstance(i.target, Cell)) for s in block]
        for at, statement in enumerate(block):
            if isinstance(statement, Instr) and statement.op is ops.DECLARE:
                inner, end = statement.cell, max(n for n, cells in enumerate(used) if statement.cell in cells)
                for outer in (cell for cells in used for cell in cells if _are_alike(cell, inner)):
                    uses = [n for n, cells in enumerate(used) if outer in cells]
                    if _is_free(block, outer, uses, at, end):
                        pairs.setdefault(inner.name, (inner, outer))
    return dict(pairs.values())


def _are_alike(a: Cell, b: Cell) -> bool:
    return a is not b and a.dtype.is_float and (a.name, a.dtype, a.shape) == (b.name, b.dtype, b.shape)


def _is_free(block: Block, cell: Cell, uses: list[int], start: int, end: int) -> bool:
    """Whether it is in scope from statement `start` to `end`, and nothing needs what it holds there."""
    following = next((at for at in uses if at >= start), None)
    if following is None:
        return _is(block[uses[0]], ops.DECLARE, cell)
    is_overwritten = following > end and _is(block[following], ops.WRITE, cell)
    return is_overwritten and not any(map(exited_regions, block[start:following]))


def _is(statement: Statement, op: ops.Op, cell: Cell) -> bool:
    return isinstance(statement, Instr) and statement.op is op and statement.target is cell


class _Merge(Rewriter):
    def __init__(self, program: Program, merged: dict[Cell, Cell]) -> None:
        super().__init__(program)
        self.merged = merged

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.DECLARE or instr.cell not in self.merged:
            return super().instr(instr, args)
        self.cells[instr.cell] = self.cells[self.merged[instr.cell]]
        return self.b.emit(ops.WRITE, *args, target=self.cells[instr.cell])
