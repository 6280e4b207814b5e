"""Orders the axes of the grid by the strides at which they walk memory, and moves some of them into the thread.

    out[y, x, c] = f(image[y, x, c])   ->   for c in range(3): out[y, x, c] = f(image[y, x, c])

The lanes then go along `x`, and not along an axis of three.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse

from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.backends.cpu.scheduling.schedule import is_rare
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, For, Id, Instr, Loop, Program, Space, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import blocks, instructions, loops

_FAR = 1 << 12  # elements; a longer step is no worse
_LONGEST_SHORT_AXIS = 7  # a longer one fills half a vector
_MOST_SHARING = 64


def order_axes(program: Program, example: Example) -> tuple[tuple[int, ...], dict[int, int]]:
    """The axes, with the one for the lanes last; and the length of each short axis that is to become a loop."""
    order = list(range(len(program.grid)))
    if len(order) > 1:
        order.sort(key=lambda axis: -round(_distance(program, example, axis)))
    short = {}
    is_short = [0 < (example.exact(length) or 0) <= _LONGEST_SHORT_AXIS for length in program.grid]
    while is_short[order[-1]] and max(example.grid) > 2 * _LONGEST_SHORT_AXIS:
        order.insert(0, axis := order.pop())
        short[axis] = example.grid[axis]
    return tuple(order), {axis: length for axis, length in short.items() if length > 1}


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


def rows_to_share(
    program: Program, order: Sequence[int], short: Mapping[int, int], example: Example, cores: int
) -> dict[int, int]:
    """An axis along which threads walk the same rows, as in `b[j, k]` for every `i`.

    It comes with the number of them that are to do so together, and stage those rows once.
    """
    if len(order) < 2 or order[-2] in short:
        return {}
    along, across = (Slopes.across_threads(program, axis) for axis in order[:-3:-1])
    looped = (instr for loop in loops(program.body) for instr in instructions(loop.body) if instr.op is ops.LOAD)
    if not any(along.stride(load) is None and load not in across for load in looped):
        return {}
    count = min(_MOST_SHARING, example.grid[order[-2]], example.threads // (_MOST_SHARING * cores))
    return {order[-2]: 1 << count.bit_length() - 1} if count >= 4 else {}


def executions(block: Block, example: Example, times: float = 1) -> Iterator[tuple[Instr, float]]:
    """Each instruction, with about how often one thread runs it."""
    for statement in block:
        if isinstance(statement, Instr):
            yield statement, times
        for inner in filterfalse(is_rare, blocks(statement)):
            repeats = example.likely_iterations(statement) if isinstance(statement, For | Loop) else 1
            yield from executions(inner, example, times * repeats)


def loop_over_axes(program: Program, whole: Mapping[int, int], factors: Mapping[int, int]) -> Program:
    """A thread loops over all of each axis in `whole`, and over a block along each in `factors`, from its position."""
    if not whole and not factors:
        return program
    copy = Rewriter(program)
    b, body = copy.b, copy.b.block
    b.where = program.body[0].where if program.body else None
    for axis, count in (*factors.items(), *whole.items()):
        position = program.positions(Id.GLOBAL)[axis]
        dtype = position.dtype
        start: Value = const(dtype, 0) if axis in whole else position
        left = const(dtype, count) if axis in whole else b.emit(ops.SUB, program.grid[axis], start)
        stop = b.emit(ops.ADD, start, b.emit(ops.MIN, left, count))
        loop = b.add(For(Value(dtype, name=position.name), start, stop, const(dtype, 1)))
        copy.values[position], b.block = loop.index, loop.body
    rewritten = copy.run()
    rewritten.body = body
    return rewritten
