"""Lets a workgroup run several threads of the grid in turn, so that its producer can fetch for the next one early."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.analysis.uniformity import Divergence
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.ir.nodes import For, Id, Loop, Position, Program, position
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import walk
from kernelpy.ir.types import i32, u32
from kernelpy.passes.tiles.indices import Index

_BAND = 8  # rows of the grid that run together, so that their factors meet in the second-level cache
_UNEVEN_BAND = 16  # at least, so that the last has enough short threads to run beside its longest


def is_even(program: Program) -> bool:
    """Whether every thread runs its loops equally often. Others are better dealt out by the hardware."""
    varying = Divergence(program, lambda value: isinstance(value, Position))
    return not any(loop in varying for loop in walk(program.body) if isinstance(loop, For | Loop))


@contextmanager
def each_thread_of_the_grid(copy: Rewriter, *, are_even: bool) -> Iterator[None]:
    """A loop over this workgroup's share of the grid."""
    b, program = copy.b, copy.program
    grid = [Index(b, b.cast(length, u32)) for length in program.grid]
    first, stride = Index(b, position(Id.GROUP, 0, u32, (1,))), Index(b, ptx.compute(b, u32, "mov.u32 %0, %%nctaid.x;"))
    total = math.prod(grid[1:], start=grid[0])
    with b.counting(((total - first - 1) // stride + 1).value, "share") as loop:
        number, indices = Index(b, loop.index) * stride + first, []
        if len(grid) > 1:
            number, within = number // (grid[-2] * grid[-1]), number % (grid[-2] * grid[-1])
            band = _BAND if are_even else (grid[-2] - 1) // (grid[-2] // _UNEVEN_BAND).max(1) + 1
            top, within = within // (grid[-1] * band) * band, within % (grid[-1] * band)
            height = (grid[-2] - top).min(band)
            indices = [top + within % height, within // height]
        for axis, index in enumerate([number, *indices][-len(grid) :]):
            copy.values[position(Id.GLOBAL, axis, i32, None)] = b.cast(index.value, i32)
        yield
