"""Transposes every tile of a program, where that suits a CPU's products.

A product takes whole vectors from its right factor, and single elements, in any order, from its left. So a left
factor from an array is never transposed, and a right one that the kernel already holds is not even copied. Attention
is written the other way round. Turning it also makes its sums along rows run down columns, within each lane.
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, const, constants
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import bool_
from kernelpy.passes.tiles.residence import Residence


def turn_if_faster(program: Program, lanes: int) -> Program:
    """Rows become lanes, so each product needs enough of them to fill a vector."""
    nowhere = Residence(program).nowhere

    def is_streamed(factor: Value) -> bool:
        return factor in nowhere and isinstance(factor, Instr) and factor.op is ops.TILE_LOAD

    products = [instr for instr in instructions(program.body) if instr.op is ops.TILE_DOT]
    gains = [dot.shape[0] >= lanes and is_streamed(dot.args[4]) and not is_streamed(dot.args[3]) for dot in products]
    return turn(program) if gains and all(gains) else program


def turn(program: Program) -> Program:
    return _Turning(program).run()


class _Turning(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        op, operands = instr.op, list(args)
        if op is ops.DECLARE:
            self.cells[instr.cell] = self.b.declare(instr.cell.name, args[0], instr.cell.shape[::-1])
            return instr
        if op.rule is ops.Rule.TILE:
            operands[:2] = args[1], args[0]
            if op is ops.TILE_DOT:
                operands[3:5] = args[4], args[3]
            elif op.combine is not None:
                operands[2:4] = args[3], args[2]
            elif op in (ops.TILE_LOAD, ops.TILE_STORE):
                operands[2] = const(bool_, not constants(args[2:3])[0])
        return super().instr(instr, tuple(operands))
