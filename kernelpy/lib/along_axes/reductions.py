"""Sums, products, extremes and their positions, along any axes, of an array or a `Mapped`."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import accumulators, folds
from kernelpy.lib.along_axes import folding
from kernelpy.lib.along_axes.folding import Stage
from kernelpy.lib.along_axes.lines import Axes, Lines, Restoring, hashable, with_length
from kernelpy.lib.along_axes.mapped import Mapped, MappedLines
from kernelpy.lib.along_axes.ordering import reversed_key, sort_key
from kernelpy.lib.elementwise import broadcasting, mapping
from kernelpy.lib.elementwise.broadcasting import Form, Shape, form_of
from kernelpy.lib.folds import Fold, Function
from kernelpy.lib.operands import DeviceOption, Operand, Place, as_dtype, contiguous_strides, index_dtype


def sum(
    x: Any,
    axis: Axes = None,
    *,
    dtype: Any = None,
    checked: bool = False,
    keepdims: bool = False,
    device: DeviceOption = None,
) -> Any:
    """The sum, added as a tree. Unless `dtype` is given, that of integers or bools is i64 or u64, as in NumPy.

    A device without those gives 32 bits. Then, or if `checked`, a sum that does not fit raises `OverflowError`.
    """
    return _reduce("sum", x, axis, keepdims, device, dtype, checked)


def prod(
    x: Any,
    axis: Axes = None,
    *,
    dtype: Any = None,
    checked: bool = False,
    keepdims: bool = False,
    device: DeviceOption = None,
) -> Any:
    """The product, with the order and the dtype of `sum`."""
    return _reduce("prod", x, axis, keepdims, device, dtype, checked)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The greatest element, or NaN if there is one."""
    return _reduce("max", x, axis, keepdims, device)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The least element, or NaN if there is one."""
    return _reduce("min", x, axis, keepdims, device)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The position of the first NaN, or else of the first greatest element."""
    return _reduce("argmax", x, None if axis is None else operator.index(axis), keepdims, device)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The position of the first NaN, or else of the first least element."""
    return _reduce("argmin", x, None if axis is None else operator.index(axis), keepdims, device)


def _reduce(
    name: str, x: Any, axis: Axes, keepdims: bool, device: DeviceOption, dtype: Any = None, checked: bool = False
) -> Any:
    axis, keepdims = hashable(axis), bool(keepdims)
    if isinstance(x, Mapped):
        forms = [form_of(operand) for operand in x.operands]
        place, plan, mapped = _mapped_plan(
            name, axis, keepdims, dtype, checked, device, kp.export_target(), x.function, x.shape, x.dtype, *forms
        )
    else:
        place = Place.of(device, x)
        x = place.take(x)
        plan = _plan(name, axis, keepdims, dtype, checked, place, x.shape, x.strides, x.dtype)
    if not plan.stages:
        result = _of_nothing(place, plan, 1 if name == "prod" else 0)
    elif isinstance(x, Mapped):
        result = folding.run(place, plan.stages, mapped.stand_in, operands=mapped.arrangement.arguments(x.operands))
    else:
        result = folding.run(place, plan.stages, plan.lines.take(place, x))
    return place.give(plan.restoring.of(result))


class _Plan(NamedTuple):
    lines: Lines
    restoring: Restoring
    fold: Fold
    dtype: kp.DType
    stages: tuple[Stage, ...]  # none if there are no elements


@lru_cache(4096)
def _plan(
    name: str,
    axis: Axes,
    keepdims: bool,
    wanted: Any,
    checked: bool,
    place: Place,
    shape: Shape,
    strides: Shape,
    given: Any,
) -> _Plan:
    given = as_dtype(given)
    lines = Lines.plan(shape, strides, given.itemsize, axis, in_c_order=axis is None and name.startswith("arg"))
    if name in ("sum", "prod"):
        fold, dtype = accumulators.choose(place, name == "prod", given, lines.shape[1], wanted, checked)
    elif lines.shape[1]:
        fold, dtype = _extreme(name, given, math.prod(shape))
    else:
        raise ValueError(f"{name} has no elements to choose from, in an array of shape {shape} with axis={axis}")
    stages = () if 0 in shape else folding.stages(place.is_cpu, lines.shape, lines.run, fold, dtype)
    return _Plan(lines, lines.restoring(shape, lines.axes, keepdims), fold, dtype, stages)


@lru_cache(4096, typed=True)
def _mapped_plan(
    name: str,
    axis: Axes,
    keepdims: bool,
    wanted: Any,
    checked: bool,
    device: DeviceOption,
    target: kp.Device | None,
    function: Function,
    shape: Shape,
    given: kp.DType,
    *forms: Form,
) -> tuple[Place, _Plan, MappedLines]:
    """The schedule is that of the array which it stands for, so the result has the same bits."""
    place = broadcasting.place_of(device, forms)
    plan = _plan(name, axis, keepdims, wanted, checked, place, shape, contiguous_strides(shape, given.itemsize), given)
    mapped = MappedLines.of(place, function, forms, shape, given, plan.lines)
    if not plan.stages:
        return place, plan, mapped
    schedule = place.is_cpu, plan.lines.shape, plan.lines.run
    if plan.dtype is kp.f64 and given is not kp.f64:
        # An f64 array would change the function's default float, so the launch that calls it writes only bits.
        fold = folds.in_bits(plan.fold) if plan.fold.dtype is kp.f64 else plan.fold
        stages = folding.stages(*schedule, fold, kp.f64, mapped.element, fewest=2)
    else:
        stages = folding.stages(*schedule, plan.fold, plan.dtype, mapped.element)
    return place, plan._replace(stages=stages), mapped


def _extreme(name: str, given: kp.DType, size: int) -> tuple[Fold, kp.DType]:
    """With the dtype of the result."""
    if name in ("max", "min"):
        return folds.extreme(name == "max", given), given
    index = index_dtype(size)
    return folds.first_with_greatest(sort_key if name == "argmax" else reversed_key, given, index), index


def _of_nothing(place: Place, plan: _Plan, value: int) -> Operand:
    out = place.empty(with_length(plan.lines.shape, 1), plan.dtype)
    if out.size:
        mapping.map(folds.unchanged, value, out=out, device=place.device)
    return out
