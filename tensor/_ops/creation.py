"""New tensors that hold one number throughout. Each is pending, so it takes no memory if it fuses."""

from __future__ import annotations

from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.interop.traces import contiguous
from tensor._core import fusion
from tensor._core.dtypes import DEFAULT_FLOAT, Number, as_dtype, common_dtype, scalar
from tensor._core.layouts import as_shape
from tensor._core.modes import DeviceLike, chosen_device
from tensor._core.oplog import logged, logged_with_numbers
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape, stored, unchanged

ShapeLike = int | tuple[int, ...]


def full(
    shape: ShapeLike,
    fill_value: Number,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`fill_value` throughout, by default as a bool, an i32, an f32 or a c64."""
    number = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    if not isinstance(number, Number):
        raise TypeError(f"a tensor is filled with a number, not {type(fill_value).__name__}")
    dtype, where = common_dtype((), (number,)) if dtype is None else as_dtype(dtype), chosen_device(device)
    out = _filled(as_shape(shape), dtype, where, scalar(number, dtype))
    return out.requires_grad_() if requires_grad else out


@logged_with_numbers
def _filled(shape: Shape, dtype: kp.DType, device: kp.Device, number: np.generic) -> Tensor:
    return Tensor(fusion.defer(unchanged, (number,), contiguous(shape, dtype, device)))


def zeros(
    shape: ShapeLike, *, dtype: Any = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Zeros, by default of f32."""
    return full(shape, 0, dtype=_or(dtype, DEFAULT_FLOAT), device=device, requires_grad=requires_grad)


def ones(
    shape: ShapeLike, *, dtype: Any = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Ones, by default of f32."""
    return full(shape, 1, dtype=_or(dtype, DEFAULT_FLOAT), device=device, requires_grad=requires_grad)


@logged
def empty(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """Uninitialised elements, by default of f32."""
    return Tensor(stored(kp.empty(as_shape(shape), as_dtype(_or(dtype, DEFAULT_FLOAT)), chosen_device(device))))


def full_like(x: Tensor, /, fill_value: Number, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """`full`, with the shape of `x`, and by default its dtype and device."""
    home = require_tensors("full_like", x)
    return full(x.shape, fill_value, dtype=_or(dtype, x.dtype), device=_or(device, home))


def zeros_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """`zeros`, with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """`ones`, with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """`empty`, with the shape of `x`, and by default its dtype and device."""
    home = require_tensors("empty_like", x)
    return empty(x.shape, dtype=_or(dtype, x.dtype), device=_or(device, home))


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given
