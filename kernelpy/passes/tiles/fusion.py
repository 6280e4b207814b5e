"""Folds additions into matrix products, and transposes into loads, and takes needless masks off loads."""

from __future__ import annotations

from dataclasses import replace

from kernelpy.analysis.effects import use_counts, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, const, is_const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot, Transpose
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import bool_
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.tiles.window import is_masked


def fuse_tiles(program: Program) -> Program:
    return remove_dead_code(_Fusion(program).run())


class _Fusion(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.uses = use_counts(program.body)
        self.written = written_arrays(program.body)
        self.home = {statement: id(block) for block in all_blocks(program.body) for statement in block}
        products = (Dot.of(instr.args) for instr in instructions(program.body) if instr.op is ops.TILE_DOT)
        self.factors = {operand for dot in products for operand in dot.factors}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b = self.b
        if instr.op is ops.ADD:
            for product, addend in zip(instr.args, reversed(args), strict=True):
                if isinstance(product, Instr) and self.can_absorb(product, instr):
                    dot = replace(Dot.of([*map(self.value, product.args)]), addend=addend)
                    b.fast = True
                    return b.instruction(ops.TILE_DOT, dot.args(), instr.dtype)
        # Any other transposed load would run across its array's rows, where a transpose in the workgroup does not.
        if instr.op is ops.TILE_TRANSPOSE and (instr in self.factors or 1 in instr.shape):
            load = Transpose.of(args).tile
            if isinstance(load, Instr) and load.op is ops.TILE_LOAD and load.buffer not in self.written:
                return b.instruction(ops.TILE_LOAD, Access.of(load.args).transposed().args(), load.dtype, load.buffer)
        # To read what nothing writes does no harm, and only a load without a mask can move whole vectors.
        if instr.op is ops.TILE_LOAD and instr.buffer not in self.written and is_masked(instr):
            access = Access.of(args)
            whole = b.instruction(instr.op, replace(access, mask=const(bool_, True)).args(), instr.dtype, instr.buffer)
            return b.emit(ops.SELECT, access.mask, whole, access.value)
        return super().instr(instr, args)

    def can_absorb(self, product: Instr, total: Instr) -> bool:
        is_bare = product.op is ops.TILE_DOT and is_const(Dot.of(product.args).addend, 0)
        is_only_use = self.uses[product] == 1 and self.home[product] == self.home[total]
        return is_bare and is_only_use and product.shape == total.shape
