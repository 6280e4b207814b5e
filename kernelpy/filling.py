"""Writes to device arrays from the host's side: `x[index] = value`, and new arrays that hold one number.

These launch kernels, which are built on `Array`. So this module gives that class its `__setitem__`, on which its other
methods that copy are built.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelpy.backends.device import Device
from kernelpy.ir.types import DType, as_dtype, f32
from kernelpy.runtime.arguments import ArrayArgument
from kernelpy.runtime.arrays.array import Array, asarray, default_dtype, empty, unwrapped, zeros
from kernelpy.signals import import_whole

Shape = int | Sequence[int]


def assign(array: Array, index: Any, value: Any) -> None:
    """As in NumPy, the value is broadcast and cast, and is read before anything is written."""
    target, source = array[index], unwrapped(value)
    if not target.writeable:
        raise ValueError("cannot assign to this array, which is an import of read-only memory")
    if not isinstance(source, Array):
        source = _on_host(source, target.dtype)
    elif source.device is not target.device:
        raise ValueError(
            f"cannot assign an array on {source.device} to one on {target.device}; move it with kp.asarray"
        )
    elif source.dtype.is_complex and target.dtype.kind not in "cb":
        raise TypeError(f"a cast to {target.dtype} would drop the imaginary part; take .real or .imag first")
    extra = max(source.ndim - target.ndim, 0)
    lengths = zip(source.shape[::-1], (*[1] * extra, *target.shape)[::-1], strict=False)
    if any(length not in (1, wanted) for length, wanted in lengths):
        raise ValueError(f"cannot broadcast an array of shape {source.shape} to the shape {target.shape}")
    source = source[(0,) * extra]  # which makes a scalar of a NumPy array without axes
    if isinstance(source, np.ndarray):
        source = asarray(source, device=target.device)
    elif isinstance(source, Array) and _overlap(source, target):
        source = source.copy()
    import_whole("kernelpy.lib").map(_unchanged, source, out=target)  # that package takes a while to import


Array.__setitem__ = assign  # type: ignore[method-assign]


def _unchanged(element: Any) -> Any:
    return element


def _on_host(value: Any, dtype: DType) -> np.ndarray[Any, Any]:
    """NumPy converts Python's numbers, since it refuses an integer that does not fit."""
    return np.asarray(dtype(value)) if hasattr(value, "dtype") else np.asarray(value, dtype.dtype)


def _overlap(a: Array, b: Array) -> bool:
    first, second = ArrayArgument.of("", a), ArrayArgument.of("", b)
    return first.memory is second.memory and first.view.overlaps(second.view)


def full(shape: Shape, fill_value: Any, dtype: Any = None, device: str | Device | None = None) -> Array:
    """An array of `fill_value`, broadcast. Without a `dtype`, it has the one that `kp.asarray` would choose."""
    value = unwrapped(fill_value)
    if dtype is None:
        dtype = value.dtype if hasattr(value, "dtype") else default_dtype(np.asarray(value))
    array = empty(shape, dtype, _device_of(value) if device is None else device)
    array[...] = value
    return array


def ones(shape: Shape, dtype: Any = f32, device: str | Device = "cpu") -> Array:
    """An array of ones."""
    return full(shape, 1, dtype, device)


def empty_like(x: Any, dtype: Any = None, device: str | Device | None = None) -> Array:
    """An uninitialised array in C order, with the shape of `x` and by default its dtype and its device."""
    return empty(*_like(x, dtype, device))


def zeros_like(x: Any, dtype: Any = None, device: str | Device | None = None) -> Array:
    """As `empty_like`, with zeros."""
    return zeros(*_like(x, dtype, device))


def ones_like(x: Any, dtype: Any = None, device: str | Device | None = None) -> Array:
    """As `empty_like`, with ones."""
    return ones(*_like(x, dtype, device))


def full_like(x: Any, fill_value: Any, dtype: Any = None, device: str | Device | None = None) -> Array:
    """As `empty_like`, with `fill_value`."""
    shape, dtype, device = _like(x, dtype, device)
    return full(shape, fill_value, dtype, device)


def _like(x: Any, dtype: Any, device: str | Device | None) -> tuple[Shape, DType, str | Device]:
    model = unwrapped(x)
    if not hasattr(model, "dtype"):
        model = asarray(model)
    return (
        model.shape,
        as_dtype(model.dtype if dtype is None else dtype),
        _device_of(model) if device is None else device,
    )


def _device_of(x: Any) -> str | Device:
    return x.device if isinstance(x, Array) else "cpu"
