"""Arrays that live on a device."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelpy import limits
from kernelpy.backends.device import Device, Storage, Zeroing
from kernelpy.backends.watching import refuse_in_capture, watcher
from kernelpy.errors import DeviceError
from kernelpy.ir.types import PACK_BYTES, ArrayType, DType, as_dtype, f32, i32
from kernelpy.runtime import devices
from kernelpy.runtime.signature import size_limit
from kernelpy.runtime.views import View


@dataclass(frozen=True)
class ArrayAnnotation:
    """What `kp.Array[dtype, ndim]` asks of an argument. None allows anything."""

    dtype: DType | None = None
    ndim: int | None = None

    def __str__(self) -> str:
        return f"{'an' if self.ndim is None else f'a {self.ndim}-D'} array{f' of {self.dtype}' if self.dtype else ''}"


class Array:
    """A strided view of memory on one device. Make one with `kp.asarray`, `kp.empty` or `kp.zeros`."""

    __slots__ = ("__weakref__", "_device", "_kind", "_storage", "_type", "_view", "_words")

    def __init__(self, device: Device, storage: Storage, dtype: DType, view: View) -> None:
        self._device = device
        self._storage = storage
        self._view = view
        self._type, kind, geometry = _traits(device, dtype, view.address % PACK_BYTES, view.shape, view.strides)
        # A launcher tests and copies these two, and reads nothing else.
        self._kind = kind
        self._words = struct.pack("<q", view.address) + geometry

    def __class_getitem__(cls, item: Any) -> ArrayAnnotation:
        dtype, ndim = item if isinstance(item, tuple) else (item, None)
        return ArrayAnnotation(as_dtype(dtype), None if ndim is None else operator.index(ndim))

    @property
    def device(self) -> Device:
        return self._device

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return self._view.strides

    @property
    def offset(self) -> int:
        """The bytes from the start of its allocation to its first element."""
        return self._view.address - self._storage.address

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, or reversed."""
        order = _integers(axes) or tuple(reversed(range(self.ndim)))
        return Array(self._device, self._storage, self.dtype, self._view.transposed(order))

    def reshape(self, *shape: Any) -> Array:
        """A view of the elements, in C order, with this shape. It never copies: that is a `ValueError`."""
        return Array(self._device, self._storage, self.dtype, self._view.reshaped(_integers(shape)))

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
        """Any view of this array's allocation. `strides` are in bytes, as is `offset`, from the first element."""
        storage, index = self._storage, operator.index
        view = View(
            self._view.address + index(offset),
            tuple(map(index, shape)),
            tuple(map(index, strides)),
            self.dtype.itemsize,
        )
        if len(view.shape) != len(view.strides) or min(view.shape, default=0) < 0:
            raise ValueError(f"an array cannot have the shape {view.shape} and the strides {view.strides}")
        check_shape(view.shape)
        if any(n % view.itemsize for n in (offset, *view.strides)):
            raise ValueError(
                f"the strides {view.strides} and the offset {offset} must be multiples of {view.itemsize} bytes"
            )
        start, stop = (n - storage.address for n in view.span())
        if start < 0 or stop > storage.nbytes:
            raise ValueError(f"this view covers bytes {start} to {stop} of an allocation that has {storage.nbytes}")
        return Array(self._device, storage, self.dtype, view.normalised())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __getitem__(self, index: Any) -> Array:
        """A view, by NumPy's basic slicing. Integers for every axis give a 0-d array."""
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            if isinstance(item, bool) or not isinstance(item, int | np.integer | slice | type(None) | type(...)):
                raise IndexError(f"a device array takes integers, slices, None and ... as indices, not {item!r}")
        return self._viewing(self._view.stand_in()[items if ... in items else (*items, ...)])

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. It waits for the device, and raises any error that a launch has met."""
        refuse_in_capture("reading an array", "read it after the replay")
        view, base = self._view, self._storage.address
        start, stop = view.span()
        if start == stop:
            self._device.synchronize()
            return np.empty(self.shape, self.dtype.dtype)
        data = self._device._read(self._storage, start - base, stop - base)
        return np.asarray(np.ndarray(self.shape, self.dtype.dtype, data, view.address - start, view.strides), order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"an array on {self._device} cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (self.numpy(), None, self._device.name)

    def __repr__(self) -> str:
        return f"<kp.Array of {self.dtype}, shape {self.shape}, on {self._device}>"

    def _viewing(self, stand_in: NDArray[Any]) -> Array:
        return Array(self._device, self._storage, self.dtype, View.of_stand_in(stand_in))


def _integers(given: tuple[Any, ...]) -> tuple[int, ...]:
    """From several integers, or one sequence of them."""
    return tuple(map(operator.index, given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given))


@lru_cache(maxsize=4096)
def _traits(
    device: Device, dtype: DType, misalignment: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[ArrayType, object, bytes]:
    """An array's type, its kind, and its slots after the address. Programs make the same few over and over."""
    view = View(misalignment, shape, strides, dtype.itemsize)
    type, words = view.array_type(dtype, alignment_matters=not device._in_host_memory), view.words()[1:]
    return type, _kind(device.name, type, size_limit([shape])), struct.pack(f"<{len(words)}q", *words)


@cache
def _kind(*traits: str | ArrayType | int) -> object:
    """One object for all the arrays that a launcher treats alike."""
    return object()


def require_dtype(device: Device, dtype: DType, user: str) -> None:
    if not device.supports(dtype):
        raise DeviceError(f"{user} needs {dtype}, which {device!r} lacks; cast to a 32-bit type or use another device")


def check_shape(shape: tuple[int, ...]) -> None:
    limits.RANK.check_value(len(shape))
    limits.ELEMENTS.check_value(math.prod(filter(None, shape)))


def empty(shape: int | Sequence[int], dtype: Any = f32, device: str | Device = "cpu") -> Array:
    """An uninitialised array."""
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if any(length < 0 for length in lengths):
        raise ValueError(f"an array cannot have the shape {lengths}")
    check_shape(lengths)
    device, dtype = devices.device(device), as_dtype(dtype)
    require_dtype(device, dtype, "this array")
    storage = device._allocate(math.prod(lengths) * dtype.itemsize)
    return Array(device, storage, dtype, View.contiguous(storage.address, lengths, dtype.itemsize))


def zeros(shape: int | Sequence[int], dtype: Any = f32, device: str | Device = "cpu") -> Array:
    """An array of zeros."""
    array = empty(shape, dtype, device)
    if (current := watcher()) and array.size:
        current.take(array.device, Zeroing(array._storage))
    else:
        array.device._zero(array._storage)
    return array


def asarray(data: ArrayLike | Array, dtype: Any = None, device: str | Device | None = None) -> Array:
    """A copy of `data` on `device`, unless it is there already with this dtype.

    Arrays keep their dtype. Python floats become f32 and Python ints i32, or i64 if they do not fit.
    """
    if isinstance(data, Array):
        device = data.device if device is None else devices.device(device)
        if device is data.device and (dtype is None or as_dtype(dtype) is data.dtype):
            return data
    refuse_in_capture("an upload", "make the array before the capture, and pass only device arrays")
    refuse_masked(data)
    host = np.asarray(data)
    if dtype is None:
        dtype = host.dtype if hasattr(data, "dtype") else _default_dtype(host)
    dtype = as_dtype(dtype)
    if host.dtype != dtype.dtype:
        are_ints = host.dtype.kind in "iu" or (host.dtype.kind == "O" and all(isinstance(n, int) for n in host.flat))
        is_python_ints = are_ints and not hasattr(data, "dtype")
        host = (
            np.asarray(data, dtype.dtype)
            if is_python_ints
            else np.asarray(dtype(host.astype(as_dtype(host.dtype).dtype)))
        )
    array = empty(host.shape, dtype, "cpu" if device is None else device)
    if host.size:
        array.device._write(array._storage, np.ascontiguousarray(host).reshape(-1).view(np.uint8))
    return array


def refuse_masked(data: object) -> None:
    if isinstance(data, np.ndarray) and hasattr(data, "filled"):
        raise TypeError("kernels would ignore the mask of a masked array; pass its .filled() or its .data")


def _default_dtype(host: NDArray[Any]) -> Any:
    if host.dtype.kind == "i" and i32.min <= host.min(initial=0) and host.max(initial=0) <= i32.max:
        return i32
    return f32 if host.dtype.kind == "f" else host.dtype
