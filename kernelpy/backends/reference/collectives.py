"""The meaning of the group and subgroup operations."""

from __future__ import annotations

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import SUBGROUP_SIZE, Op


def apply_collective(op: Op, *operands: Array) -> Array:
    """Each operand, like the result, has a row for each workgroup or subgroup."""
    if op is ops.SUBGROUP_SHUFFLE:
        return shuffled(*operands)
    rows, size = operands[0].copy(), operands[0].shape[1]
    if op is ops.SUBGROUP_BALLOT:
        return apply_collective(ops.SUBGROUP_SUM, rows.astype(np.uint32) << np.arange(size, dtype=np.uint32))
    assert op.combine is not None
    assert op.combine.evaluate is not None
    for step in (1 << power for power in range((size - 1).bit_length())):
        rows[:, step:] = op.combine.evaluate(rows[:, :-step], rows[:, step:])
    return rows if op in ops.SCANS else np.repeat(rows[:, -1:], size, axis=1)


def shuffled(rows: Array, lanes: Array) -> Array:
    whole = np.zeros((*rows.shape[:-1], SUBGROUP_SIZE), rows.dtype)
    whole[..., : rows.shape[-1]] = rows
    return np.take_along_axis(whole, np.broadcast_to(lanes % SUBGROUP_SIZE, rows.shape), axis=-1)
