"""Prefix sums and products: fold each segment, scan the results, then scan each segment from where the one before ends.

No workgroup waits for another, which WebGPU would not allow. Where one may, `single_pass` is faster.
"""

from __future__ import annotations

import operator
from functools import cache, lru_cache
from typing import Any

import kernelpy as kp
from kernelpy.lib import accumulators, folds, pairs, teams
from kernelpy.lib.along_axes import folding, prefixes, single_pass
from kernelpy.lib.along_axes.lines import Lines, flattened
from kernelpy.lib.folds import Fold, Function
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of
from kernelpy.lib.teams import Schedule, Team

_GPU_SHORT_ROW = 8  # up to this, a row has one thread
_GPU_SEGMENT_TRIPS = 3  # for a row that is cut anyway; longer segments are up to a tenth slower


def cumsum(
    x: Any, axis: int | None = None, *, dtype: Any = None, checked: bool = False, device: DeviceOption = None
) -> Any:
    """The inclusive prefix sums along `axis`, or of the flattened array. Their dtype is that of `sum`."""
    return _scan(False, x, axis, dtype, checked, device)


def cumprod(
    x: Any, axis: int | None = None, *, dtype: Any = None, checked: bool = False, device: DeviceOption = None
) -> Any:
    """The same for products."""
    return _scan(True, x, axis, dtype, checked, device)


def _scan(is_product: bool, x: Any, axis: int | None, wanted: Any, checked: bool, device: DeviceOption) -> Any:
    place = Place.of(device, x)
    x = place.take(x)
    if axis is None:
        x, axis = flattened(place, x), 0
    lines = Lines.of(x, operator.index(axis))
    fold, dtype = accumulators.choose(place, is_product, dtype_of(x), lines.shape[1], wanted, checked)
    if 0 in x.shape:
        return place.give(place.empty(x.shape, dtype))
    return place.give(lines.restore(scan_lines(place, lines.take(place, x), fold, dtype), x.shape))


def scan_lines(place: Place, lines: Any, fold: Fold, dtype: kp.DType, second: kp.DType | None = None) -> Any:
    """The prefixes are of `dtype`, or are pairs if there is a `second`."""
    one = pairs.leading(lines)
    if single_pass.suits(place, one, fold):
        return single_pass.scan(place, lines, fold, dtype)
    team, segments, trips = schedule = _schedule(place, one)
    ends = lines
    if segments > 1:
        totals = folding.fold_segments(place, lines, fold, schedule)
        ends = scan_lines(place, totals, folds.of_partial_results(fold), fold.dtype, fold.second)
    elif fold.second is not None:  # never read, but it must have the type of a state
        ends = pairs.empty(place, (1,) * one.ndim, fold.dtype, fold.second)
    out = pairs.empty(place, one.shape, dtype, second)
    _kernel(team, fold)[team.grid(one.shape, segments)](lines, ends, out, segments, trips, device=place.device)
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
def _kernel(team: Team, fold: Fold) -> kp.Kernel:
    nothing, combine = prefixes.nothing_of(fold), fold.combine

    def as_state(end: Any) -> Any:
        return end if fold.second is not None else fold.dtype(end)

    def scan_segments(lines: Any, ends: Any, out: Any, segments: Any, trips: Any) -> None:
        at, segment, start, left = team.locate(pairs.leading(lines), segments, trips)
        base = as_state(pairs.load(ends, at(segment - 1))) if segment > 0 and left > 0 else nothing
        carry = nothing
        for trip in range(trips):
            done = trip * team.tile
            values = team.each(lambda j, _: fold.state(pairs.load(lines, at(j)), j), start + done, left - done, nothing)
            own, total = prefixes.scan_tile(team, fold, nothing, values)
            results = tuple(combine(base, combine(carry, value)) for value in own)
            folds.require_fit(fold, results, pairs.leading(out).dtype)
            team.each(_writer(fold, out, at, results), start + done, left - done)
            carry = combine(carry, total)

    return team.kernel(scan_segments)


def _writer(fold: Fold, out: Any, at: Function, results: tuple[Any, ...]) -> Function:
    return lambda j, slot: pairs.store(out, at(j), fold.finish(results[slot]))
