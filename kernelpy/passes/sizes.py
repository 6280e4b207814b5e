"""Notes the sizes on which a GPU's schedule depends. They become assumptions, so each launch tests them."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.integer_bounds import argument_term
from kernelpy.ir.nodes import Param, Program, Value
from kernelpy.ir.updates import updated_shape
from kernelpy.passes.combining.driver import contended_updates
from kernelpy.passes.packing.coarsening import may_gain
from kernelpy.passes.tiles.rules import has_tiles

# There are few classes of each size, since a launch in another class compiles the kernel again.
_TABLE_SIZES = 1024, 4096, 6144, 12288
_COARSENINGS = 16, 4
_SHARE_FOR_TABLES = 8  # a launch that fills less of the GPU is over before its atomics have queued for long


class GpuSize(NamedTuple):
    """About what a GPU holds at once."""

    threads: int
    groups: int


_LARGEST = GpuSize(threads=2**18, groups=1024)
gpu_size = ContextVar("gpu_size", default=_LARGEST)  # the fuzzer shrinks it


def note_sizes(program: Program, assumptions: Assumptions) -> Program:
    """Of an optimised program. It asks only what could change the code."""

    def is_at_most(lengths: Sequence[Value], limit: int) -> bool:
        size: symbolic.Term = 1
        for length in lengths:
            assert isinstance(length, Param)
            size = symbolic.multiply(size, argument_term(program, length))
        return assumptions.happens_to_be_at_most(size, limit)

    def has_threads(count: int) -> bool:
        return not is_at_most(program.grid, count - 1)

    if has_tiles(program):
        return program
    gpu, small = gpu_size.get(), {}
    for array, op in contended_updates(program).items():
        if has_threads(gpu.threads // _SHARE_FOR_TABLES):
            small[array] = next((size for size in _TABLE_SIZES if is_at_most(updated_shape(array, op), size)), 0)
    counts = (count for count in _COARSENINGS if has_threads(gpu.threads * count // 2))
    return replace(
        program,
        most_coarsening=next(counts, 1) if may_gain(program) else 1,
        small_arrays={array: size for array, size in small.items() if size},
        groups_to_fill=gpu.groups,
    )
