"""Notes the sizes on which a GPU's schedule depends. They become assumptions, so each launch tests them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.integer_bounds import argument_term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Param, Program, Value, constants
from kernelpy.ir.ops import Op
from kernelpy.ir.tiles import Dot
from kernelpy.ir.traversal import instructions, loops
from kernelpy.ir.updates import updated_shape
from kernelpy.passes.combining.driver import contended_updates
from kernelpy.passes.packing.coarsening import is_elementwise, packable_accesses
from kernelpy.passes.packing.rows import element_bytes, shape_of
from kernelpy.passes.tiles.coarsening import Tiling, find_tiling
from kernelpy.passes.tiles.rules import has_tiles

# There are few classes of each size, since a launch in another class compiles the kernel again.
_TABLE_SIZES = 1024, 4096, 6000, 12000
_COARSENINGS = 16, 4
_JOINED = 4, 2  # threads with tiles
_THREADS_FOR_A_CORE = 2048  # of the resident ones. A thread with large tiles takes the whole core.
_WAVES = 3  # that must be left of the grid, since the last is seldom full
_WASTE = 16  # one thread in so many may be beyond the grid
_SHORT_ROW_BYTES, _THREADS_FOR_A_LONG_ROW = 4096, 128
# Shorter rows stay in the cache anyway, and longer ones never do. More threads have too few iterations to unroll.
_PACED_ROW_BYTES, _MOST_PACED_THREADS = (6144, 16384), 256
_SHARE_FOR_TABLES = 8  # a launch that fills less of the GPU is over before its atomics have queued for long


# About as many as the largest GPUs hold at once. The fuzzer shrinks it.
resident_threads = ContextVar("resident_threads", default=2**18)


def note_sizes(program: Program, assumptions: Assumptions) -> Program:
    """Of an optimised program. It asks only what could change the code."""
    sizes = _Sizes(program, assumptions)
    if has_tiles(program):
        return sizes.with_joinable_tiles()
    bounds = {array: sizes.table_size(array, op) for array, op in contended_updates(program).items()}
    small = {array: size for array, size in bounds.items() if size}
    most = sizes.most_coarsening()
    has_long_rows = most > 1 and not sizes.rereads_at_most(_SHORT_ROW_BYTES)
    if has_long_rows:  # smaller workgroups are more at a time, and each must find its row still in the cache
        most = min(most, 1 << max(math.prod(program.workgroup or ()) // _THREADS_FOR_A_LONG_ROW, 1).bit_length() - 1)
    return replace(
        program,
        most_coarsening=most,
        small_arrays=small,
        rereads_rows=has_long_rows and sizes.gains_from_pacing(),
        resident_threads=sizes.resident,
    )


class _Sizes:
    def __init__(self, program: Program, assumptions: Assumptions) -> None:
        self.program, self.assumptions, self.resident = program, assumptions, resident_threads.get()

    def table_size(self, array: Buffer, op: Op) -> int:
        if not self._has_threads(self.resident // _SHARE_FOR_TABLES):
            return 0
        return next((size for size in _TABLE_SIZES if self._is_at_most(updated_shape(array, op), size)), 0)

    def most_coarsening(self) -> int:
        if is_elementwise(self.program) or not self._packable:
            return 1
        return next((count for count in _COARSENINGS if self._has_threads(self.resident * count // 2)), 1)

    def rereads_at_most(self, nbytes: int) -> bool:
        """Whether no row that a workgroup passes over twice is longer."""
        passes = Counter(
            array
            for loop in loops(self.program.body)
            if self.program.workgroup and not loops(loop.body)
            for array in {x.buffer: x for x in instructions(loop.body) if x.op is ops.LOAD and x in self._packable}
        )
        again = (array for array, count in passes.items() if count > 1)
        return all(self._is_at_most(shape_of(array)[-1:], nbytes // element_bytes(array)) for array in again)

    def gains_from_pacing(self) -> bool:
        least, most = _PACED_ROW_BYTES
        is_small = math.prod(self.program.workgroup or ()) <= _MOST_PACED_THREADS
        return is_small and not self.rereads_at_most(least) and self.rereads_at_most(most)

    @cached_property
    def _packable(self) -> Collection[Instr]:
        return packable_accesses(self.program)

    def with_joinable_tiles(self) -> Program:
        program, filling = self.program, self.resident // _THREADS_FOR_A_CORE
        if not any(x.op is ops.TILE_DOT and _may_use_tensor_cores(Dot.of(x.args)) for x in instructions(program.body)):
            return program
        tilings = {axis: tiling for axis in range(len(program.grid)) if (tiling := find_tiling(program, axis))}
        if not tilings or not self._has_threads(filling):
            return program
        most = next((count for count in _JOINED if self._has_threads(filling * _WAVES * count)), 1)
        counts = [count for count in _JOINED if count <= 2 * most]  # a cluster joins two more
        joinable = {axis: self._joinable(program.grid[axis], tiling, counts) for axis, tiling in tilings.items()}
        return replace(program, joinable=joinable, most_coarsening=most)

    def _joinable(self, length: Value, tiling: Tiling, counts: Sequence[int]) -> int:
        """The grid is rounded up to a multiple of this, so the threads beyond it must be few, and do nothing."""
        threads = self._term(length)
        for stored in tiling.lengths:
            if not isinstance(stored, Param) or not self._is_below(self._term(stored), 1, threads, tiling.size):
                return 1

        def wastes_little(count: int) -> bool:
            rounded = symbolic.multiply(symbolic.floor_divide(symbolic.add(threads, count - 1), count), count)
            return not self.resident or self._is_below(rounded, _WASTE - 1, threads, _WASTE)

        return next(filter(wastes_little, counts), 1)

    def _is_below(self, x: symbolic.Term, x_factor: int, y: symbolic.Term, y_factor: int) -> bool:
        difference = symbolic.add(symbolic.multiply(x, x_factor), symbolic.multiply(y, -y_factor))
        return self.assumptions.happens_to_be_at_most(difference, 0)

    def _term(self, length: Value) -> symbolic.Term:
        return argument_term(self.program, length) if isinstance(length, Param) else constants([length])[0]

    def _has_threads(self, count: int) -> bool:
        return not self._is_at_most(self.program.grid, count - 1)

    def _is_at_most(self, lengths: Sequence[Value], limit: int) -> bool:
        size: symbolic.Term = 1
        for length in lengths:
            size = symbolic.multiply(size, self._term(length))
        return self.assumptions.happens_to_be_at_most(size, limit)


def _may_use_tensor_cores(dot: Dot) -> bool:
    return dot.a.dtype.bits < 32 or dot.is_tf32
