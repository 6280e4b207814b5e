"""Softmax and layer norm. Both find a line's centre, add up its deviations from that, and scale them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import folding, teams
from kernelpy.lib.folding import Fold, Function, fold_segment, over_team, pairwise
from kernelpy.lib.lines import Axes, Lines
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of
from kernelpy.lib.teams import Schedule, Team

_HELD_BYTES = 128  # of a line, in the registers of one GPU thread
_CPU_CACHED_ROW = 1 << 16
_CACHED_COLUMN = 64


@dataclass(frozen=True, eq=False)
class _Formula:
    fold: Function  # of a dtype: what finds the centre
    centre: Function  # of that fold's result, and the line's length
    deviation: Function  # of an element and the centre
    terms: tuple[Function, ...]  # one or two, each of a deviation
    scaling: Function  # of the sums of the terms, the centre, the length and eps: gives a function of a deviation
    fast_math: bool


@cache
def _greatest(working: kp.DType) -> Fold:
    return Fold(working, working(-kp.inf), kp.max, kp.group_max, lambda value, _: working(value))


@cache
def _greatest_or_any_beside_nan(working: kp.DType) -> Fold:
    return replace(_greatest(working), combine=lambda a, b: kp.where(a > b, a, b))


@cache
def _several_sums(working: kp.DType, count: int) -> Fold:
    def combine(these: Any, those: Any) -> Any:
        return tuple(a + b for a, b in zip(these, those, strict=True))

    def over_group(sums: Any) -> Any:
        return tuple(kp.group_sum(each) for each in sums)

    return Fold(working, (working(0),) * count, combine, over_group, folding.unchanged)


def _to_shares(sums: Any, greatest: Any, length: Any, eps: Any) -> Function:
    scale = kp.where(kp.isfinite(greatest), 1 / sums[0], kp.nan)  # a GPU's `exp` need not pass NaN on
    return lambda deviation: deviation * scale


def _to_unit_variance(sums: Any, mean: Any, length: Any, eps: Any) -> Function:
    """The deviations' own mean is the rounding error of `mean`, which a small variance would magnify."""
    error, mean_square = (total / length for total in sums)
    scale = kp.rsqrt(kp.max(mean_square - error * error, 0) + eps)
    return lambda deviation: (deviation - error) * scale


_SOFTMAX = _Formula(
    _greatest,
    centre=folding.unchanged,
    deviation=lambda value, greatest: kp.exp(value - greatest),
    terms=(folding.unchanged,),
    scaling=_to_shares,
    fast_math=True,  # a GPU's `exp` errs by about as much as the subtraction before it
)
_CPU_SOFTMAX = replace(_SOFTMAX, fold=_greatest_or_any_beside_nan)  # one instruction, and `exp` passes NaN on
_LAYER_NORM = _Formula(
    folding.summing,
    centre=lambda total, length: total / length,
    deviation=lambda value, mean: value - mean,
    terms=(folding.unchanged, lambda deviation: deviation * deviation),
    scaling=_to_unit_variance,
    fast_math=False,
)


class _Job(NamedTuple):
    """What a kernel is compiled for, besides its team."""

    formula: _Formula
    working: kp.DType
    has_weight: bool
    has_bias: bool


def softmax(x: Any, axis: Axes = -1, *, device: DeviceOption = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    place = Place.of(device, x)
    formula = _CPU_SOFTMAX if place.is_cpu else _SOFTMAX
    return place.give(_normalise(place, formula, place.take(x), axis, None, None, 0.0))


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, device: DeviceOption = None) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis."""
    place = Place.of(device, x, weight, bias)
    x, weight, bias = place.take(x), *(None if each is None else place.take(each) for each in (weight, bias))
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} has the shape {vector.shape}, but the last axis of x has {x.shape[-1:]}")
    return place.give(_normalise(place, _LAYER_NORM, x, -1, weight, bias, float(eps)))


def _normalise(
    place: Place, formula: _Formula, x: Operand, axis: Axes, weight: Operand | None, bias: Operand | None, eps: float
) -> Operand:
    plan, dtype = Lines.of(x, axis), dtype_of(x) if dtype_of(x).is_float else kp.f32
    if 0 in x.shape:
        return place.empty(x.shape, dtype)
    lines, out = plan.take(place, x), place.empty(plan.shape, dtype)
    job = _Job(formula, folding.working_dtype(dtype), weight is not None, bias is not None)
    arguments = lines, lines if weight is None else weight, lines if bias is None else bias, eps, out

    schedule = _whole_lines(place, lines, job.working)
    if schedule is not None:
        kernel = _in_registers if schedule.trips == 1 else _from_cache
        schedule.launch(kernel(schedule.team, *job), place, *arguments)
    else:
        summing, terms = folding.summing(job.working), _terms_of_element(formula, job.working)
        centres = folding.fold_lines(place, lines, formula.fold(job.working), job.working, epilogue=formula.centre)
        totals = [folding.fold_lines(place, lines, summing, job.working, term, centres) for term in terms]
        schedule = teams.streaming(place, lines)
        schedule.launch(_from_totals(schedule.team, *job), place, *arguments, centres, totals[0], totals[-1])
    return plan.restore(out, x.shape)


def _whole_lines(place: Place, lines: Operand, working: kp.DType) -> Schedule | None:
    """A team for each line, unless the lines are too long for that."""
    length = lines.shape[1]
    if lines.ndim == 3 or place.is_cpu:
        is_cached = length <= (_CACHED_COLUMN if lines.ndim == 3 else _CPU_CACHED_ROW)
        return Schedule.of(teams.streaming(place, lines).team, length, most_trips=length) if is_cached else None
    most_threads = place.device.info["limits"]["workgroup_threads"]
    return _held_rows(length, teams.run_length(lines), most_threads, _HELD_BYTES // working.itemsize)


@lru_cache(1024)
def _held_rows(length: int, run: int, most_threads: int, most_elements: int) -> Schedule | None:
    for elements in (most_elements // 2, most_elements):
        team = teams.gpu_team((1, length), run, 1 << (most_threads.bit_length() - 1), elements)
        if length <= team.tile:
            return Schedule(team, 1, 1)
    return None


@cache
def _terms_of_element(formula: _Formula, working: kp.DType) -> list[Function]:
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
def _in_registers(team: Team, formula: _Formula, working: kp.DType, has_weight: bool, has_bias: bool) -> kp.Kernel:
    """Reads a line once."""
    centring, summing = formula.fold(working), _several_sums(working, len(formula.terms))

    def normalise(lines: Any, weight: Any, bias: Any, eps: Any, out: Any, segments: Any, trips: Any) -> None:
        (at, _, start, left), length = team.locate(lines, segments, trips), lines.shape[1]
        values = team.each(lambda j, _: working(lines[at(j)]), start, left, centring.identity)
        centre = formula.centre(over_team(team, centring, pairwise(centring, values)), length)
        deviations = team.each(lambda _, slot: formula.deviation(values[slot], centre), start, left, working(0))
        terms = tuple(tuple(term(deviation) for term in formula.terms) for deviation in deviations)
        scale = formula.scaling(over_team(team, summing, pairwise(summing, terms)), centre, length, working(eps))
        affine = weight if has_weight else None, bias if has_bias else None
        team.each(_writer(out, at, lambda _, slot: deviations[slot], scale, *affine), start, left)

    return team.kernel(normalise, formula.fast_math)


@cache
def _from_cache(team: Team, formula: _Formula, working: kp.DType, has_weight: bool, has_bias: bool) -> kp.Kernel:
    """Goes over a line three times. The deviations wait in `out`, unless that would round them."""
    centring, summing = formula.fold(working), _several_sums(working, len(formula.terms))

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
def _from_totals(team: Team, formula: _Formula, working: kp.DType, has_weight: bool, has_bias: bool) -> kp.Kernel:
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
