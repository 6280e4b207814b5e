"""A few vectors times a matrix, on a GPU: one sweep over the matrix, with as many loads in flight as memory can take.

A workgroup has a strip of the result's columns. Each thread takes a few of those over a slice of the depth, and
keeps its own sums to the end.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kernelpy as kp
from kernelpy.lib.folds import working_dtype
from kernelpy.lib.products.tilings import Job
from kernelpy.lib.teams import PACK_BYTES, ceil_div, next_power_of_two, unsigned

_LANES = kp.subgroup_size()
_MOST_THREADS = 1024
_BUSY_THREADS = 1 << 17
_LOADS_IN_FLIGHT = 4
_TURNED_COLUMNS = 4  # they share each load of a vector
_LEAST_PART_BYTES = 256 << 10


@dataclass(frozen=True)
class Sweep:
    rows: int
    columns: int  # for each thread
    across: int  # lanes with different columns; the rest of the workgroup shares the depth
    subgroups: int
    depth: int  # neighbouring steps that a thread takes at once
    is_whole: bool  # whether a thread's columns are all in the matrix if one is
    least_share: int
    a_is_turned: bool
    b_is_turned: bool

    @property
    def workgroup(self) -> tuple[int, ...]:
        return 1, 1, _LANES * self.subgroups

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return 1, ceil_div(n, self.across * self.columns)

    def multiply(self, a: Any, b: Any, start: Any, share: Any, shape: Any, put: Callable[[Any, Any], None]) -> None:
        rows, columns, across, threads = self.rows, self.columns, self.across, _LANES * self.subgroups
        thread, n, width = kp.local_id(2), shape[1], across * columns
        totals = self._own_totals(a, b, start, share, n)
        for level in kp.unroll(range((_LANES // across).bit_length() - 1)):
            totals = [total + kp.subgroup_shuffle(total, thread ^ (across << level)) for total in totals]

        partials = kp.shared((self.subgroups, rows * width), totals[0].dtype)
        if thread % _LANES < across:
            for k in kp.unroll(range(rows * columns)):
                partials[thread // _LANES, k // columns * width + thread % _LANES * columns + k % columns] = totals[k]
        kp.barrier()
        for place in range(thread, rows * width, threads):
            column = kp.group_id(2) * width + place % width
            if column < n:
                put((place // width, column), sum([partials[s, place] for s in range(self.subgroups)]))

    def _own_totals(self, a: Any, b: Any, start: Any, share: Any, n: Any) -> Any:
        """This thread's, row by row. Past the last column it takes that one again, which spares a branch."""
        rows, columns, depth, wide = self.rows, self.columns, self.depth, working_dtype(a.dtype)
        own_slice, lane = divmod(kp.local_id(2), self.across)
        slices, run = _LANES * self.subgroups // self.across, kp.group_id(2) * self.across + lane
        if self.is_whole:
            places = [min(run, n // columns - 1) * columns + c for c in range(columns)]
        else:
            places = [min(run * columns + c, n - 1) for c in range(columns)]

        def added(totals: Any, step: Any) -> Any:
            xs = [wide(_element(a, self.a_is_turned, kp.i32(row), step)) for row in range(rows)]
            ys = [wide(_element(b, self.b_is_turned, step, place)) for place in places]
            return [kp.fma(xs[k // columns], ys[k % columns], totals[k]) for k in range(rows * columns)]

        totals = [wide(0) for _ in range(rows * columns)]
        stop = start + min(share, b.shape[self.b_is_turned] - start)
        for number in range(start // depth + own_slice, stop // depth, slices):
            for k in kp.unroll(range(depth)):
                totals = added(totals, number * depth + k)
        for step in range(stop // depth * depth + own_slice, stop, slices):
            totals = added(totals, step)
        return totals


def _element(x: Any, is_turned: bool, row: Any, column: Any) -> Any:
    return x[(unsigned(row), unsigned(column))[:: -1 if is_turned else 1]]


def best(job: Job, a_is_turned: bool, b_is_turned: bool) -> Sweep:
    """Neighbouring lanes, and a thread's own loads, run along the matrix's rows in memory."""
    run = PACK_BYTES // job.dtype.itemsize
    if b_is_turned:
        columns, across, depth = min(_TURNED_COLUMNS, job.n), 1, run
    else:
        columns, depth = min(run, job.n), _LOADS_IN_FLIGHT
        across = next((lanes for lanes in (8, 4) if job.batch * job.n >= lanes * columns * job.at_once), 2)
    groups = job.batch * ceil_div(job.n, across * columns)
    wanted = min(next_power_of_two(max(1, job.k // depth)) * across, next_power_of_two(_BUSY_THREADS // groups or 1))
    limits, partial_bytes = (
        job.place.target.info["limits"],
        job.m * across * columns * working_dtype(job.dtype).itemsize,
    )
    room = limits["shared_bytes"] // 2 // partial_bytes  # the rest is for shuffles, on a device without its own
    subgroups = max(1, min(room, min(wanted, _MOST_THREADS, limits["guaranteed_workgroup_threads"]) // _LANES))
    least_share = _LEAST_PART_BYTES // (across * columns * job.dtype.itemsize)
    is_whole = job.n % columns == 0 and not b_is_turned
    return Sweep(job.m, columns, across, subgroups, depth, is_whole, least_share, a_is_turned, b_is_turned)
