"""Lowers tiles for a CPU: chooses the width of its vectors, and how each product is done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value
from kernelpy.ir.tiles import Dot, Gather
from kernelpy.ir.traversal import instructions
from kernelpy.passes.tiles.block_products import BLOCK, Bf16BlockProduct, BlockProduct
from kernelpy.passes.tiles.indices import power_of_two
from kernelpy.passes.tiles.panel_gathers import PanelGather
from kernelpy.passes.tiles.panel_orientation import transpose_if_faster
from kernelpy.passes.tiles.panel_streams import StreamedProduct
from kernelpy.passes.tiles.panels import PanelTiles
from kernelpy.passes.tiles.scratch import share_scratch
from kernelpy.passes.tiles.spreading import shapes
from kernelpy.passes.tiles.word_products import Bf16Product, DotInstruction, WordProduct, instruction_for

_MAX_LANES = 64
_MAX_BLOCK_ROWS = 12
_PRODUCTS: dict[ops.Op, type[WordProduct]] = {
    **dict.fromkeys(ops.DOTS, WordProduct),
    **dict.fromkeys(ops.BLOCK_DOTS, BlockProduct),
    ops.DOT_BF16: Bf16Product,
    ops.BLOCK_DOT_BF16: Bf16BlockProduct,
}


class VectorUnit(NamedTuple):
    register_bytes: int
    registers: int
    dot_instructions: Sequence[DotInstruction]  # the fastest first


def to_panels(program: Program, unit: VectorUnit) -> Program:
    return replace(share_scratch(_Lowering(program, unit).run()), is_lockstep=True)


def dot_instructions_used(program: Program, unit: VectorUnit) -> dict[Instr, DotInstruction | None]:
    return _Lowering(program, unit).products


class _Lowering(PanelTiles):
    def __init__(self, program: Program, unit: VectorUnit) -> None:
        sizes = [instr.dtype.itemsize for instr in instructions(program.body) if instr.op is ops.TILE_DOT]
        native = unit.register_bytes // max(sizes, default=4)
        program = transpose_if_faster(program, native)
        length = (min if sizes else max)(width if width > 1 else height for height, width in shapes(program))
        vectors = max(1, min(unit.registers // 8, power_of_two(length) // native, _MAX_LANES // native))
        usable = unit.dot_instructions if 4 * vectors * native >= unit.register_bytes else ()
        products = (instr for instr in instructions(program.body) if instr.op is ops.TILE_DOT)
        self.products = {product: instruction_for(Dot.of(product.args), usable) for product in products}
        if any(instruction and instruction.op in ops.BLOCK_DOTS for instruction in self.products.values()):
            vectors = BLOCK // native
        # Beside the block, the registers hold one row of the right factor and one element of the left.
        super().__init__(program, vectors * native, native, min(_MAX_BLOCK_ROWS, (unit.registers - 1) // vectors - 1))

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instruction := self.products.get(instr):
            _PRODUCTS[instruction.op](self, instr, Dot.of(args), instruction).multiply()
        elif instr.op is ops.TILE_DOT:
            StreamedProduct(self, instr, Dot.of(args)).multiply()
        elif instr.op is ops.TILE_GATHER:
            PanelGather(self, Gather.of(args), self.panel_for(instr)).emit()
        else:
            super().tile_instr(instr, args)
