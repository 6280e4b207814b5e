"""Lets a function take NumPy or device arrays, and return the kind that it was given."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp

Operand = kp.Array | np.ndarray[Any, Any]
Shape = tuple[int, ...]
DeviceOption = str | kp.Device | None

_DTYPES = (kp.bool, kp.i8, kp.u8, kp.i16, kp.u16, kp.i32, kp.u32, kp.i64, kp.u64, kp.f16, kp.f32, kp.f64)
_BY_NUMPY_TYPE = {dtype.dtype.type: dtype for dtype in (*_DTYPES, kp.c64, kp.c128)}


class Place(NamedTuple):
    """Where one call runs, and whether its results go back to NumPy."""

    device: kp.Device
    returns_numpy: bool
    target: kp.Device  # what to choose a schedule for: `device`, except in a capture for export
    capabilities: kp.Capabilities  # of the target

    @staticmethod
    def of(device: DeviceOption, *operands: object) -> Place:
        """`device`, else where the device arrays live, else the CPU."""
        if device is None and operands:
            home = _device_of(operands[0])
            for other in operands[1:]:
                if (other_home := _device_of(other)) is not home and other_home is not None:
                    break
            else:
                return _place_on(home, kp.export_target())
        return Place.among(device, [home for home in map(_device_of, operands) if home is not None])

    @staticmethod
    def among(device: DeviceOption, homes: list[kp.Device]) -> Place:
        """The same, given the device of each device array."""
        where = kp.device(device) if device is not None else homes[0] if homes else kp.device("cpu")
        for home in homes:
            if home is not where:
                raise ValueError(
                    f"an array is on {home}, but the call runs on {where}; "
                    f"move it with kp.asarray(x, device={where.name!r})"
                )
        target = kp.export_target() or where
        return Place(where, not homes, target, target.capabilities)

    def to_device(self, operand: Any) -> Operand:
        """An array that launches can use again and again without a copy."""
        on_host = self.capabilities.host_memory
        if isinstance(operand, kp.Array) or (on_host and type(operand) is np.ndarray and operand.dtype.isnative):
            return operand
        if on_host and isinstance(operand, np.memmap):
            return self.to_device(np.asarray(operand))
        if (borrowed := kp.borrow(operand)) is not operand:
            return self.to_device(borrowed)
        return kp.asarray(_behind(operand), device=self.device)

    def empty(self, shape: Shape, dtype: kp.DType) -> Operand:
        if self.returns_numpy and self.capabilities.host_memory:
            return np.empty(shape, dtype.dtype)
        return kp.empty(shape, dtype, self.device)

    def to_caller(self, result: Operand) -> Any:
        """`result` as the caller expects it. As in NumPy, a NumPy result without axes is a scalar."""
        if not self.returns_numpy:
            return result
        host = result.numpy() if isinstance(result, kp.Array) else result
        return host if host.ndim else host[()]


def _device_of(operand: Any) -> kp.Device | None:
    if isinstance(operand, kp.Array):
        return operand.device
    if type(operand) is not np.ndarray and isinstance(borrowed := kp.borrow(operand), kp.Array):
        return borrowed.device
    return kp.asarray(_behind(operand)).device if hasattr(operand, "__kernelpy_array__") else None


def _behind(operand: Any) -> Any:
    """The array behind a tensor, to be read. `kp.asarray` would tell the tensor that anyone may now write to it."""
    return operand.__kernelpy_array__(False) if hasattr(type(operand), "__kernelpy_share__") else operand


@cache
def _place_on(home: kp.Device | None, target: kp.Device | None) -> Place:
    """`target` only keys the cache, as it does for each plan that finds its own place."""
    return Place.among(None, [home] if home else [])


def borrowed(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands, with a `kp.Array` view in place of each foreign array."""
    for operand in operands:
        if type(operand) is not kp.Array:
            return tuple(map(kp.borrow, operands))
    return operands


def dtype_of(x: Operand) -> kp.DType:
    if isinstance(x, kp.Array):
        return x.dtype
    return _BY_NUMPY_TYPE.get(x.dtype.type) or kp.empty(0, x.dtype).dtype  # which refuses what kernels lack


def as_dtype(spec: Any) -> kp.DType:
    """Takes whatever `kp.empty` takes as a dtype."""
    return spec if isinstance(spec, kp.DType) else kp.empty(0, spec).dtype


def require_real(name: str, dtype: kp.DType) -> None:
    if dtype.is_complex:
        raise TypeError(f"{name} takes real numbers, not {dtype}; take the real parts or the absolute values")


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(x: Operand) -> bool:
    """An axis of length 1 may have any stride."""
    rows = zip(x.shape, x.strides, contiguous_strides(x.shape, x.dtype.itemsize), strict=True)
    return all(length <= 1 or stride == dense for length, stride, dense in rows)


def index_dtype(size: int) -> kp.DType:
    """The type of positions in a kernel that takes an array of this size."""
    return kp.i32 if size <= kp.i32.max else kp.i64
