"""Orders the axes of the grid by the strides at which they walk memory, and moves some of them into the thread.

    out[y, x, c] = f(image[y, x, c])   ->   for c in range(3): out[y, x, c] = f(image[y, x, c])

The lanes then go along `x`, and not along an axis of three.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import filterfalse

from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.backends.cpu.scheduling.schedule import is_rare
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, For, Id, Instr, Loop, Program, Space, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import blocks

_FAR = 1 << 12  # elements; a longer step is no worse
_LONGEST_SHORT_AXIS = 7  # a longer one fills half a vector


@dataclass(frozen=True)
class Axes:
    order: tuple[int, ...]  # the one for the lanes is last
    short: Mapping[int, int]  # the length of each that is to become a loop
    band_rows: int = 0  # along the last but one, if the grid is cut into `bands`

    @property
    def factors(self) -> dict[int, int]:
        """How many of the user's threads along each axis a thread loops over."""
        return {**self.short, self.order[-2]: self.band_rows} if self.band_rows else dict(self.short)


def order_axes(program: Program, example: Example) -> Axes:
    order = list(range(len(program.grid)))
    if len(order) > 1:
        order.sort(key=lambda axis: -round(_distance(program, example, axis)))
    short = {}
    is_short = [0 < (example.exact(length) or 0) <= _LONGEST_SHORT_AXIS for length in program.grid]
    while is_short[order[-1]] and max(example.grid) > 2 * _LONGEST_SHORT_AXIS:
        order.insert(0, axis := order.pop())
        short[axis] = example.grid[axis]
    return Axes(tuple(order), {axis: length for axis, length in short.items() if length > 1})


def _distance(program: Program, example: Example, axis: int) -> float:
    """The mean logarithm of the distance between the elements that neighbours along `axis` access."""
    executed = list(executions(program.body, example))  # first, since a slope may need the estimate of a loop's index
    slopes = Slopes(program, {program.positions(Id.GLOBAL)[axis]}, example.estimate)
    total = weights = 0.0
    for access, times in executed:
        if isinstance(access.target, Buffer) and access.target.space is Space.GLOBAL:
            stride = slopes.stride(access)
            weight = times * (1 if access.op is ops.LOAD else 2)
            total += weight * math.log2(max(1, min(_FAR, abs(_FAR if stride is None else stride))))
            weights += weight
    return total / (weights or 1)


def executions(block: Block, example: Example, times: float = 1) -> Iterator[tuple[Instr, float]]:
    """Each instruction, with about how often one thread runs it."""
    for statement in block:
        if isinstance(statement, Instr):
            yield statement, times
        for inner in filterfalse(is_rare, blocks(statement)):
            repeats = example.likely_iterations(statement) if isinstance(statement, For | Loop) else 1
            yield from executions(inner, example, times * repeats)


def loop_over_short_axes(program: Program, axes: Axes) -> Program:
    for axis, length in reversed([*axes.short.items()]):
        program = loop_over_axis(program, axis, length)
    return program


def loop_over_axis(program: Program, axis: int, length: int, count: Value | None = None) -> Program:
    """A thread loops over all of an axis of this length; or else over `count` from its position, and no more."""
    copy, position = Rewriter(program), program.positions(Id.GLOBAL)[axis]
    b, body, dtype = copy.b, copy.b.block, position.dtype
    b.where = program.body[0].where if program.body else None
    start: Value = const(dtype, 0)
    stop: Value = const(dtype, length)
    if count is not None:
        left = b.emit(ops.MIN, b.emit(ops.SUB, program.grid[axis], position), count)
        start, stop = position, b.emit(ops.ADD, position, b.emit(ops.MIN, left, length))
    loop = b.add(For(Value(dtype, name=position.name), start, stop, const(dtype, 1)))
    copy.values[position], b.block = loop.index, loop.body
    rewritten = copy.run()
    rewritten.body = body
    return rewritten
