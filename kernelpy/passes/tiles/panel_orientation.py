"""Transposes every tile of a program, where that suits a CPU's products.

A product takes whole vectors from its right factor, and single elements, in any order, from its left. So a left
factor from an array is never transposed, and a right one that the kernel already holds is not even copied. Attention
is written the other way round. Transposing it also makes its sums along rows run down columns, within each lane.
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value
from kernelpy.ir.tiles import Dot, MaskedGather
from kernelpy.ir.traversal import instructions
from kernelpy.passes.tiles.bufferisation import Bufferisation
from kernelpy.passes.tiles.transposes import transpose_tiles


def transpose_if_faster(program: Program, lanes: int) -> Program:
    """Rows become lanes, so each product needs enough of them to fill a vector."""
    nowhere = Bufferisation(program).nowhere

    def is_streamed(factor: Value) -> bool:
        return factor in nowhere and isinstance(factor, Instr) and factor.op is ops.TILE_LOAD

    products = [Dot.of(instr.args) for instr in instructions(program.body) if instr.op is ops.TILE_DOT]
    gains = [dot.rows >= lanes and is_streamed(dot.b) and not is_streamed(dot.a) for dot in products]
    gathers_rows = any(
        min(x.shape) > 1 for x in instructions(program.body) if MaskedGather.of(x)
    )  # whose elements would then be loaded one by one
    return transpose_tiles(program) if gains and all(gains) and not gathers_rows else program
