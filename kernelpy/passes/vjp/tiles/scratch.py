"""Moves a stage's local arrays, such as the checkpoints of tiles, to temporaries in which each thread has a part.

So that they stay small, fewer threads may run than the grid has, and take turns at the work of the others.
"""

from __future__ import annotations

from dataclasses import replace

from kernelpy.analysis import symbolic
from kernelpy.analysis.effects import buffers, memory_bytes
from kernelpy.ir.nodes import Buffer, Id, Instr, Program, Space, Value, const, constants, position
from kernelpy.ir.ops import Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Side
from kernelpy.passes.vjp.plan import Plan, Stage
from kernelpy.passes.vjp.tiles.turns import in_turns

_BYTES = 2**28
_FEWEST_THREADS = 128  # which about fill a GPU


def move_local_arrays(stage: Stage, plan: Plan) -> Stage:
    program = stage.program
    if not (arrays := buffers(program.body, Space.LOCAL)):
        return stage
    most = max(_BYTES // memory_bytes(program.body, Space.LOCAL), _FEWEST_THREADS)
    threads, grid = symbolic.minimum(symbolic.product(stage.grid), most), plan.size("threads")
    temporaries = {x: plan.temporary(x.name, x.dtype, (threads, *constants(x.shape))) for x in arrays}
    rewriter = _InTemporaries(program, temporaries, position(Id.GLOBAL, 0, grid.dtype, None))
    with in_turns(rewriter, stage, grid, plan):
        rewriter.block(program.body)
    return Stage(replace(program, body=rewriter.b.block, grid=(grid,)), (threads,))


class _InTemporaries(Rewriter):
    def __init__(self, program: Program, temporaries: dict[Buffer, Buffer], own: Value) -> None:
        super().__init__(program)
        self.temporaries, self.own = temporaries, own

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.target not in self.temporaries:
            return super().instr(instr, args)
        b, array, dtype = self.b, self.temporaries[instr.buffer], self.own.dtype
        if instr.op.rule is not Rule.TILE:
            return b.instruction(instr.op, (self.own, *args), instr.dtype, array)
        access = Access.of(args)
        sides = tuple(
            Side(side.axis + 1, const(dtype, 0), array.shape[side.axis + 1], const(dtype, 1)) for side in access.sides
        )
        corner = self.own, *(b.cast(index, dtype) for index in access.corner)
        return b.instruction(instr.op, replace(access, sides=sides, corner=corner).args(), instr.dtype, array)
