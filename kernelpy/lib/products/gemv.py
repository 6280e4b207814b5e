"""GEMV on a GPU: a few vectors times a matrix, which is read once, with as many loads in flight as memory can take.

A workgroup has a strip of the result's columns. Each thread accumulates a few of those over a slice of K. The slices
are then added by shuffles within each subgroup, and through shared memory between subgroups.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import kernelpy as kp
from kernelpy.lib.products.gemm import Problem, Store
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import VECTOR_BYTES, ceil_div, next_power_of_two, unsigned

_LANES = kp.subgroup_size()
_MAX_THREADS = 1024
_BUSY_THREADS = 1 << 17
_LOADS_IN_FLIGHT = 4
_TRANSPOSED_COLUMNS = 4  # they share each load of a vector
_MIN_SPLIT_BYTES = 256 << 10


@dataclass(frozen=True)
class Strips:
    """Adds up the slices of K. A subclass reads the matrix."""

    rows: int
    columns: int  # for each thread
    across: int  # lanes with different columns; the rest of the workgroup divides K
    subgroups: int

    @property
    def workgroup(self) -> tuple[int, ...]:
        return 1, 1, _LANES * self.subgroups

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return 1, ceil_div(n, self.across * self.columns)

    def multiply(self, a: Any, b: Any, start: Any, split_k: Any, shape: Any, store: Store) -> None:
        rows, columns, across, threads = self.rows, self.columns, self.across, _LANES * self.subgroups
        thread, n, width = kp.local_id(2), shape[1], across * columns
        accs = self._accumulate(a, b, start, split_k, n)
        for level in kp.unroll(range((_LANES // across).bit_length() - 1)):
            accs = [acc + kp.subgroup_shuffle(acc, thread ^ (across << level)) for acc in accs]

        partials = kp.shared((self.subgroups, rows * width), accs[0].dtype)
        if thread % _LANES < across:
            for k in kp.unroll(range(rows * columns)):
                partials[thread // _LANES, k // columns * width + thread % _LANES * columns + k % columns] = accs[k]
        kp.barrier()
        for position in range(thread, rows * width, threads):
            column = kp.group_id(2) * width + position % width
            if column < n:
                store((position // width, column), sum([partials[s, position] for s in range(self.subgroups)]))

    def _share(self) -> tuple[Any, int, Any]:
        """This thread's slice of K, how many slices there are, and the number of its group of columns."""
        k_slice, lane = divmod(kp.local_id(2), self.across)
        return k_slice, _LANES * self.subgroups // self.across, kp.group_id(2) * self.across + lane

    def _accumulate(self, a: Any, b: Any, start: Any, split_k: Any, n: Any) -> Any:
        """This thread's accumulators, row by row."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gemv(Strips):
    block_k: int  # consecutive values of k that a thread takes at once
    is_whole: bool  # whether a thread's columns are all in the matrix if one is
    min_split_k: int
    transpose_a: bool
    transpose_b: bool

    def _accumulate(self, a: Any, b: Any, start: Any, split_k: Any, n: Any) -> Any:
        """Past the last column it repeats that one, which spares a branch."""
        rows, columns, block_k, working = self.rows, self.columns, self.block_k, working_dtype(a.dtype)
        k_slice, slices, vector = self._share()
        if self.is_whole:
            positions = [min(vector, n // columns - 1) * columns + c for c in range(columns)]
        else:
            positions = [min(vector * columns + c, n - 1) for c in range(columns)]

        def added(accs: Any, step: Any) -> Any:
            xs = [working(_element(a, self.transpose_a, kp.i32(row), step)) for row in range(rows)]
            ys = [working(_element(b, self.transpose_b, step, position)) for position in positions]
            return [kp.fma(xs[k // columns], ys[k % columns], accs[k]) for k in range(rows * columns)]

        accs = [working(0) for _ in range(rows * columns)]
        stop = start + min(split_k, b.shape[self.transpose_b] - start)
        for number in range(start // block_k + k_slice, stop // block_k, slices):
            for k in kp.unroll(range(block_k)):
                accs = added(accs, number * block_k + k)
        for step in range(stop // block_k * block_k + k_slice, stop, slices):
            accs = added(accs, step)
        return accs


def _element(x: Any, is_transposed: bool, row: Any, column: Any) -> Any:
    return x[(unsigned(row), unsigned(column))[:: -1 if is_transposed else 1]]


def best(problem: Problem, transpose_a: bool, transpose_b: bool) -> Gemv:
    """Neighbouring lanes, and a thread's own loads, run along the matrix's rows in memory."""
    _, batch, m, n, k, dtype, _ = problem
    vector = VECTOR_BYTES // dtype.itemsize
    if transpose_b:
        columns, across, block_k = min(_TRANSPOSED_COLUMNS, n), 1, vector
    else:
        columns, block_k = min(vector, n), _LOADS_IN_FLIGHT
        across = next((lanes for lanes in (8, 4) if batch * n >= lanes * columns * problem.parallelism), 2)
    groups = batch * ceil_div(n, across * columns)
    wanted = min(next_power_of_two(max(1, k // block_k)) * across, next_power_of_two(_BUSY_THREADS // groups or 1))
    subgroups = subgroups_for(problem, across * columns, wanted)
    min_split_k = _MIN_SPLIT_BYTES // (across * columns * dtype.itemsize)
    is_whole = n % columns == 0 and not transpose_b
    return Gemv(m, columns, across, subgroups, block_k, is_whole, min_split_k, transpose_a, transpose_b)


def subgroups_for(problem: Problem, width: int, threads: int) -> int:
    """For a strip of so many columns, as near to so many threads as the device allows."""
    capabilities, partial_bytes = problem.place.capabilities, problem.m * width * working_dtype(problem.dtype).itemsize
    room = capabilities.shared_bytes // 2 // partial_bytes  # the rest is for emulated shuffles
    return max(1, min(room, min(threads, _MAX_THREADS, capabilities.workgroup_threads) // _LANES))
