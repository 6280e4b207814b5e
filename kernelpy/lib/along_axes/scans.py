"""Prefix sums and products: fold each segment, scan the results, then scan each segment from where the one before ends.

No workgroup waits for another, which WebGPU would not allow. Where one may, `single_pass` is faster.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import kernelpy as kp
from kernelpy.lib import teams
from kernelpy.lib.along_axes import folding, prefixes, single_pass
from kernelpy.lib.along_axes.lines import Lines, flattened
from kernelpy.lib.along_axes.prefixes import Scan
from kernelpy.lib.folds import sum_dtype, working_dtype
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of
from kernelpy.lib.teams import Schedule, Team

_GPU_SHORT_ROW = 8  # up to this, a row has one thread
_GPU_SEGMENT_TRIPS = 3  # for a row that is cut anyway; longer segments are up to a tenth slower


def cumsum(x: Any, axis: int | None = None, *, device: DeviceOption = None) -> Any:
    """The inclusive prefix sums along `axis`, or of the flattened array. Their dtype is that of `sum`."""
    return _scan(prefixes.sums, x, axis, device)


def cumprod(x: Any, axis: int | None = None, *, device: DeviceOption = None) -> Any:
    """The same for products."""
    return _scan(prefixes.products, x, axis, device)


def _scan(kind: Callable[[kp.DType], Scan], x: Any, axis: int | None, device: DeviceOption) -> Any:
    place = Place.of(device, x)
    x = place.take(x)
    if axis is None:
        x, axis = flattened(place, x), 0
    lines, dtype = Lines.of(x, operator.index(axis)), sum_dtype(dtype_of(x))
    if 0 in x.shape:
        return place.give(place.empty(x.shape, dtype))
    return place.give(lines.restore(scan_lines(place, lines.take(place, x), dtype, kind), x.shape))


def scan_lines(
    place: Place, lines: Operand, dtype: kp.DType, kind: Callable[[kp.DType], Scan] = prefixes.sums
) -> Operand:
    working = working_dtype(dtype)
    if kind is prefixes.sums and single_pass.suits(place, lines, working):
        return single_pass.scan(place, lines, working, dtype)
    scan, schedule = kind(working), _schedule(place, lines)
    ends = lines
    if schedule.segments > 1:
        ends = scan_lines(place, folding.fold_segments(place, lines, scan.fold, schedule), working, kind)
    out = place.empty(lines.shape, dtype)
    schedule.launch(_kernel(schedule.team, scan), place, lines, ends, out)
    return out


def _schedule(place: Place, lines: Operand) -> Schedule:
    """A team is one thread or a subgroup, so that a scan needs no barrier."""
    if place.is_cpu or lines.ndim == 3:
        return teams.streaming(place.is_cpu, lines.shape, run=1)
    return _gpu_rows(lines.shape, teams.run_of(lines))


@lru_cache(1024)
def _gpu_rows(shape: tuple[int, ...], run: int) -> Schedule:
    length, threads = shape[1], kp.subgroup_size()
    if length <= _GPU_SHORT_ROW:
        return teams.gpu_schedule(teams.gpu_team(shape, run, most_threads=1), shape)
    run = run if length >= threads * run else 1
    runs = min(8 if run == 1 else max(2, 16 // run), teams.next_power_of_two(teams.ceil_div(length, threads * run)))
    team = Team(threads, run, runs, teams.GROUP_THREADS // threads)
    schedule = teams.gpu_schedule(team, shape)
    return schedule if schedule.segments == 1 else Schedule.of(team, length, _GPU_SEGMENT_TRIPS)


@cache
def _kernel(team: Team, scan: Scan) -> kp.Kernel:
    working, nothing, combine = scan.fold.dtype, scan.nothing, scan.fold.combine

    def scan_segments(lines: Any, ends: Any, out: Any, segments: Any, trips: Any) -> None:
        at, segment, start, left = team.locate(lines, segments, trips)
        base = working(ends[at(segment - 1)]) if segment > 0 and left > 0 else nothing
        carry = nothing
        for trip in range(trips):
            done = trip * team.tile
            values = team.each(lambda j, _: working(lines[at(j)]), start + done, left - done, nothing)
            own, total = prefixes.scan_tile(team, scan, values)
            team.store(out, at, tuple(combine(base, combine(carry, value)) for value in own), start + done, left - done)
            carry = combine(carry, total)

    return team.kernel(scan_segments)
