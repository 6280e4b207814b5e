"""Sums, products, extremes and their positions, along any axes, of an array or a `Mapped`."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import accumulators, reducers
from kernelpy.lib.along_axes import reduce_kernel
from kernelpy.lib.along_axes.mapped import Mapped, MappedRows
from kernelpy.lib.along_axes.ordering import reversed_key, sort_key
from kernelpy.lib.along_axes.reduce_kernel import Stage
from kernelpy.lib.along_axes.rows import Axes, Order, ResultLayout, RowLayout, hashable, with_length
from kernelpy.lib.elementwise import broadcasting, mapping
from kernelpy.lib.elementwise.broadcasting import Descriptor, describe
from kernelpy.lib.operands import (
    DeviceOption,
    Operand,
    Place,
    Shape,
    as_dtype,
    contiguous_strides,
    index_dtype,
    require_real,
)
from kernelpy.lib.reducers import Function, Reducer

_Request = tuple[str, Axes, bool, Any, bool]  # the name of the reduction, its axis, keepdims, dtype and checked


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
    request = name, hashable(axis), bool(keepdims), dtype, checked
    if isinstance(x, Mapped):
        inputs = [describe(operand) for operand in x.operands]
        stands_for = x.function, x.shape, x.order, x.dtype
        place, plan, mapped = _mapped_plan(request, device, kp.export_target(), *stands_for, *inputs)
    else:
        place = Place.of(device, x)
        x = place.to_device(x)
        plan = _plan(request, place, x.shape, x.strides, x.dtype)
    if not plan.stages:
        result = _of_no_elements(place, plan, 1 if name == "prod" else 0)
    elif isinstance(x, Mapped):
        result = reduce_kernel.launch(place, plan.stages, mapped.placeholder, None, mapped.space.arguments(x.operands))
    else:
        result = reduce_kernel.launch(place, plan.stages, plan.layout.view(place, x))
    return place.to_caller(plan.result_layout.restore(result))


class _Plan(NamedTuple):
    layout: RowLayout
    result_layout: ResultLayout
    reducer: Reducer
    dtype: kp.DType
    stages: tuple[Stage, ...]  # none if there are no elements


@lru_cache(4096)
def _plan(request: _Request, place: Place, shape: Shape, strides: Shape, given: Any) -> _Plan:
    (name, axis, keepdims, wanted, checked), given = request, as_dtype(given)
    layout = RowLayout.of(shape, strides, given.itemsize, axis, in_c_order=axis is None and name.startswith("arg"))
    if name not in ("sum", "prod"):
        require_real(name, given)
    if name in ("sum", "prod"):
        reducer, dtype = accumulators.choose(place, name == "prod", given, layout.shape[1], wanted, checked)
    elif layout.shape[1]:
        reducer, dtype = _extreme(name, given, math.prod(shape))
    else:
        raise ValueError(f"{name} has no elements to choose from, in an array of shape {shape} with axis={axis}")
    stages = () if 0 in shape else reduce_kernel.stages(place.capabilities, layout.shape, layout.width, reducer, dtype)
    return _Plan(layout, layout.result_layout(shape, layout.axes, keepdims), reducer, dtype, stages)


@lru_cache(4096, typed=True)
def _mapped_plan(
    request: _Request,
    device: DeviceOption,
    target: kp.Device | None,
    function: Function,
    shape: Shape,
    order: Order,
    given: kp.DType,
    *inputs: Descriptor,
) -> tuple[Place, _Plan, MappedRows]:
    """The schedule is that of the array which it stands for, so the result has the same bits."""
    place = broadcasting.place_of(device, inputs)
    strides = contiguous_strides(tuple(shape[axis] for axis in order), given.itemsize)
    plan = _plan(request, place, shape, tuple(strides[order.index(axis)] for axis in range(len(shape))), given)
    mapped = MappedRows.of(place, function, inputs, shape, given, plan.layout)
    if not plan.stages:
        return place, plan, mapped
    geometry = place.capabilities, plan.layout.shape, plan.layout.width
    if plan.dtype is kp.f64 and given is not kp.f64:
        # An f64 array would change the function's default float, so the launch that calls it writes only bits.
        reducer = reducers.in_bits(plan.reducer) if plan.reducer.dtype is kp.f64 else plan.reducer
        stages = reduce_kernel.stages(*geometry, reducer, kp.f64, mapped.element, min_stages=2)
    else:
        stages = reduce_kernel.stages(*geometry, plan.reducer, plan.dtype, mapped.element)
    return place, plan._replace(stages=stages), mapped


def _extreme(name: str, given: kp.DType, size: int) -> tuple[Reducer, kp.DType]:
    """The reducer, and the dtype of the result."""
    if name in ("max", "min"):
        return reducers.extreme(name == "max", given), given
    index = index_dtype(size)
    return reducers.first_with_greatest(sort_key if name == "argmax" else reversed_key, given, index), index


def _of_no_elements(place: Place, plan: _Plan, value: int) -> Operand:
    out = place.empty(with_length(plan.layout.shape, 1), plan.dtype)
    if out.size:
        mapping.map(reducers.unchanged, value, out=out, device=place.device)
    return out
