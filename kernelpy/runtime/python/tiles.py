"""The ops on tiles, in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import numpy as np

from kernelpy.ir import numerics, ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.nodes import Instr, Value
from kernelpy.ir.numerics import Array
from kernelpy.ir.tiles import Access, Dot, Fill, Gather, Reduction, Transpose, operands_of
from kernelpy.ir.types import f32


def tile_operation(instr: Instr, data: Mapping[Value, Array]) -> Array:
    """One that does not touch memory. `data` has its operands."""
    shape, dtype = instr.shape, instr.dtype
    match operands := operands_of(instr):
        case Fill():
            return np.broadcast_to(data[operands.value], shape)
        case Transpose():
            return np.broadcast_to(data[operands.tile], shape[::-1]).T
        case Gather():
            tile, rows, columns = (
                np.atleast_2d(data[operands.tile]),
                data[operands.from_row],
                data[operands.from_column],
            )
            rows, columns = (np.broadcast_to(index, shape).astype(np.int64) for index in (rows, columns))
            is_inside = (rows >= 0) & (rows < tile.shape[0]) & (columns >= 0) & (columns < tile.shape[1])
            return np.where(is_inside, tile[rows * is_inside, columns * is_inside], data[operands.fill])
        case Dot():
            shapes = (operands.rows, operands.k), (operands.k, operands.columns)
            working = (f32 if dtype.is_narrow_float else dtype).dtype
            a, b = (np.broadcast_to(data[x], n).astype(working) for x, n in zip(operands.factors, shapes, strict=True))
            if operands.is_tf32:
                a, b = (evaluate(ops.TF32, [factor], f32) for factor in (a, b))
            return numerics.cast(a @ b + data[operands.addend].astype(working), dtype.dtype)
        case Reduction():
            tile, combine = np.broadcast_to(data[operands.tile], operands.tile_shape), instr.op.combine
            assert combine is not None
            for axis in (axis for axis in range(2) if shape[axis] == 1):
                tile = reduce(lambda a, b: evaluate(combine, (a, b), dtype), np.split(tile, tile.shape[axis], axis))
            return tile
    return np.asarray(np.indices(shape).sum(axis=0), dtype.dtype)


def window(access: Access, data: Mapping[Value, Array]) -> tuple[Array, tuple[Array, ...]]:
    """Which elements of a tile lie in the view and under the mask, and the indices of those in the array."""
    places = [*np.indices(access.shape, np.int64)][:: -1 if access.is_transposed else 1][-len(access.sides) :]
    is_inside = np.broadcast_to(data[access.mask], access.shape)
    index = [np.full(access.shape, int(data[start])) for start in access.corner]
    for side, place in zip(access.sides, places, strict=True):
        at = int(data[side.origin]) + place
        is_inside = is_inside & (at >= 0) & (at < int(data[side.length]))
        index[side.axis] = index[side.axis] + at * int(data[side.step])
    return is_inside, tuple(each[is_inside] for each in index)
