"""Softmax, its logarithm, and the norms: the kernels that carry out a formula along each row."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import reducers, schedules
from kernelpy.lib.along_axes import formulas, reduce_kernel, reductions
from kernelpy.lib.along_axes.formulas import Formula, several_sums
from kernelpy.lib.along_axes.reduce_kernel import Stage, over_group, over_segment, pairwise
from kernelpy.lib.along_axes.rows import Axes, ResultLayout, RowLayout, hashable
from kernelpy.lib.elementwise import mapping
from kernelpy.lib.operands import DeviceOption, Operand, Place, Shape, as_dtype, require_real
from kernelpy.lib.reducers import Function
from kernelpy.lib.schedules import Schedule, ThreadGroup

_REGISTER_BYTES = 128  # of a row, in the registers of one GPU thread
_FEW_ROWS = 16
_CPU_CACHED_ROW = 1 << 16
_CACHED_COLUMN = 64
_LEAST_EPS = 2.0**-126  # a smaller one may be 0 in f32, and a constant row would then give NaN


def softmax(x: Any, axis: Axes = -1, *, device: DeviceOption = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    place = Place.of(device, x)
    return _normalise(place, formulas.SOFTMAX, place.to_device(x), hashable(axis), None, None, 0.0)


def log_softmax(x: Any, axis: Axes = -1, *, device: DeviceOption = None) -> Any:
    """`x - log(sum(exp(x)))` along `axis`, without overflow."""
    place = Place.of(device, x)
    return _normalise(place, formulas.LOG_SOFTMAX, place.to_device(x), hashable(axis), None, None, 0.0)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, dtype: Any = None, device: DeviceOption = None
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, stored as `dtype` if that is given."""
    place = Place.of(device, x, weight, bias)
    x = place.to_device(x)
    weight, bias = row_vector(place, "weight", weight, x), row_vector(place, "bias", bias, x)
    return _normalise(place, formulas.LAYER_NORM, x, -1, weight, bias, usable_eps(eps, x), dtype)


def rms_norm(
    x: Any, weight: Any = None, eps: float | None = None, *, dtype: Any = None, device: DeviceOption = None
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` as in `layer_norm`. `eps` defaults to that of f32, or of f64."""
    place = Place.of(device, x, weight)
    x = place.to_device(x)
    weight = row_vector(place, "weight", weight, x)
    return _normalise(place, formulas.RMS_NORM, x, -1, weight, None, usable_eps(eps, x), dtype)


def usable_eps(eps: float | None, x: Operand) -> float:
    is_double = as_dtype(x.dtype) is kp.f64
    if eps is None:
        return 2.0**-52 if is_double else 2.0**-23
    return _LEAST_EPS if 0 < eps < _LEAST_EPS and not is_double else float(eps)


def row_vector(place: Place, name: str, given: Any, x: Operand) -> Operand | None:
    vector = None if given is None else place.to_device(given)
    if vector is not None and vector.shape != x.shape[-1:]:
        raise ValueError(f"{name} has the shape {vector.shape}, but the last axis of x has {x.shape[-1:]}")
    return vector


def _normalise(
    place: Place,
    formula: Formula,
    x: Operand,
    axis: Axes,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    stored_as: Any = None,
) -> Any:
    dtype, plan = _plan(place, formula, x.shape, x.strides, x.dtype, axis, weight is not None, bias is not None)
    if stored_as is not None and not (dtype := as_dtype(stored_as)).is_float:
        raise TypeError(f"the result of a norm is stored as floats, not as {dtype}")
    if plan is None:
        return place.to_caller(place.empty(x.shape, dtype))
    if x.dtype.kind in "iu" and x.dtype.itemsize >= 4 and formula.reducer:
        # A centre cancels a common offset, and f32 would round away small differences between large integers.
        greatest = reductions.max(x, axis, keepdims=True, device=place.device)
        x = mapping.map(_difference, x, greatest, out=place.empty(x.shape, kp.f32), device=place.device)
        return _normalise(place, formula, x, axis, weight, bias, eps, stored_as)
    rows, out = plan.layout.view(place, x), place.empty(plan.layout.shape, dtype)
    arguments = [rows, rows if weight is None else weight, rows if bias is None else bias, eps, out]
    if plan.stages:
        centres = reduce_kernel.launch(place, plan.stages[0], rows) if formula.reducer else rows
        sums = [reduce_kernel.launch(place, stages, rows, centres) for stages in plan.stages[1:]]
        arguments += centres, sums[0], sums[-1]
    plan.kernel[plan.grid](*arguments, plan.segments, plan.iterations, device=place.device)
    return place.to_caller(plan.result_layout.restore(out))


def _difference(value: Any, greatest: Any) -> Any:
    return -kp.f32(schedules.unsigned(greatest) - schedules.unsigned(value))


class _Plan(NamedTuple):
    layout: RowLayout
    result_layout: ResultLayout
    stages: tuple[tuple[Stage, ...], ...]  # for long rows: a reduction for the centre, and one for each term
    kernel: kp.Kernel
    grid: Shape
    segments: int
    iterations: int


@lru_cache(4096)
def _plan(
    place: Place, formula: Formula, shape: Shape, strides: Shape, given: Any, axis: Axes, *affine: bool
) -> tuple[kp.DType, _Plan | None]:
    """The result's dtype, and a plan if there are any elements."""
    given, capabilities = as_dtype(given), place.capabilities
    require_real("a softmax or a norm", given)
    formula = formulas.with_cheap_max(formula) if capabilities.fast_exp_keeps_nan else formula
    layout, dtype = RowLayout.of(shape, strides, given.itemsize, axis), given if given.is_float else kp.f32
    if 0 in shape:
        return dtype, None
    working, geometry = reducers.working_dtype(dtype), (capabilities, layout.shape, layout.width)
    stages = []
    if schedule := _whole_rows(capabilities, layout, working):
        make = _in_registers if schedule.iterations == 1 else _from_cache
    else:
        make, schedule = _after_reductions, schedules.streaming(*geometry)
        centring = formula.reducer and formula.reducer(working)
        stages.append(reduce_kernel.stages(*geometry, centring, working, epilogue=formula.centre) if centring else ())
        for term in _terms_of_element(formula, working):
            stages.append(reduce_kernel.stages(*geometry, reducers.summing(working), working, prologue=term))
    group, segments, iterations = schedule
    kernel, grid = make(group, formula, working, *affine), group.grid(layout.shape, segments)
    return dtype, _Plan(layout, layout.result_layout(shape), tuple(stages), kernel, grid, segments, iterations)


def _whole_rows(capabilities: kp.Capabilities, layout: RowLayout, working: kp.DType) -> Schedule | None:
    """A thread group for each row, if a row fits in the cache or in the group's registers."""
    length, are_columns = layout.shape[1], len(layout.shape) == 3
    if are_columns or not capabilities.hides_latency:
        is_cached = length <= (_CACHED_COLUMN if are_columns else _CPU_CACHED_ROW)
        group = schedules.streaming(capabilities, layout.shape, layout.width).group
        return Schedule.of(group, length, max_iterations=length) if is_cached else None
    max_threads = 1 << (capabilities.workgroup_threads.bit_length() - 1)
    lanes = capabilities.subgroup_size
    group = schedules.gpu_group((1, length), layout.width, lanes, _REGISTER_BYTES // working.itemsize)
    if layout.width > 4 and group.tile // 2 < length <= group.tile and group.threads == lanes:
        return Schedule(group, 1, 1)  # narrow elements load too soon to hide a workgroup's barriers
    # A few rows leave most of a GPU idle, so they take least time if each thread has least to do.
    least = [layout.width * working.itemsize] if layout.shape[0] <= _FEW_ROWS else []
    for thread_bytes in (*least, _REGISTER_BYTES // 2, _REGISTER_BYTES):
        group = schedules.gpu_group((1, length), layout.width, max_threads, thread_bytes // working.itemsize)
        if length <= group.tile:
            return Schedule(group, 1, 1)
    return None


@cache
def _terms_of_element(formula: Formula, working: kp.DType) -> list[Function]:
    def of_element(term: Function) -> Function:
        return lambda value, centre: term(formula.deviation(working(value), centre))

    return [of_element(term) for term in formula.terms]


def _writer(out: Any, at: Any, deviation: Function, scale: Function, weight: Any, bias: Any, affine: Any) -> Function:
    """In a kernel: a function that writes one element. `affine` says whether there is a weight, and a bias."""

    def write(j: Any, slot: int) -> None:
        value = scale(deviation(j, slot))
        if affine[0]:
            value *= value.dtype(weight[schedules.unsigned(j)])
        if affine[1]:
            value += value.dtype(bias[schedules.unsigned(j)])
        out[at(j)] = value

    return write


def _loaded(group: ThreadGroup, read: Function, length: Any, fill: Any) -> tuple[Any, ...]:
    """In a kernel: as `group.each`, with all the loads in flight together. A vector past the row reads the first."""
    if length <= 0:
        return (fill,) * (group.vectors * group.width)
    firsts = tuple((group.thread() + n * group.threads) * group.width for n in range(group.vectors))
    if length >= group.tile:
        return tuple(read(first + k) for first in firsts for k in range(group.width))
    return tuple(
        kp.where(first < length, read(kp.where(first < length, first, 0) + k), fill)
        for first in firsts
        for k in range(group.width)
    )


@cache
def _in_registers(group: ThreadGroup, formula: Formula, working: kp.DType, *affine: bool) -> kp.Kernel:
    """Reads a row once."""
    centring, summing = formula.reducer and formula.reducer(working), several_sums(working, len(formula.terms))
    padding = working(formula.padding)

    def normalise(rows: Any, weight: Any, bias: Any, eps: Any, out: Any, segments: Any, iterations: Any) -> None:
        (at, _, start, remaining), length = group.locate(rows, segments, iterations), rows.shape[1]
        values = _loaded(group, lambda j: working(rows[at(j)]), remaining, centring.identity if centring else padding)
        centre = formula.centre(over_group(group, centring, pairwise(centring, values)), length) if centring else 0
        deviations = group.each(lambda _, slot: formula.deviation(values[slot], centre), start, remaining, padding)
        terms = tuple(tuple(term(deviation) for term in formula.terms) for deviation in deviations)
        scale = formula.scaling(over_group(group, summing, pairwise(summing, terms)), centre, length, working(eps))
        group.each(_writer(out, at, lambda _, slot: deviations[slot], scale, weight, bias, affine), start, remaining)

    return group.kernel(normalise, formula.fast_math)


@cache
def _from_cache(group: ThreadGroup, formula: Formula, working: kp.DType, *affine: bool) -> kp.Kernel:
    """Reads a row three times. The deviations are kept in `out`, unless that would round them."""
    centring, summing = formula.reducer and formula.reducer(working), several_sums(working, len(formula.terms))

    def normalise(rows: Any, weight: Any, bias: Any, eps: Any, out: Any, segments: Any, iterations: Any) -> None:
        (at, _, start, remaining), length = group.locate(rows, segments, iterations), rows.shape[1]
        centre, keeps_deviations = 0, centring is not None and out.dtype == working
        if centring:
            total = over_segment(group, centring, lambda j, _: working(rows[at(j)]), start, remaining, iterations)
            centre = formula.centre(total, length)

        def terms(j: Any, _: int) -> Any:
            deviation = formula.deviation(working(rows[at(j)]), centre)
            if keeps_deviations:
                out[at(j)] = deviation
            return tuple(term(deviation) for term in formula.terms)

        def deviation(j: Any, _: int) -> Any:
            return out[at(j)] if keeps_deviations else formula.deviation(working(rows[at(j)]), centre)

        sums = over_segment(group, summing, terms, start, remaining, iterations)
        scale = formula.scaling(sums, centre, length, working(eps))
        group.each_in_segment(_writer(out, at, deviation, scale, weight, bias, affine), start, remaining, iterations)

    return group.kernel(normalise, formula.fast_math)


@cache
def _after_reductions(group: ThreadGroup, formula: Formula, working: kp.DType, *affine: bool) -> kp.Kernel:
    """Scales long rows, whose centres and sums earlier launches have found."""

    def normalise(rows: Any, weight: Any, bias: Any, eps: Any, out: Any, *rest: Any) -> None:
        centres, first_sums, last_sums, segments, iterations = rest
        at, _, start, remaining = group.locate(rows, segments, iterations)
        if remaining > 0:
            centre, given = centres[at(0)], (weight, bias, affine)
            sums = (first_sums[at(0)], last_sums[at(0)])[: len(formula.terms)]
            scale = formula.scaling(sums, centre, rows.shape[1], working(eps))
            write = _writer(out, at, lambda j, _: formula.deviation(working(rows[at(j)]), centre), scale, *given)
            group.each_in_segment(write, start, remaining, iterations)

    return group.kernel(normalise, formula.fast_math)
