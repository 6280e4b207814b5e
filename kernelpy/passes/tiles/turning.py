"""Transposes every tile of a program, where that suits a CPU's products.

A product takes whole vectors from its right factor, and single elements, in any order, from its left. So a left
factor from an array is never transposed, and a right one that the kernel already holds is not even copied. Attention
is written the other way round. Turning it also makes its sums along rows run down columns, within each lane.
"""

from __future__ import annotations

from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import RECORDS, Access, Dot, Gather, Operands, Reduction
from kernelpy.ir.traversal import instructions
from kernelpy.passes.tiles.residence import Residence


def turn_if_faster(program: Program, lanes: int) -> Program:
    """Rows become lanes, so each product needs enough of them to fill a vector."""
    nowhere = Residence(program).nowhere

    def is_streamed(factor: Value) -> bool:
        return factor in nowhere and isinstance(factor, Instr) and factor.op is ops.TILE_LOAD

    products = [Dot.of(instr.args) for instr in instructions(program.body) if instr.op is ops.TILE_DOT]
    gains = [dot.rows >= lanes and is_streamed(dot.b) and not is_streamed(dot.a) for dot in products]
    return turn(program) if gains and all(gains) else program


def turn(program: Program) -> Program:
    return _Turning(program).run()


class _Turning(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.DECLARE:
            self.cells[instr.cell] = self.b.declare(instr.cell.name, args[0], instr.cell.shape[::-1])
            return instr
        return super().instr(instr, _swapped(RECORDS[instr.op].of(args)).args() if instr.op in RECORDS else args)


def _swapped(old: Operands) -> Operands:
    new = replace(old, rows=old.columns, columns=old.rows)
    match new:
        case Access():
            return replace(new, is_transposed=not new.is_transposed)
        case Dot():
            return replace(new, a=new.b, b=new.a)
        case Gather():
            return replace(new, from_row=new.from_column, from_column=new.from_row)
        case Reduction():
            return replace(new, tile_rows=new.tile_columns, tile_columns=new.tile_rows)
    return new
