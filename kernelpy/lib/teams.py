"""How threads share the lines of an array, which has the shape (outer, length) or (outer, length, inner).

A line is cut into *segments*, and a *team* takes one segment, a *tile* on each trip of its loop. Within a
tile the threads take turns, each with a *run* of neighbouring elements, which a GPU moves in one access.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.operands import Operand, Place

Visit = Callable[[Any, int], Any]

PACK_BYTES = 16
GROUP_THREADS = 256
MOST_TRIPS = 64  # a thread adds its tiles up in sequence, so this bounds the rounding error

_CPU_SHORT_ROW = 8  # up to this, a lane for each row beats a vector along it
_CPU_COLUMN_TRIPS = 2  # the prefetcher follows only so many rows at once
_CPU_NARROW_COLUMNS = 64  # so few that rows make one stream
_GPU_BUSY_THREADS = 1 << 20  # several times what the largest GPU holds
_GPU_FEWEST_TRIPS = 4  # they take less time than another launch
_GPU_COALESCED_THREADS = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def unsigned(index: Any) -> Any:
    """An index that cannot count from the end, which spares a test and lets accesses merge."""
    return index.dtype.unsigned(index)


@dataclass(frozen=True)
class Team:
    threads: int
    run: int
    runs: int  # for each thread in a tile
    per_group: int = 0  # teams in a workgroup; 0 for lone threads without one, which a CPU puts side by side
    reads_in_order: bool = False  # a CPU's prefetcher needs this, and LLVM shuffles the loads of a tree

    @cached_property
    def tile(self) -> int:
        return self.threads * self.run * self.runs

    def kernel(self, function: Callable[..., None], fast_math: bool = False) -> kp.Kernel:
        """`each` keeps every index in range, so nothing is checked."""
        workgroup = (self.per_group, self.threads) if self.per_group else None
        return kp.kernel(function, workgroup=workgroup, checked=False, fast_math=fast_math)

    def grid(self, shape: tuple[int, ...], segments: int) -> tuple[int, ...]:
        if len(shape) == 3:
            return shape[0], segments, shape[2]
        if self.per_group > 1:
            return shape[0] * segments, self.threads
        return (shape[0], segments * self.threads) if self.per_group else (segments, shape[0])

    # The rest runs in kernels.

    def thread(self) -> Any:
        return kp.local_id(1) if self.threads > 1 else 0

    def locate(self, lines: Any, segments: Any, trips: Any) -> tuple[Callable[[Any], Any], Any, Any, Any]:
        """The index of a position in the team's line, as a function; its segment; its start; and the elements left.

        None are left for a team that only fills up the last workgroup.
        """
        is_spare, inner = False, (kp.global_id(2),) if lines.ndim == 3 else ()
        if inner:
            outer, segment = kp.global_id(0), kp.global_id(1)
        elif self.per_group > 1:
            outer = unsigned(kp.global_id(0)) // unsigned(segments)
            segment, is_spare = kp.global_id(0) - segments.dtype(outer) * segments, outer >= unsigned(len(lines))
        elif self.per_group:
            outer, segment = kp.global_id(0), kp.group_id(1)
        else:
            segment, outer = kp.global_id(0), kp.global_id(1)
        start = segment * trips * self.tile
        left = 0 if is_spare else lines.shape[1] - start
        return (lambda j: (outer, start.dtype.unsigned(j), *inner)), segment, start, left

    def each(self, visit: Visit, start: Any, left: Any, beyond: Any = None, then: Callable[..., Any] = tuple) -> Any:
        """`visit(position, slot)` for this thread's part of the tile at `start`; or `beyond`, past the line's end.

        `then` takes the results before the paths for whole and ragged tiles join, where each would need a register.
        """
        own, stride = self.thread() * self.run, self.threads * self.run

        def visit_run(number: int) -> tuple[Any, ...]:
            return tuple(visit(start + own + (number * stride + k), number * self.run + k) for k in range(self.run))

        results: tuple[Any, ...] = ()
        if left >= self.tile:
            for number in kp.unroll(range(self.runs)):
                results += visit_run(number)
            return then(results)
        for number in kp.unroll(range(self.runs)):
            results += visit_run(number) if own + number * stride < left else (beyond,) * self.run
        return then(results)

    def each_in_segment(self, visit: Visit, start: Any, left: Any, trips: Any) -> None:
        for trip in range(trips):
            self.each(visit, start + trip * self.tile, left - trip * self.tile)

    def store(self, lines: Any, at: Callable[[Any], Any], values: tuple[Any, ...], start: Any, left: Any) -> None:
        """Writes this thread's part of the tile at `start`."""

        def write(j: Any, slot: int) -> None:
            lines[at(j)] = values[slot]

        self.each(write, start, left)


class Schedule(NamedTuple):
    team: Team
    segments: int
    trips: int

    @staticmethod
    def of(team: Team, length: int, most_trips: int) -> Schedule:
        tiles = ceil_div(length, team.tile)
        segments = ceil_div(tiles, most_trips)
        return Schedule(team, segments, ceil_div(tiles, segments))

    def launch(self, kernel: kp.Kernel, place: Place, lines: Operand, *others: Any) -> None:
        grid = self.team.grid(lines.shape, self.segments)
        kernel[grid](lines, *others, self.segments, self.trips, device=place.device)


def run_length(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """The elements in a GPU's widest access, if every row is made of whole ones."""
    is_dense = len(shape) == 2 and strides[1] == itemsize
    is_whole = strides[0] % PACK_BYTES == shape[1] * itemsize % PACK_BYTES == 0
    return PACK_BYTES // itemsize if is_dense and is_whole else 1


def run_of(lines: Operand) -> int:
    return run_length(lines.shape, lines.strides, lines.dtype.itemsize)


def streaming(is_cpu: bool, shape: tuple[int, ...], run: int) -> Schedule:
    """The fastest way to read every element once."""
    return _cpu_streaming(shape) if is_cpu else _gpu_streaming(shape, run)


@lru_cache(1024)
def _cpu_streaming(shape: tuple[int, ...]) -> Schedule:
    length = shape[1]
    if len(shape) == 3 or length <= _CPU_SHORT_ROW:
        trips = _CPU_COLUMN_TRIPS if shape[-1] > _CPU_NARROW_COLUMNS else MOST_TRIPS
        return Schedule.of(Team(1, 1, min(8, next_power_of_two(length))), length, trips)
    runs = min(8, next_power_of_two(ceil_div(length, kp.subgroup_size())))
    return Schedule.of(Team(kp.subgroup_size(), 1, runs, per_group=1, reads_in_order=True), length, MOST_TRIPS)


@lru_cache(1024)
def _gpu_streaming(shape: tuple[int, ...], run: int) -> Schedule:
    return gpu_schedule(gpu_team(shape, run, 1 if len(shape) == 3 else GROUP_THREADS), shape)


def gpu_team(shape: tuple[int, ...], run: int, most_threads: int, most_elements: int = 16) -> Team:
    """Enough threads to cover a line in one tile, if allowed, each with many loads in flight."""
    runs = next_power_of_two(ceil_div(shape[1], run))
    most_runs = max(2, most_elements // run)
    threads = min(most_threads, max(min(runs, _GPU_COALESCED_THREADS), runs // most_runs))
    per_group = 0 if threads == 1 else GROUP_THREADS // threads if threads <= kp.subgroup_size() else 1
    return Team(threads, run, min(most_runs, runs // threads), per_group)


def gpu_schedule(team: Team, shape: tuple[int, ...]) -> Schedule:
    """Segments as long as still leaves the GPU plenty of threads."""
    lines = shape[0] * shape[2] if len(shape) == 3 else shape[0]
    trips = lines * ceil_div(shape[1], team.tile) * team.threads // _GPU_BUSY_THREADS
    return Schedule.of(team, shape[1], min(max(trips, _GPU_FEWEST_TRIPS), MOST_TRIPS))
