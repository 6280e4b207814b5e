"""Maps a grid of any rank onto a row of one-dimensional workgroups.

Threads are numbered in C order, so that every shape fills the hardware and none meets its limits on
the second and third dimensions. Afterwards the only positions are the unsigned `local_id` and
`group_id` of axis 0. For a grid of `(h, w)` without workgroups:

    n = group_id * 256 + local_id;  if n < h * w: the body, with global_id = (n // w, n % w)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Id, Program, Value, const, position
from kernelpy.ir.rewriter import Rewriter
from kernelpy.passes.target import Target

_THREADS = 256  # in a workgroup whose size is ours to choose


def linearise_grid(program: Program, target: Target) -> Program:
    copy, dtype = Rewriter(program), program.grid[0].dtype
    b, unsigned = copy.b, dtype.unsigned
    hardware = (math.prod(program.workgroup or (_THREADS,)),)
    thread, group = position(Id.LOCAL, 0, unsigned, hardware), position(Id.GROUP, 0, unsigned, (1,))
    grid = [b.cast(length, unsigned) for length in program.grid]

    def define(id: Id, axis: int, workgroup: tuple[int, ...] | None, value: Value) -> None:
        old = position(id, axis, dtype, workgroup)
        copy.values[old] = new = b.cast(value, dtype)
        new.name = new.name or old.name

    if program.workgroup is None:
        coarsening = program.coarsening
        grid[-1] = b.emit(ops.QUOT, b.emit(ops.ADD, grid[-1], coarsening - 1), coarsening)
        number, lengths = b.emit(ops.ADD, b.emit(ops.MUL, group, _THREADS), thread), grid
        for axis, index in enumerate(_unravel(b, number, grid)):
            if coarsening > 1 and axis == len(grid) - 1:
                define(Id.GROUP, axis, (coarsening,) * len(grid), index)
            else:
                define(Id.GLOBAL, axis, None, index)
    else:
        sizes = [const(unsigned, size) for size in program.workgroup]
        number, lengths = group, [b.emit(ops.QUOT, *pair) for pair in zip(grid, sizes, strict=True)]
        for axis, (outer, inner) in enumerate(
            zip(_unravel(b, group, lengths), _unravel(b, thread, sizes), strict=True)
        ):
            if target.proves_uniformity and program.workgroup[axis] == 1:  # its compiler would not see that this is 0
                inner = const(unsigned, 0)
            define(Id.GROUP, axis, program.workgroup, outer)
            define(Id.LOCAL, axis, program.workgroup, inner)
            define(Id.GLOBAL, axis, program.workgroup, b.emit(ops.ADD, b.emit(ops.MUL, outer, sizes[axis]), inner))

    if program.workgroup is None or target.launches_spare_groups:  # more than `group_counter` asks for
        total = lengths[0]
        for length in lengths[1:]:
            total = b.emit(ops.MUL, total, length)
        with b.when(b.emit(ops.LT, number, total)):
            copy.block(program.body)
    else:
        copy.block(program.body)
    return replace(program, body=b.block, hardware_threads=hardware[0])


def group_divisors(program: Program) -> tuple[int, int]:
    """How many of the kernel's threads one of the hardware's runs, and how many of those make a workgroup."""
    has_a_group_for_each_thread = isinstance(program.grid[-1], Const)  # as a kernel with tiles does
    return (1, 1) if has_a_group_for_each_thread else (program.coarsening, program.hardware_threads)


def group_counter(program: Program) -> Callable[[Sequence[int]], int]:
    """The number of workgroups that the linearised program needs, as a function of a launch's grid."""
    coarsening, threads = group_divisors(program)
    if coarsening == threads == 1:
        return math.prod
    if len(program.grid) == 1:
        return lambda grid: -(-grid[0] // (coarsening * threads))
    return lambda grid: -(math.prod(grid[:-1]) * (-grid[-1] // coarsening) // threads)


def _unravel(b: Builder, number: Value, lengths: Sequence[Value]) -> list[Value]:
    indices = []
    for length in reversed(lengths[1:]):
        rest = b.emit(ops.QUOT, number, length)
        indices.append(b.emit(ops.SUB, number, b.emit(ops.MUL, rest, length)))
        number = rest
    return [number, *reversed(indices)]
