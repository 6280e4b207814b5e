"""Local arrays whose lengths are known only at run time, as in `np.zeros(x.shape[1])`.

Such an array has room for the most that a length can be in launches like this one, and is seen through a slice.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.complex import as_written
from kernelpy.ir.nodes import Buffer, Const, Instr, Param, Position, Space, Value, fixed_buffer
from kernelpy.ir.types import DType, fixed, i32
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.slices import Span
from kernelpy.lang.tracer import current

SMALL_BYTES = 1024  # any device has room for a few local arrays of this size

_MONOTONIC: dict[ops.Op, Callable[[int, int], int]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.MIN: min,
    ops.MAX: max,
    ops.FLOORDIV: operator.floordiv,
}
_MAX_DEPTH = 32  # of the arithmetic that a length comes from


def capacity(lengths: Sequence[Value]) -> list[int] | None:
    """A bound for each length, if the launch's sizes and integers give one."""
    intervals = [_interval(length, _MAX_DEPTH, _Known()) for length in lengths]
    return None if None in intervals else [max(interval[1], 1) for interval in intervals if interval]


def pinned(length: Value) -> int | None:
    """The length, if it is the same in all launches like this one."""
    interval = _interval(length, _MAX_DEPTH, _Known())
    return interval[0] if interval and interval[0] == interval[1] else None


def is_at_most(length: Value, limit: int) -> bool:
    interval = _interval(length, _MAX_DEPTH, _Known(limit))
    return interval is not None and interval[1] <= limit


def is_small(lengths: Sequence[Value], dtype: DType) -> bool:
    room = capacity(lengths)
    return room is not None and math.prod(room) * dtype.itemsize <= SMALL_BYTES


def allocate(lengths: Sequence[Value], dtype: DType, problem: str, hint: str) -> ArrayView:
    """Its elements are not set. `problem` is what needs it."""
    room = capacity(lengths)
    if room is None:
        raise CompileError(f"{problem}, but its length does not follow from the launch's sizes and integers", hint)
    if (size := math.prod(room) * dtype.itemsize) > limits.LOCAL_BYTES.most:
        raise CompileError(f"{problem}, but that takes {size:,} bytes, of {limits.LOCAL_BYTES.most:,} allowed", hint)
    buffer = new_buffer(fixed(dtype), room)
    if all(map(pinned, lengths)):
        return ArrayView(buffer)
    return ArrayView(buffer, tuple(Span(0, 1, length) for length in lengths))


def new_buffer(dtype: DType, shape: Sequence[int], space: Space = Space.LOCAL) -> Buffer:
    b = current()
    buffer = as_written(fixed_buffer(dtype, space.value, space, shape, b.default_int))
    b.history.allocated[buffer] = b.history.now()
    return buffer


class _Known(dict[Value, tuple[int, int] | None]):
    """The intervals so far. With a limit, a launch's sizes are known only to be within it or not."""

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit


def _interval(value: Value, depth: int, known: _Known) -> tuple[int, int] | None:
    if value not in known:
        known[value] = _bounds(value, depth, known)
    return known[value]


def _bounds(value: Value, depth: int, known: _Known) -> tuple[int, int] | None:
    b = current()
    if not (value.dtype.is_integer and depth):
        return None
    if isinstance(value, Const):
        return value.value, value.value
    if isinstance(value, Param):
        return b.range_of(value, known.limit)
    found = _of_result(value, depth, known) if isinstance(value, Instr) else None
    ends = (None, b.program.grid[value.axis]) if isinstance(value, Position) else b.between.get(value)
    if ends is None:
        return found
    low, high = (_interval(end, depth - 1, known) if end else (0, 0) for end in ends)
    if not (low and high):
        return found
    least, most = found or (low[0], high[1])
    return max(least, low[0]), max(min(most, high[1]), low[0])


def _of_result(instr: Instr, depth: int, known: _Known) -> tuple[int, int] | None:
    if instr.op is ops.CAST:
        corners: Any = _interval(instr.args[0], depth, known)
    elif instr.op is ops.SELECT:
        first, second = (_interval(arg, depth - 1, known) for arg in instr.args[1:])
        corners = first and second and first + second
    elif instr.op in _MONOTONIC:
        first, second = (_interval(arg, depth - 1, known) for arg in instr.args)
        is_defined = second and (instr.op is not ops.FLOORDIV or second[0] > 0)
        corners = first and second and is_defined and [_MONOTONIC[instr.op](x, y) for x in first for y in second]
    else:
        return None
    cannot_wrap = corners and max(instr.dtype.min, i32.min) <= min(corners) <= max(corners) <= instr.dtype.max
    return (min(corners), max(corners)) if cannot_wrap else None
