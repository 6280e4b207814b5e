"""Folds additions into matrix products, and transposes into loads."""

from __future__ import annotations

from kernelpy.analysis.effects import use_counts, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, const, constants, is_const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import bool_
from kernelpy.passes.dead_code import remove_dead_code


def fuse_tiles(program: Program) -> Program:
    return remove_dead_code(_Fusion(program).run())


class _Fusion(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.uses = use_counts(program.body)
        self.written = written_arrays(program.body)
        self.home = {statement: id(block) for block in all_blocks(program.body) for statement in block}
        self.factors = {x for dot in instructions(program.body) if dot.op is ops.TILE_DOT for x in dot.args[3:5]}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.ADD:
            for product, addend in zip(instr.args, reversed(args), strict=True):
                if isinstance(product, Instr) and self.can_absorb(product, instr):
                    *operands, _, is_tf32 = map(self.value, product.args)
                    self.b.fast = True
                    return self.b.instruction(ops.TILE_DOT, (*operands, addend, is_tf32), instr.dtype)
        # Any other transposed load would run across its array's rows, where a transpose in the workgroup does not.
        if instr.op is ops.TILE_TRANSPOSE and (instr in self.factors or 1 in instr.shape):
            load = args[2]
            if isinstance(load, Instr) and load.op is ops.TILE_LOAD and load.buffer not in self.written:
                flipped = const(bool_, not constants(load.args[2:3])[0])
                return self.b.instruction(ops.TILE_LOAD, (*args[:2], flipped, *load.args[3:]), load.dtype, load.buffer)
        return super().instr(instr, args)

    def can_absorb(self, product: Instr, total: Instr) -> bool:
        is_bare = product.op is ops.TILE_DOT and is_const(product.args[5], 0) and product.shape == total.shape
        return is_bare and self.uses[product] == 1 and self.home[product] == self.home[total]
