"""Maps a grid of any rank onto a row of one-dimensional workgroups.

Threads are numbered in C order, so that every shape fills the hardware and none meets its limits on
the second and third dimensions. Afterwards the only positions are the unsigned `local_id` and
`group_id` of axis 0. For a grid of `(h, w)` without workgroups:

    n = group_id * 256 + local_id;  if n < h * w: the body, with global_id = (n // w, n % w)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Const, Id, Instr, Position, Program, Value, const, position
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import DType
from kernelpy.passes.target import Target

DEFAULT_THREADS = 256  # in a workgroup whose size is ours to choose


def linearise_grid(program: Program, target: Target) -> Program:
    b, grid = Builder(), LinearGrid(program, target)
    grid.emit(b, grid.group)
    return grid.program(b.block)


def hardware_positions(dtype: DType, threads: int) -> tuple[Position, Position]:
    """The thread's and the workgroup's, where the kernel's positions have this type."""
    return position(Id.LOCAL, 0, dtype.unsigned, (threads,)), position(Id.GROUP, 0, dtype.unsigned, (1,))


class LinearGrid:
    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        self.threads = math.prod(program.workgroup) // program.coarsening if program.workgroup else DEFAULT_THREADS
        self.thread, self.group = hardware_positions(program.grid[0].dtype, self.threads)

    def program(self, body: Block) -> Program:
        return replace(self._program, body=body, workgroup=(self.threads,), hardware_threads=self.threads)

    def count_groups(self, b: Builder) -> Value:
        total = reduce(partial(b.emit, ops.MUL), self._lengths(b))
        return total if self._program.workgroup else _divide_up(b, total, DEFAULT_THREADS)

    def emit(self, b: Builder, group: Value, is_peeled: bool = False) -> None:
        """The work of one workgroup. If it `is_peeled`, one that the grid fills has a copy without a test."""
        program, lengths = self._program, self._lengths(b)
        total = reduce(partial(b.emit, ops.MUL), lengths)
        if program.workgroup:
            positions = self._in_workgroups(b, group, lengths, program.workgroup)
            may_be_spare = self._target.launches_spare_groups  # more than `group_counter` asks for
            return self._copy(b, positions, b.emit(ops.LT, group, total) if may_be_spare else None)
        number = b.emit(ops.ADD, b.emit(ops.MUL, group, DEFAULT_THREADS), self.thread)
        positions = dict(zip(program.positions(Id.GLOBAL), self._unravel(b, number, lengths), strict=True))
        if not is_peeled:
            return self._copy(b, positions, b.emit(ops.LT, number, total))
        with b.when(b.emit(ops.LT, group, b.emit(ops.QUOT, total, DEFAULT_THREADS))) as branch:
            self._copy(b, positions, None)
        with b.inside(branch.otherwise):
            self._copy(b, positions, b.emit(ops.LT, number, total))

    def _lengths(self, b: Builder) -> list[Value]:
        """In workgroups if there are any, and else in the hardware's threads."""
        program = self._program
        *grid, last = (b.cast(length, self.group.dtype) for length in program.grid)
        if program.workgroup is None:
            return [*grid, _divide_up(b, last, program.coarsening)]
        return [b.emit(ops.QUOT, *pair) for pair in zip([*grid, last], program.workgroup, strict=True)]

    def _in_workgroups(
        self, b: Builder, group: Value, lengths: Sequence[Value], workgroup: tuple[int, ...]
    ) -> dict[Position, Value]:
        program, dtype = self._program, self.group.dtype
        sizes = [const(dtype, size) for size in (*workgroup[:-1], workgroup[-1] // program.coarsening)]
        outer = unravel(b, group, lengths)
        # No compiler would see that the position along an axis of one thread is the same in all.
        inner = [
            const(dtype, 0) if n == 1 else x
            for n, x in zip(workgroup, self._unravel(b, self.thread, sizes), strict=True)
        ]
        whole = [b.emit(ops.ADD, b.emit(ops.MUL, x, n), y) for x, n, y in zip(outer, workgroup, inner, strict=True)]
        pairs = (Id.GROUP, outer), (Id.LOCAL, inner), (Id.GLOBAL, whole)
        return {old: new for id, values in pairs for old, new in zip(program.positions(id), values, strict=True)}

    def _unravel(self, b: Builder, thread: Value, lengths: Sequence[Value]) -> list[Value]:
        """The position of the first of the kernel's threads that this one stands for."""
        *outer, last = unravel(b, thread, lengths)
        return [*outer, b.emit(ops.MUL, last, self._program.coarsening)]

    def _copy(self, b: Builder, positions: Mapping[Position, Value], condition: Value | None) -> None:
        copy = Rewriter(self._program, b)
        for old, value in positions.items():
            copy.values[old] = new = b.cast(value, old.dtype)
            if isinstance(new, Instr):
                new.name = new.name or old.name
        with b.when(condition) if condition else nullcontext():
            copy.block(self._program.body)


def group_divisors(program: Program) -> tuple[int, int]:
    """How many of the kernel's threads one of the hardware's runs, and how many of those make a workgroup."""
    has_a_group_for_each_thread = isinstance(program.grid[-1], Const)  # as a kernel with tiles does
    return (1, 1) if has_a_group_for_each_thread else (program.coarsening, program.hardware_threads)


def group_counter(program: Program) -> Callable[[Sequence[int]], int]:
    """The number of workgroups that the linearised program needs, as a function of a launch's grid."""
    coarsening, threads = group_divisors(program)
    if program.resident_groups:
        count = group_counter(replace(program, resident_groups=0))
        return lambda grid: min(count(grid), program.resident_groups)
    if coarsening == threads == 1:
        return math.prod
    if len(program.grid) == 1:
        return lambda grid: -(-grid[0] // (coarsening * threads))
    return lambda grid: -(math.prod(grid[:-1]) * (-grid[-1] // coarsening) // threads)


def _divide_up(b: Builder, number: Value, divisor: int) -> Value:
    return b.emit(ops.QUOT, b.emit(ops.ADD, number, divisor - 1), divisor)


def unravel(b: Builder, number: Value, lengths: Sequence[Value]) -> list[Value]:
    """The position of the thread that has this number, in C order."""
    indices = []
    for length in reversed(lengths[1:]):
        rest = b.emit(ops.QUOT, number, length)
        indices.append(b.emit(ops.SUB, number, b.emit(ops.MUL, rest, length)))
        number = rest
    return [number, *reversed(indices)]
