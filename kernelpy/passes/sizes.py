"""Notes the sizes on which a GPU's schedule depends. They become assumptions, so each launch tests them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.integer_bounds import argument_term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Param, Program, Value
from kernelpy.ir.ops import Op
from kernelpy.ir.traversal import instructions, loops
from kernelpy.ir.updates import updated_shape
from kernelpy.passes.combining.driver import contended_updates
from kernelpy.passes.packing.coarsening import is_elementwise, packable_accesses
from kernelpy.passes.tiles.rules import has_tiles

# There are few classes of each size, since a launch in another class compiles the kernel again.
_TABLE_SIZES = 1024, 4096, 6000, 12000
_COARSENINGS = 16, 4
_SHORT_ROW_BYTES, _THREADS_FOR_A_LONG_ROW = 4096, 128
_SHARE_FOR_TABLES = 8  # a launch that fills less of the GPU is over before its atomics have queued for long


# About as many as the largest GPUs hold at once. The fuzzer shrinks it.
resident_threads = ContextVar("resident_threads", default=2**18)


def note_sizes(program: Program, assumptions: Assumptions) -> Program:
    """Of an optimised program. It asks only what could change the code."""
    if has_tiles(program):
        return program
    sizes = _Sizes(program, assumptions)
    bounds = {array: sizes.table_size(array, op) for array, op in contended_updates(program).items()}
    small = {array: size for array, size in bounds.items() if size}
    return replace(
        program, most_coarsening=sizes.most_coarsening(), small_arrays=small, resident_threads=sizes.resident
    )


class _Sizes:
    def __init__(self, program: Program, assumptions: Assumptions) -> None:
        self.program, self.assumptions, self.resident = program, assumptions, resident_threads.get()

    def table_size(self, array: Buffer, op: Op) -> int:
        if not self._has_threads(self.resident // _SHARE_FOR_TABLES):
            return 0
        return next((size for size in _TABLE_SIZES if self._is_at_most(updated_shape(array, op), size)), 0)

    def most_coarsening(self) -> int:
        program = self.program
        accesses = () if is_elementwise(program) else packable_accesses(program)
        if not accesses:
            return 1
        most = next((count for count in _COARSENINGS if self._has_threads(self.resident * count // 2)), 1)
        if most == 1 or program.workgroup is None:
            return most
        # Smaller workgroups are more at a time, and each must find its row still in the cache at its second pass.
        passes = Counter(
            array
            for loop in loops(program.body)
            for array in dict.fromkeys(x.buffer for x in instructions(loop.body) if x.op is ops.LOAD and x in accesses)
            if not loops(loop.body)
        )
        again = (array for array, count in passes.items() if count > 1)
        if all(self._is_at_most(array.shape[-1:], _SHORT_ROW_BYTES // array.dtype.itemsize) for array in again):
            return most
        return min(most, 1 << max(math.prod(program.workgroup) // _THREADS_FOR_A_LONG_ROW, 1).bit_length() - 1)

    def _has_threads(self, count: int) -> bool:
        return not self._is_at_most(self.program.grid, count - 1)

    def _is_at_most(self, lengths: Sequence[Value], limit: int) -> bool:
        size: symbolic.Term = 1
        for length in lengths:
            assert isinstance(length, Param)
            size = symbolic.multiply(size, argument_term(self.program, length))
        return self.assumptions.happens_to_be_at_most(size, limit)
