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
from kernelpy.ir.traversal import loops
from kernelpy.ir.updates import updated_shape
from kernelpy.passes.combining.driver import contended_updates
from kernelpy.passes.tiles.rules import has_tiles

_TABLE_SIZES = 1024, 4096, 6144, 12288


class GpuSize(NamedTuple):
    """About what a GPU holds at once."""

    threads: int
    groups: int


_LARGEST = GpuSize(threads=2**18, groups=1024)
gpu_size = ContextVar("gpu_size", default=_LARGEST)  # the fuzzer shrinks it


def note_sizes(program: Program, assumptions: Assumptions) -> Program:
    """Of an optimised program. A simple kernel is asked nothing, and so never compiles again for a size."""

    def is_at_most(lengths: Sequence[Value], limit: int) -> bool:
        size: symbolic.Term = 1
        for length in lengths:
            assert isinstance(length, Param)
            size = symbolic.multiply(size, argument_term(program, length))
        return assumptions.happens_to_be_at_most(size, limit)

    updates = contended_updates(program)
    if has_tiles(program) or not (updates or program.workgroup or loops(program.body)):
        return program
    if is_at_most(program.grid, gpu_size.get().threads - 1):
        return program
    bounds = {
        array: next((size for size in _TABLE_SIZES if is_at_most(updated_shape(array, op), size)), 0)
        for array, op in updates.items()
    }
    small = {array: size for array, size in bounds.items() if size}
    return replace(program, groups_to_fill=gpu_size.get().groups, small_arrays=small)
