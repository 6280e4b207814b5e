"""Computes the tiles of indices that depend on nothing but constants, such as those of a slice or a sorting network."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.nodes import Const, Instr, Shape, Value

_MAX_DEPTH = 8


def known_indices(indices: Value, shape: Shape) -> NDArray[Any] | None:
    elements = _elements(indices, _MAX_DEPTH)
    return None if elements is None else np.broadcast_to(elements.astype(np.int64), shape)


def along(indices: NDArray[Any] | None, axis: int) -> NDArray[Any] | None:
    """The indices as a vector, if they change along this axis alone."""
    if indices is None:
        return None
    lines = indices if axis else indices.T
    return lines[0] if (lines == lines[0]).all() else None


def _elements(value: Value, depth: int) -> NDArray[Any] | None:
    if isinstance(value, Const):
        return np.asarray(value.scalar)
    if not isinstance(value, Instr) or not value.shape or value.dtype.is_float or not depth:
        return None
    if value.op is ops.TILE_INDEX:
        return np.asarray(np.indices(value.shape).sum(0), value.dtype.dtype)
    if value.op.evaluate is None:
        return None
    operands = [_elements(arg, depth - 1) for arg in value.args]
    return None if any(operand is None for operand in operands) else evaluate(value.op, operands, value.dtype)
