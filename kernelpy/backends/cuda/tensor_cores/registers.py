"""How the consumers hold every tile: as the matrix instructions leave their results.

Each warp has 16 rows. Each row lies in four neighbouring lanes, which take turns at pairs of columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, Shape, Value
from kernelpy.ir.tiles import Mma
from kernelpy.ir.types import DType, i32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Axis, Layout

WARP = 32
WARPGROUP = 128
WARP_ROWS = 16
WARPGROUP_ROWS = 64

T = TypeVar("T")


def warpgroups_for(rows: int) -> int:
    return 3 if rows == 3 * WARPGROUP_ROWS else min(2, -(-rows // WARPGROUP_ROWS))


def accumulator_layout(warpgroups: int) -> Layout:
    return Axis(WARP * warpgroups, run=1, band=8, repeats=2), Axis(4, run=2, band=4)


def registers_for(shape: Shape, dtype: DType, warpgroups: int) -> int:
    elements = math.prod(len(axis.offsets(n)) for axis, n in zip(accumulator_layout(warpgroups), shape, strict=True))
    return elements * max(1, dtype.itemsize // 4)


def result_registers(block: Block, warpgroups: int) -> int:
    """For all of a block's own products at once. One that adds to another's result takes no more."""
    products = [x for x in block if isinstance(x, Instr) and x.op is ops.MMA]
    addends = (Mma.of(x.args).addend for x in products)
    continued = {x.args[-1] if isinstance(x, Instr) and x.op is ops.MMA_WAIT else x for x in addends}
    return sum(registers_for(x.shape, x.dtype, warpgroups) for x in products if x not in continued)


def from_neighbour(thread: Index, value: Value, distance: int) -> Value:
    """The value of the lane whose number differs from this one's in the bits of `distance`."""
    lane = thread.b.cast((thread ^ distance).value, i32)
    return thread.b.emit(ops.SUBGROUP_SHUFFLE, value, lane, dtype=value.dtype)


def interleaved(rows: Sequence[Sequence[T]], run: int) -> list[T]:
    """In the order of an instruction's registers: a run from each of a thread's rows in turn."""
    return [item for start in range(0, len(rows[0]), run) for row in rows for item in row[start : start + run]]


def separated(items: Sequence[T], rows: int, run: int) -> list[list[T]]:
    """The inverse of `interleaved`."""
    return [[item for k, item in enumerate(items) if k // run % rows == row] for row in range(rows)]
