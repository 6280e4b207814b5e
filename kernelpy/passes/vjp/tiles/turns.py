"""Has each thread of a stage do the work of several in turn, and sum in its registers the tiles that they all add to.

thread i:  d_gain += f(i)      ->      thread j:  for i in range(j, n, threads): total += f(i)
                                                  d_gain += total
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.ir import ops
from kernelpy.ir.nodes import Cell, For, Id, Instr, Program, Value, position
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import computed_from, instructions
from kernelpy.ir.types import void
from kernelpy.passes.linear_grid import unravel
from kernelpy.passes.tiles.window import is_masked
from kernelpy.passes.vjp.plan import Plan, Stage
from kernelpy.passes.vjp.tiles.owners import place_of
from kernelpy.passes.vjp.tiles.saved import costly_values
from kernelpy.passes.vjp.tiles.shapes import zeros

_TURNS = 16  # at most
_FEWEST_THREADS = 512  # which fill a GPU several times over
_MOST_SUMS = 128 * 128  # elements


@contextmanager
def in_turns(rewriter: Rewriter, stage: Stage, threads: Value, plan: Plan) -> Iterator[None]:
    """A loop over the stage's old threads, for a grid of this new length. The old lengths become arguments."""
    b, program = rewriter.b, stage.program
    lengths = tuple(plan.argument(f"grid{axis}", term) for axis, term in enumerate(stage.grid))
    rewriter.values |= dict(zip(program.grid, lengths, strict=True))
    own, count = position(Id.GLOBAL, 0, threads.dtype, None), reduce(lambda x, y: b.emit(ops.MUL, x, y), lengths)
    loop = b.add(For(Value(threads.dtype, name="thread"), own, count, threads))
    with b.inside(loop.body):
        rewriter.values |= dict(zip(program.positions(Id.GLOBAL), unravel(b, loop.index, lengths), strict=True))
        yield


def _common_additions(stage: Stage, assumptions: Assumptions) -> list[Instr]:
    """Those that every thread of a large grid makes to one tile."""
    program = stage.program
    additions = (x for x in program.body if isinstance(x, Instr) and x.op is ops.TILE_ATOMIC_ADD and not is_masked(x))
    found = [x for x in additions if _is_common(place_of(Access.of(x.args)), program)]
    if not 0 < sum(math.prod(x.shape) for x in found) <= _MOST_SUMS:
        return []
    return [] if assumptions.happens_to_be_at_most(symbolic.product(stage.grid), _FEWEST_THREADS) else found


def _is_common(values: Sequence[Value], program: Program) -> bool:
    """Whether they are the same in every thread, and can be computed before any of its work."""
    own = {*program.positions(Id.GLOBAL), *program.grid, *costly_values(program)}
    return own.isdisjoint(computed_from(values, program.body))


def sum_in_turns(stage: Stage, plan: Plan, assumptions: Assumptions) -> Stage:
    if not (additions := _common_additions(stage, assumptions)):
        return stage
    program, grid = stage.program, plan.size("threads")
    rewriter = _Summing(program, additions)
    b, common = rewriter.b, Hoister(program, rewriter.b, set(instructions(program.body)))
    rows = [x for x in program.body if isinstance(x, Instr) and x.op is ops.TILE_LOAD and x.shape[0] == 1]
    shared: dict[Value, Value] = {x: common.value(x) for x in rows if _is_common([x], program)}
    with in_turns(rewriter, stage, grid, plan):
        rewriter.values |= shared
        rewriter.block([statement for statement in program.body if statement not in shared])
    for addition, total in rewriter.totals.items():
        access = replace(Access.of(addition.args), value=b.read(total))
        b.instruction(addition.op, tuple(map(common.value, access.args())), void, addition.buffer)
    threads = symbolic.floor_divide(symbolic.add(symbolic.product(stage.grid), _TURNS - 1), _TURNS)
    return Stage(replace(program, body=b.block, grid=(grid,)), (symbolic.maximum(threads, _FEWEST_THREADS),))


class _Summing(Rewriter):
    def __init__(self, program: Program, additions: list[Instr]) -> None:
        super().__init__(program)
        self.totals: dict[Instr, Cell] = {
            x: self.b.declare(x.buffer.name, zeros(self.b, Access.of(x.args).value.dtype, x.shape), x.shape)
            for x in additions
        }

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if (total := self.totals.get(instr)) is None:
            return super().instr(instr, args)
        self.b.write(total, self.b.emit(ops.ADD, self.b.read(total), Access.of(args).value))
        return instr
