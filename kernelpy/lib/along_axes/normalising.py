"""Softmax, its logarithm, and layer norm: the kernels that carry out a formula along each line."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import folds, teams
from kernelpy.lib.along_axes import folding, formulas
from kernelpy.lib.along_axes import reductions as reducing
from kernelpy.lib.along_axes.folding import Stage, fold_segment, over_team, pairwise
from kernelpy.lib.along_axes.formulas import Formula, several_sums
from kernelpy.lib.along_axes.lines import Axes, Lines, Restoring, hashable
from kernelpy.lib.elementwise import mapping
from kernelpy.lib.folds import Function
from kernelpy.lib.operands import DeviceOption, Operand, Place, as_dtype
from kernelpy.lib.teams import Schedule, Team

_HELD_BYTES = 128  # of a line, in the registers of one GPU thread
_CPU_CACHED_ROW = 1 << 16
_CACHED_COLUMN = 64


def softmax(x: Any, axis: Axes = -1, *, device: DeviceOption = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    place = Place.of(device, x)
    return _normalise(place, formulas.SOFTMAX, place.take(x), hashable(axis), None, None, 0.0)


def log_softmax(x: Any, axis: Axes = -1, *, device: DeviceOption = None) -> Any:
    """`x - log(sum(exp(x)))` along `axis`, without overflow."""
    place = Place.of(device, x)
    return _normalise(place, formulas.LOG_SOFTMAX, place.take(x), hashable(axis), None, None, 0.0)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, device: DeviceOption = None) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis."""
    place = Place.of(device, x, weight, bias)
    x = place.take(x)
    weight, bias = _vector(place, "weight", weight, x), _vector(place, "bias", bias, x)
    return _normalise(place, formulas.LAYER_NORM, x, -1, weight, bias, float(eps))


def _vector(place: Place, name: str, given: Any, x: Operand) -> Operand | None:
    vector = None if given is None else place.take(given)
    if vector is not None and vector.shape != x.shape[-1:]:
        raise ValueError(f"{name} has the shape {vector.shape}, but the last axis of x has {x.shape[-1:]}")
    return vector


def _normalise(
    place: Place, formula: Formula, x: Operand, axis: Axes, weight: Operand | None, bias: Operand | None, eps: float
) -> Any:
    dtype, plan = _plan(place, formula, x.shape, x.strides, x.dtype, axis, weight is not None, bias is not None)
    if plan is None:
        return place.give(place.empty(x.shape, dtype))
    if x.dtype.kind in "iu" and x.dtype.itemsize >= 4:
        # Every formula ignores a common offset, and f32 would round away small differences between large integers.
        greatest = reducing.max(x, axis, keepdims=True, device=place.device)
        x = mapping.map(_difference, x, greatest, out=place.empty(x.shape, kp.f32), device=place.device)
        return _normalise(place, formula, x, axis, weight, bias, eps)
    lines, out = plan.lines.take(place, x), place.empty(plan.lines.shape, dtype)
    arguments = [lines, lines if weight is None else weight, lines if bias is None else bias, eps, out]
    if plan.reductions:
        centres = folding.run(place, plan.reductions[0], lines)
        totals = [folding.run(place, stages, lines, centres) for stages in plan.reductions[1:]]
        arguments += centres, totals[0], totals[-1]
    plan.kernel[plan.grid](*arguments, plan.segments, plan.trips, device=place.device)
    return place.give(plan.restoring.of(out))


def _difference(value: Any, greatest: Any) -> Any:
    return -kp.f32(teams.unsigned(greatest) - teams.unsigned(value))


class _Plan(NamedTuple):
    lines: Lines
    restoring: Restoring
    reductions: tuple[tuple[Stage, ...], ...]  # of long lines: for the centre, and for each term
    kernel: kp.Kernel
    grid: tuple[int, ...]
    segments: int
    trips: int


@lru_cache(4096)
def _plan(
    place: Place,
    formula: Formula,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    given: Any,
    axis: Axes,
    *affine: bool,
) -> tuple[kp.DType, _Plan | None]:
    """The result's dtype, and a plan if there are any elements."""
    given, formula = as_dtype(given), formulas.on_cpu(formula) if place.is_cpu else formula
    lines, dtype = Lines.plan(shape, strides, given.itemsize, axis), given if given.is_float else kp.f32
    if 0 in shape:
        return dtype, None
    working, geometry = folds.working_dtype(dtype), (place.is_cpu, lines.shape, lines.run)
    reductions = []
    if schedule := _whole_lines(place, lines, working):
        make = _in_registers if schedule.trips == 1 else _from_cache
    else:
        make, schedule = _from_totals, teams.streaming(*geometry)
        reductions.append(folding.stages(*geometry, formula.fold(working), working, epilogue=formula.centre))
        for term in _terms_of_element(formula, working):
            reductions.append(folding.stages(*geometry, folds.summing(working), working, prologue=term))
    team, segments, trips = schedule
    kernel, grid = make(team, formula, working, *affine), team.grid(lines.shape, segments)
    return dtype, _Plan(lines, lines.restoring(shape), tuple(reductions), kernel, grid, segments, trips)


def _whole_lines(place: Place, lines: Lines, working: kp.DType) -> Schedule | None:
    """A team for each line, unless the lines are too long for that."""
    length, are_columns = lines.shape[1], len(lines.shape) == 3
    if are_columns or place.is_cpu:
        is_cached = length <= (_CACHED_COLUMN if are_columns else _CPU_CACHED_ROW)
        team = teams.streaming(place.is_cpu, lines.shape, lines.run).team
        return Schedule.of(team, length, most_trips=length) if is_cached else None
    most_threads = place.target.info["limits"]["guaranteed_workgroup_threads"]
    return _held_rows(length, lines.run, most_threads, _HELD_BYTES // working.itemsize)


def _held_rows(length: int, run: int, most_threads: int, most_elements: int) -> Schedule | None:
    for elements in (most_elements // 2, most_elements):
        team = teams.gpu_team((1, length), run, 1 << (most_threads.bit_length() - 1), elements)
        if length <= team.tile:
            return Schedule(team, 1, 1)
    return None


@cache
def _terms_of_element(formula: Formula, working: kp.DType) -> list[Function]:
    def of_element(term: Function) -> Function:
        return lambda value, centre: term(formula.deviation(working(value), centre))

    return [of_element(term) for term in formula.terms]


def _writer(out: Any, at: Any, deviation: Function, scale: Function, weight: Any, bias: Any) -> Function:
    """In a kernel: what writes one element of the result."""

    def write(j: Any, slot: int) -> None:
        value = scale(deviation(j, slot))
        if weight is not None:
            value *= value.dtype(weight[teams.unsigned(j)])
        if bias is not None:
            value += value.dtype(bias[teams.unsigned(j)])
        out[at(j)] = value

    return write


@cache
def _in_registers(team: Team, formula: Formula, working: kp.DType, has_weight: bool, has_bias: bool) -> kp.Kernel:
    """Reads a line once."""
    centring, summing = formula.fold(working), several_sums(working, len(formula.terms))
    padding = working(formula.padding)

    def normalise(lines: Any, weight: Any, bias: Any, eps: Any, out: Any, segments: Any, trips: Any) -> None:
        (at, _, start, left), length = team.locate(lines, segments, trips), lines.shape[1]
        values = team.each(lambda j, _: working(lines[at(j)]), start, left, centring.identity)
        centre = formula.centre(over_team(team, centring, pairwise(centring, values)), length)
        deviations = team.each(lambda _, slot: formula.deviation(values[slot], centre), start, left, padding)
        terms = tuple(tuple(term(deviation) for term in formula.terms) for deviation in deviations)
        scale = formula.scaling(over_team(team, summing, pairwise(summing, terms)), centre, length, working(eps))
        affine = weight if has_weight else None, bias if has_bias else None
        team.each(_writer(out, at, lambda _, slot: deviations[slot], scale, *affine), start, left)

    return team.kernel(normalise, formula.fast_math)


@cache
def _from_cache(team: Team, formula: Formula, working: kp.DType, has_weight: bool, has_bias: bool) -> kp.Kernel:
    """Goes over a line three times. The deviations wait in `out`, unless that would round them."""
    centring, summing = formula.fold(working), several_sums(working, len(formula.terms))

    def normalise(lines: Any, weight: Any, bias: Any, eps: Any, out: Any, segments: Any, trips: Any) -> None:
        (at, _, start, left), length = team.locate(lines, segments, trips), lines.shape[1]
        centre = fold_segment(team, centring, lambda j, _: working(lines[at(j)]), start, left, trips)
        centre = formula.centre(centre, length)

        def terms(j: Any, _: int) -> Any:
            deviation = formula.deviation(working(lines[at(j)]), centre)
            if out.dtype == working:
                out[at(j)] = deviation
            return tuple(term(deviation) for term in formula.terms)

        def deviation(j: Any, _: int) -> Any:
            return out[at(j)] if out.dtype == working else formula.deviation(working(lines[at(j)]), centre)

        scale = formula.scaling(fold_segment(team, summing, terms, start, left, trips), centre, length, working(eps))
        write = _writer(out, at, deviation, scale, weight if has_weight else None, bias if has_bias else None)
        team.each_in_segment(write, start, left, trips)

    return team.kernel(normalise, formula.fast_math)


@cache
def _from_totals(team: Team, formula: Formula, working: kp.DType, has_weight: bool, has_bias: bool) -> kp.Kernel:
    """Finishes lines that reductions have been over."""

    def normalise(
        lines: Any,
        weight: Any,
        bias: Any,
        eps: Any,
        out: Any,
        centres: Any,
        first_sums: Any,
        last_sums: Any,
        segments: Any,
        trips: Any,
    ) -> None:
        at, _, start, left = team.locate(lines, segments, trips)
        if left > 0:
            centre = centres[at(0)]
            sums = (first_sums[at(0)], last_sums[at(0)])[: len(formula.terms)]
            scale = formula.scaling(sums, centre, lines.shape[1], working(eps))
            affine = weight if has_weight else None, bias if has_bias else None
            write = _writer(out, at, lambda j, _: formula.deviation(working(lines[at(j)]), centre), scale, *affine)
            team.each_in_segment(write, start, left, trips)

    return team.kernel(normalise, formula.fast_math)
