"""Views of a complex array as floats, and of floats as a complex array."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from kernelpy.ir.types import DType, as_dtype, f32, f64
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.descriptors import ArrayDescriptor, descriptor_of
from kernelpy.runtime.arrays.views import View


def view_as_real(z: Any, /) -> Any:
    """A view of a complex array as floats, with one more axis that has the real and the imaginary part."""
    z = _array(z, "view_as_real")
    if not (dtype := as_dtype(z.dtype)).is_complex:
        raise TypeError(f"kp.view_as_real takes a complex array, but this holds {dtype}")
    return z._parts() if isinstance(z, Array) else z[..., None].view(z.real.dtype)


def view_as_complex(x: Any, /) -> Any:
    """A view as complex numbers of floats whose last axis has length 2, and holds them side by side."""
    x = _array(x, "view_as_complex")
    if isinstance(x, Array):
        return Array(_paired(x._descriptor), x._storage, x._address)
    _check_pairs(dtype := as_dtype(x.dtype), View.of(x))
    paired = dtype.complex.dtype  # this very object, by which the fast path of a launch knows it
    return x.view(paired if x.dtype.isnative else paired.newbyteorder())[..., 0]


def floats_of(given: Any) -> Any:
    """The array behind an argument, as a program sees it: a complex one has one more axis, for its parts."""
    array = unwrapped(given)
    return view_as_real(array) if isinstance(array, Array | np.ndarray) and array.dtype.kind == "c" else array


def _array(given: Any, user: str) -> Any:
    if not isinstance(array := unwrapped(given), Array | np.ndarray):
        raise TypeError(f"kp.{user} takes an array, not {type(given).__name__}")
    return array


@lru_cache(4096)
def _paired(floats: ArrayDescriptor) -> ArrayDescriptor:
    _check_pairs(floats.dtype, floats.view)
    dtype, (address, shape, strides, _) = floats.dtype.complex, floats.view
    if floats.size and any(n % dtype.itemsize for n in (address, *strides[:-1])):
        raise ValueError(f"to be {dtype}, each pair must start on a multiple of {dtype.itemsize} bytes; pass a copy")
    view = View(address, shape[:-1], strides[:-1], dtype.itemsize).normalised()
    return descriptor_of(floats.device, dtype, view, floats.access, floats.producer)


def _check_pairs(dtype: DType, view: View) -> None:
    if dtype not in (f32, f64):
        raise TypeError(f"kp.view_as_complex takes f32 or f64, but this holds {dtype}")
    if view.shape[-1:] != (2,) or view.strides[-1] != dtype.itemsize:
        raise ValueError(
            f"kp.view_as_complex needs a last axis of 2 neighbouring floats, but the shape is {view.shape} "
            f"and the strides are {view.strides}"
        )
