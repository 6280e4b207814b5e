"""Which threads of the grid each workgroup runs, and in what order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kernelpy.analysis.uniformity import Divergence
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, For, Id, Instr, Position, Program, Value, position
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import loops
from kernelpy.ir.types import i32, u32
from kernelpy.passes.tiles.indices import Index

CLUSTER = 2  # workgroups
_BAND = 8  # rows of the grid that run together, so that their factors meet in the second-level cache
_UNEVEN_BAND = 16  # at least, so that the last has enough short threads to run beside its longest
_MAX_DEPTH = 8


class Schedule(NamedTuple):
    coarsening: Sequence[int]  # for each axis, how many threads of the launch one of the program stands for
    cluster_axis: int | None  # along which neighbouring threads run in the workgroups of one cluster
    is_persistent: bool  # each workgroup runs several threads in turn, so that its producer can fetch ahead
    is_even: bool  # every thread runs its loops equally often
    reversed_axes: Sequence[int]  # the longest threads go first, so that none is left to the end

    @property
    def cluster(self) -> int:
        return 1 if self.cluster_axis is None else CLUSTER

    @property
    def divisors(self) -> list[int]:
        return [count * (CLUSTER if axis == self.cluster_axis else 1) for axis, count in enumerate(self.coarsening)]

    def workgroups(self, grid: Sequence[int], resident: int) -> int:
        clusters = math.prod(-(-length // divisor) for length, divisor in zip(grid, self.divisors, strict=False))
        return self.cluster * (min(clusters, resident // self.cluster) if self.is_persistent else clusters)


def plan_schedule(program: Program, coarsening: Sequence[int]) -> Schedule:
    """Workgroups persist if the threads' lengths are even, or follow the last axis. If not, the hardware deals."""
    last, repeated = program.positions(Id.GLOBAL)[-1], loops(program.body)
    varying = Divergence(program, lambda value: isinstance(value, Position))
    irregular = Divergence(
        program, lambda x: (isinstance(x, Position) and x is not last) or (_is_load(x) and x in varying)
    )
    stops = [loop.stop for loop in repeated if isinstance(loop, For)]
    rising = [own.axis for own in program.positions(Id.GLOBAL) if any(_rises_with(stop, own) for stop in stops)]
    is_persistent, is_even = (not any(loop in each for loop in repeated) for each in (irregular, varying))
    return Schedule(coarsening, None, is_persistent, is_even, rising)


def _is_load(value: Value) -> bool:
    return isinstance(value, Instr) and value.op is ops.LOAD


def cluster_rank(b: Builder) -> Index:
    return Index(b, position(Id.GROUP, 0, u32, (1,))) % CLUSTER


@contextmanager
def each_thread_of_the_grid(copy: Rewriter, schedule: Schedule) -> Iterator[None]:
    """A loop over this workgroup's share of the grid."""
    b, program = copy.b, copy.program
    grid = [Index(b, b.cast(x, u32)).ceil_div(n) for x, n in zip(program.grid, schedule.divisors, strict=True)]
    first = Index(b, position(Id.GROUP, 0, u32, (1,))) // schedule.cluster
    stride = Index(b, ptx.compute(b, u32, "mov.u32 %0, %%nctaid.x;")) // schedule.cluster
    total, positions = math.prod(grid[1:], start=grid[0]), program.positions(Id.GLOBAL)
    with b.counting(((total - first - 1) // stride + 1).value, "share") as loop:
        share = Index(b, loop.index)
        dealt = share * stride
        if not schedule.is_even:  # every other round is dealt backwards, so that no workgroup always gets the longest
            first = _alternating(first, (total - dealt).min(stride), share)
        indices = _in_bands(dealt + first, grid, schedule) if len(grid) > 1 else [dealt + first]
        for axis, index in enumerate(indices):
            index = grid[axis] - 1 - index if axis in schedule.reversed_axes else index
            index = index * CLUSTER + cluster_rank(b) if axis == schedule.cluster_axis else index
            copy.values[positions[axis]] = b.cast(index.value, i32)
        yield


def _in_bands(number: Index, grid: list[Index], schedule: Schedule) -> list[Index]:
    """The position of the thread with this number. A band of rows is run through a column at a time."""
    *outer, rows, columns = grid
    plane, within = number // (rows * columns), number % (rows * columns)
    even_band = _BAND // (CLUSTER if schedule.cluster_axis == len(outer) else 1)
    band = even_band if schedule.is_even else (rows - 1) // (rows // _UNEVEN_BAND).max(1) + 1
    own, within = within // (columns * band), within % (columns * band)
    height = (rows - own * band).min(band)
    row, column = own * band + within % height, within // height
    if schedule.is_persistent and not schedule.is_even:  # so that the threads of one round are about equally long
        bands = (rows - 1) // band + 1
        column = _alternating(column, columns, math.prod(outer, start=bands) - 1 - (plane * bands + own))
    return [*[plane] * len(outer), row, column]


def _alternating(index: Index, count: Index, turn: Index) -> Index:
    """Counted from the end in odd turns."""
    return Index(index.b, index.b.emit(ops.SELECT, (turn % 2).equals(1), (count - 1 - index).value, index.value))


def _rises_with(value: Value, source: Value, depth: int = _MAX_DEPTH) -> bool:
    if not isinstance(value, Instr) or not depth:
        return value is source
    is_scaled = value.op in (ops.MUL, ops.FLOORDIV, ops.SHR_WRAPPING) and isinstance(value.args[1], Const)
    if is_scaled or value.op in (ops.SUB, ops.CAST):
        return _rises_with(value.args[0], source, depth - 1)
    return value.op in (ops.ADD, ops.MIN, ops.MAX) and any(_rises_with(x, source, depth - 1) for x in value.args)
