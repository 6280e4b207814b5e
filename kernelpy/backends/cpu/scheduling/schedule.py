"""A schedule, and the ops by which its programs tell the emitter where the lanes go."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kernelpy.analysis.effects import buffers, written_arrays
from kernelpy.analysis.slopes import Slopes
from kernelpy.ir.nodes import Block, Buffer, For, If, Instr, Param, Program, Space, Statement, Value
from kernelpy.ir.ops import REPORT, Effect, Op, Rule
from kernelpy.ir.traversal import instructions, loops

# (first, stop) along the innermost axis, as i64. It ends the program that finds a row's interior.
INTERIOR = Op("interior", Rule.VOID, arity=2, effect=Effect.REPORT, cost=0)
# It starts the `else` of a branch that seldom goes there.
RARE = Op("rare", Rule.VOID, arity=0, effect=Effect.REPORT, cost=0)
# (width). It is in the body of a loop whose iterations are the lanes.
ALONG_LANES = Op("along_lanes", Rule.VOID, arity=1, effect=Effect.REPORT, cost=0)
# Always true. Under it, the threads of a vector take turns.
TAKE_TURNS = Op("take_turns", Rule.CONVERT, arity=0, effect=Effect.REPORT, cost=0)
# (indices, first, stop). Copies the elements between two places in a row of another array to those that start here. One
# of the arrays is local, and all the lanes are at the same index in it.
COPY_ROW = Op("copy_row", Rule.VOID, effect=Effect.STORE, cost=64)


class Fold(NamedTuple):
    """An axis of the launch's grid that is cut into rows of this width."""

    axis: int
    width: Value


class Private(NamedTuple):
    """An array of which each worker updates its own copy."""

    array: Buffer
    combine: Op


class Band(NamedTuple):
    """Neighbouring rows of the grid, over which each thread loops."""

    rows: int
    at_once: Param  # which the emitter sets, since it runs the rows of the interior apart from the others
    bounds: Program  # finds the interior across the rows


@dataclass(frozen=True)
class Split:
    """A faster program for the interior of each row of the grid, which leaves the edges to the general one."""

    bounds: Program
    interior: Program
    has_scalar_edges: bool
    band: Band | None = None


@dataclass(frozen=True)
class Schedule:
    """The default is a lane for each thread along the last axis, which needs no knowledge of the launch."""

    general: Program  # right for every thread
    split: Split | None = None
    folds: tuple[Fold, ...] = ()  # they give the grid that the other fields speak of
    axes: tuple[int, ...] = ()  # of the grid, outermost first, if their order changes
    factors: tuple[tuple[int, int], ...] = ()  # (axis, how many of the user's threads along it each thread loops over)
    threads_are_lanes: bool = True
    width: int | None = None  # the lanes of a vector, unless `Plan` is to choose
    vectorises_fields: bool = False  # LLVM may put the like operations of scalar code into short vectors
    has_one_worker: bool = False  # so that no update need be atomic
    private_arrays: tuple[Private, ...] = ()

    @property
    def main(self) -> Program:
        return self.split.interior if self.split else self.general

    @property
    def order(self) -> tuple[int, ...]:
        return self.axes or tuple(range(len(self.general.grid)))


def is_along_lanes(statement: Statement) -> bool:
    return isinstance(statement, For) and _is_marked(statement.body, ALONG_LANES)


def slopes_along_loops(program: Program) -> Slopes:
    indices = {loop.index for loop in loops(program.body) if isinstance(loop, For) and is_along_lanes(loop)}
    return Slopes(program, indices, of_threads=False)


def is_rare(block: Block) -> bool:
    return _is_marked(block[:1], RARE)


def _is_marked(block: Block, op: Op) -> bool:
    return any(isinstance(statement, Instr) and statement.op is op for statement in block)


def takes_turns(statement: Statement) -> bool:
    return isinstance(statement, If) and isinstance(statement.condition, Instr) and statement.condition.op is TAKE_TURNS


def is_idempotent(program: Program) -> bool:
    """Whether it does no harm to run a thread twice."""
    read = buffers(program.body, Space.GLOBAL, Effect.LOAD, Effect.ATOMIC)
    prints = any(instr.op is REPORT for instr in instructions(program.body))
    return not prints and set(read).isdisjoint(written_arrays(program.body))
