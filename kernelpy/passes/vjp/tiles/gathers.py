"""The derivative of a gather within a tile, which adds each element's gradient to the place that it came from.

For a slice, a shift, a broadcast or a reshape, that is another gather. Otherwise it passes through a local array.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Shape, Space, Value, const, fixed_buffer
from kernelpy.ir.tiles import Gather
from kernelpy.passes.tiles.known_indices import along, known_indices
from kernelpy.passes.vjp.saving import load_whole, store_whole
from kernelpy.passes.vjp.tiles.shapes import positions, reduced, tile_op, zeros


def is_inside(b: Builder, gather: Gather) -> Value:
    indices = zip((gather.from_row, gather.from_column), gather.tile.shape, strict=True)
    return b.all_of([b.emit(ops.IN_RANGE, index, length) for index, length in indices])


def scatter(b: Builder, gather: Gather, gradient: Value) -> Value:
    """The gradient of the tile that is gathered from."""
    rows, columns = (known_indices(index, gather.shape) for index in (gather.from_row, gather.from_column))
    if (down := _as_range(along(rows, 0))) and (across := _as_range(along(columns, 1))):
        return _undo_slice(b, gather, gradient, down, across)
    if rows is not None and columns is not None and _is_reshape(rows, columns, gather.tile.shape):
        numbers = _numbers(b, gather, *(_positions(b, gather, axis) for axis in (0, 1)))
        return _gather(b, gather, gradient, *(b.emit(op, numbers, gather.columns) for op in (ops.FLOORDIV, ops.MOD)))
    return _add_in_memory(b, gather, gradient)


def _as_range(indices: NDArray[Any] | None) -> tuple[int, int] | None:
    """Their start and their step, which may be 0."""
    steps = set() if indices is None else set(np.diff(indices).tolist()) or {1}
    return (int(indices[0]), steps.pop()) if indices is not None and len(steps) == 1 else None


def _is_reshape(rows: NDArray[Any], columns: NDArray[Any], shape: Shape) -> bool:
    return np.array_equal([rows.ravel(), columns.ravel()], np.indices(shape).reshape(2, -1))


def _undo_slice(b: Builder, gather: Gather, gradient: Value, *ranges: tuple[int, int]) -> Value:
    distinct = tuple(length if step else 1 for length, (_, step) in zip(gather.shape, ranges, strict=True))
    indices = []
    for axis, (start, step) in enumerate(ranges):
        distance, stride = b.emit(ops.SUB, _positions(b, gather, axis), start), abs(step) or 1
        distance = b.emit(ops.NEG, distance) if step < 0 else distance
        if stride > 1:
            is_taken = b.emit(ops.EQ, b.emit(ops.MOD, distance, stride), 0)
            distance = b.emit(ops.SELECT, is_taken, b.emit(ops.FLOORDIV, distance, stride), -1)
        indices.append(distance)
    return _gather(b, gather, reduced(b, ops.TILE_SUM, gradient, distinct), *indices)


def _add_in_memory(b: Builder, gather: Gather, gradient: Value) -> Value:
    shape, index_type = gather.tile.shape, gather.from_row.dtype
    sums = fixed_buffer(gradient.dtype, "scattered", Space.LOCAL, shape, index_type)
    store_whole(b, sums, (), zeros(b, gradient.dtype, shape))
    inside = is_inside(b, gather)
    row, column = (b.emit(ops.SELECT, inside, index, 0) for index in (gather.from_row, gather.from_column))
    b.emit(ops.ATOMIC_ADD, row, column, b.emit(ops.SELECT, inside, gradient, 0), target=sums)
    return load_whole(b, sums, (), shape)


def _positions(b: Builder, gather: Gather, axis: int) -> Value:
    return positions(b, gather.from_row.dtype, gather.tile.shape, axis)


def _numbers(b: Builder, gather: Gather, rows: Value, columns: Value) -> Value:
    return b.emit(ops.ADD, b.emit(ops.MUL, rows, gather.tile.shape[1]), columns)


def _gather(b: Builder, gather: Gather, gradient: Value, rows: Value, columns: Value) -> Value:
    back = Gather.shaped(gather.tile.shape, rows, columns, const(gradient.dtype, 0), gradient)
    return tile_op(b, ops.TILE_GATHER, back, gradient.dtype)
