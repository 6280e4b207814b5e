"""Keeps a number or a whole tile in the last axes of an array."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Shape, Value, const
from kernelpy.ir.tiles import Access, Side
from kernelpy.ir.types import bool_, void


def stored_shape(shape: Shape) -> Shape:
    """The lengths of those axes. A row or a column is a vector."""
    return (math.prod(shape),) if 1 in shape else shape


def store_whole(b: Builder, array: Buffer, index: Sequence[Value], value: Value) -> None:
    if value.shape:
        b.instruction(ops.TILE_STORE, _access(array, index, value.shape, value).args(), void, array)
    else:
        b.emit(ops.STORE, *index, value, target=array)


def load_whole(b: Builder, array: Buffer, index: Sequence[Value], shape: Shape) -> Value:
    if not shape:
        return b.emit(ops.LOAD, *index, target=array)
    return b.instruction(ops.TILE_LOAD, _access(array, index, shape, const(array.dtype, 0)).args(), array.dtype, array)


def _access(array: Buffer, index: Sequence[Value], shape: Shape, value: Value) -> Access:
    zero, one = (const(array.shape[0].dtype, number) for number in (0, 1))
    sides = tuple(Side(axis, zero, array.shape[axis], one) for axis in range(len(index), len(array.shape)))
    is_column = len(sides) == 1 and shape[0] > 1
    return Access.shaped(shape, is_column, value, const(bool_, True), sides, (*index, *[zero] * len(sides)))
