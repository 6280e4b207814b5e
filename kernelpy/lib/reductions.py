"""Sums, extremes and their positions, along any axes."""

from __future__ import annotations

import operator
from typing import Any

import kernelpy as kp
from kernelpy.lib import folding
from kernelpy.lib.folding import Fold, Function
from kernelpy.lib.lines import Axes, Lines, flattened, with_length
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of, index_dtype
from kernelpy.lib.ordering import reversed_key, sort_key


def sum(x: Any, axis: Axes = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The sum, added as a tree. That of integers or bools is at least 32 bits wide."""
    place = Place.of(device, x)
    x = place.take(x)
    dtype = dtype_of(x)
    return place.give(_reduce(place, x, axis, keepdims, folding.summing(dtype), sum_dtype(dtype)))


def max(x: Any, axis: Axes = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The greatest element, or NaN if there is one."""
    return _extreme("max", True, x, axis, keepdims, device)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The least element, or NaN if there is one."""
    return _extreme("min", False, x, axis, keepdims, device)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The position of the first NaN, or else of the first greatest element."""
    return _position("argmax", sort_key, x, axis, keepdims, device)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False, device: DeviceOption = None) -> Any:
    """The position of the first NaN, or else of the first least element."""
    return _position("argmin", reversed_key, x, axis, keepdims, device)


def sum_dtype(dtype: kp.DType) -> kp.DType:
    return dtype if dtype.is_float else folding.working_dtype(dtype)


def _extreme(name: str, is_greatest: bool, x: Any, axis: Axes, keepdims: bool, device: DeviceOption) -> Any:
    place = Place.of(device, x)
    x = place.take(x)
    _require_elements(name, x, axis)
    return place.give(_reduce(place, x, axis, keepdims, folding.extreme(is_greatest, dtype_of(x)), dtype_of(x)))


def _position(name: str, key: Function, x: Any, axis: int | None, keepdims: bool, device: DeviceOption) -> Any:
    place = Place.of(device, x)
    x = place.take(x)
    _require_elements(name, x, axis)
    fold = folding.first_with_greatest(key, dtype_of(x), index_dtype(x))
    if axis is not None:
        return place.give(_reduce(place, x, operator.index(axis), keepdims, fold, fold.dtype))
    position = _reduce(place, flattened(place, x), None, False, fold, fold.dtype)
    return place.give(position.reshape((1,) * x.ndim) if keepdims else position)


def _require_elements(name: str, x: Operand, axis: Axes) -> None:
    if 0 in x.shape and Lines.of(x, axis).shape[1] == 0:
        raise ValueError(f"{name} has no elements to choose from, in an array of shape {x.shape} with axis={axis}")


def _reduce(place: Place, x: Operand, axis: Axes, keepdims: bool, fold: Fold, dtype: kp.DType) -> Operand:
    lines = Lines.of(x, axis)
    if 0 in x.shape:
        out = place.empty(with_length(lines.shape, 1), dtype)
        _clear[out.size](out.reshape(out.size), device=place.device)
    else:
        out = folding.fold_lines(place, lines.take(place, x), fold, dtype)
    return lines.restore_reduced(out, x.shape, keepdims)


@kp.kernel
def _clear(out: Any) -> None:
    out[kp.global_id()] = 0
