"""Arrays that live on a device."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelpy.backends import hooks
from kernelpy.backends.device import Device, Storage, Zeroing
from kernelpy.backends.hooks import current_hook, refuse_in_capture
from kernelpy.ir.types import PACK_BYTES, DType, as_dtype, f32, i32
from kernelpy.runtime import devices
from kernelpy.runtime.arrays import descriptors, dlpack
from kernelpy.runtime.arrays.descriptors import Access, ArrayDescriptor
from kernelpy.runtime.arrays.foreign import producer_of
from kernelpy.runtime.arrays.views import View, described


@dataclass(frozen=True)
class ArrayAnnotation:
    """What `kp.Array[dtype, ndim]` asks of an argument. None allows anything."""

    dtype: DType | None = None
    ndim: int | None = None

    def __or__(self, other: object) -> Any:
        """For an annotation such as `kp.Array[kp.f32] | None`."""
        return self if other is None else NotImplemented

    def __str__(self) -> str:
        return f"{'an' if self.ndim is None else f'a {self.ndim}-D'} array{f' of {self.dtype}' if self.dtype else ''}"


class Array:
    """A strided view of memory on one device. It comes from `kp.asarray`, `empty`, `zeros` or `from_dlpack`."""

    __slots__ = ("__weakref__", "_address", "_descriptor", "_storage")

    def __init__(self, descriptor: ArrayDescriptor, storage: Storage, address: int) -> None:
        self._descriptor = descriptor
        self._storage = storage
        self._address = address  # of the first element

    def __class_getitem__(cls, item: Any) -> ArrayAnnotation:
        dtype, ndim = item if isinstance(item, tuple) else (item, None)
        return ArrayAnnotation(as_dtype(dtype), None if ndim is None else operator.index(ndim))

    @property
    def device(self) -> Device:
        return self._descriptor.device

    @property
    def dtype(self) -> DType:
        return self._descriptor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._descriptor.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return self._descriptor.strides

    @property
    def offset(self) -> int:
        """The bytes from the start of its allocation to its first element."""
        return self._address - self._storage.address

    @property
    def ndim(self) -> int:
        return len(self._descriptor.shape)

    @property
    def size(self) -> int:
        return self._descriptor.size

    @property
    def nbytes(self) -> int:
        return self._descriptor.nbytes

    @property
    def writeable(self) -> bool:
        """False only for an import of read-only memory, and its views."""
        return self._descriptor.access is not Access.READ_ONLY

    @property
    def _view(self) -> View:
        return self._descriptor.view.at(self._address)

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return Array(descriptors.transposed(self._descriptor, ()), self._storage, self._address)

    @property
    def real(self) -> Array:
        """A view of the real parts. A real array is its own."""
        return self._parts()[..., 0] if self.dtype.is_complex else self

    @property
    def imag(self) -> Array:
        """A view of the imaginary parts of a complex array."""
        if not self.dtype.is_complex:
            raise AttributeError(f"an array of {self.dtype} has no imaginary parts to view")
        return self._parts()[..., 1]

    def _parts(self) -> Array:
        return Array(descriptors.parts_of(self._descriptor), self._storage, self._address)

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, or reversed."""
        order = _integers(axes[0] if len(axes) == 1 else axes)
        return Array(descriptors.transposed(self._descriptor, order), self._storage, self._address)

    def reshape(self, *shape: Any, copy: bool | None = None) -> Array:
        """The elements in C order, with this shape. As in NumPy, it is a view if the strides allow, or else a copy."""
        lengths = _integers(shape[0] if len(shape) == 1 else shape)
        if not copy:
            try:
                return Array(descriptors.reshaped(self._descriptor, lengths), self._storage, self._address)
            except ValueError:
                if copy is False:
                    raise
        result = empty(self.shape, self.dtype, self.device).reshape(lengths, copy=False)
        result.reshape(self.shape)[...] = self
        return result

    def copy(self) -> Array:
        """A new array in C order, on the same device."""
        return self.astype(self.dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        """A copy, with each element cast as in a kernel. Without `copy`, an array of this dtype is returned itself."""
        if not copy and as_dtype(dtype) is self.dtype:
            return self
        result = empty(self.shape, dtype, self.device)
        result[...] = self
        return result

    def fill(self, value: Any) -> None:
        """Sets every element to one number."""
        if np.ndim(value) if not isinstance(value, Array) else value.ndim:
            raise ValueError("fill takes one number; to broadcast an array, write x[...] = array")
        self[...] = value

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
        """Any view of this array's allocation. `strides` are in bytes, as is `offset`, from the first element."""
        storage, offset = self._storage, operator.index(offset)
        descriptor = descriptors.strided(self._descriptor, _integers(shape), _integers(strides), offset % PACK_BYTES)
        first = self._address + offset - storage.address
        if first + descriptor.start < 0 or first + descriptor.stop > storage.nbytes:
            if not descriptor.size:  # it has no element to lie outside
                return Array(descriptor, storage, self._address + offset % PACK_BYTES)
            span = f"{first + descriptor.start} to {first + descriptor.stop}"
            raise ValueError(f"this view covers bytes {span} of an allocation that has {storage.nbytes}")
        return Array(descriptor, storage, storage.address + first)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    # These have NumPy's meaning, so they wait for the device and copy the elements to the host.

    def item(self, *index: Any) -> Any:
        """One element as a Python number: the only one, or that at an index, or at a position in C order."""
        index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        if len(index) == 1 and self.ndim != 1:
            if not -self.size <= index[0] < self.size:
                raise IndexError(f"index {index[0]} is out of range for an array of size {self.size}")
            index = np.unravel_index(index[0] % self.size, self.shape) if self.ndim else ()
        if len(index) != self.ndim and (index or self.size != 1):
            raise ValueError(f"an array of shape {self.shape} has no one element at the index {index}")
        return self[index].numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __eq__(self, other: object) -> Any:
        return self.numpy() == other

    def __ne__(self, other: object) -> Any:
        return self.numpy() != other

    __hash__ = object.__hash__  # so that an array can key a dict, as a tensor of PyTorch can

    # `kernelpy/filling.py` defines assignment, since it launches kernels. The class also annotates a kernel's
    # parameter, and there an element is a number.
    if TYPE_CHECKING:

        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __iter__(self) -> Iterator[Any]: ...

    @overload
    def __getitem__(self, index: int | tuple[int, ...]) -> Any: ...
    @overload
    def __getitem__(self, index: object) -> Array: ...
    def __getitem__(self, index: Any) -> Array:
        """A view, by NumPy's basic slicing. Integers for every axis give a 0-d array."""
        items = tuple(map(_hashable, index)) if isinstance(index, tuple) else (_hashable(index),)
        descriptor, offset = descriptors.indexed(self._descriptor, items)
        return Array(descriptor, self._storage, self._address + offset)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. It waits for the device, and raises any error that a launch has met."""
        refuse_in_capture("reading an array", "read it after the replay")
        view, base = self._view, self._storage.address
        start, stop = view.span()
        if start == stop:
            self.device.synchronize()
            return np.empty(self.shape, self.dtype.dtype)
        data = self.device._read(self._storage, start - base, stop - base)
        return np.asarray(np.ndarray(self.shape, self.dtype.dtype, data, view.address - start, view.strides), order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        refuse_in_capture("an export by DLPack", "export the array before the capture or after it")
        device, here = self.device, dlpack.place_of(self.device)
        place = here if dl_device is None else tuple(dl_device)
        is_versioned = max_version is not None and max_version[0] >= dlpack.VERSION[0]
        if place != dlpack.HOST and not (place == here and device._has_pointers):
            raise BufferError(
                f"an array on {device} cannot be exported to the DLPack device {place}; ask for a copy on the host, "
                'with dl_device=(1, 0), np.from_dlpack(x, device="cpu") or x.numpy()'
            )
        if place != here and copy is False:
            raise BufferError(f"an array on {device} reaches the host only as a copy; leave out copy=False")
        if device._in_host_memory and stream is not None:
            raise ValueError(f"{device} has no streams, so stream must be None, not {stream!r}")
        if not copy and place == here:
            if not (self.writeable or is_versioned):
                raise BufferError(
                    "a legacy capsule cannot say that it is read-only; pass max_version=(1, 0) or copy=True"
                )
            if self._descriptor.producer:
                self._descriptor.producer.wait_for_stream(device)
            device._hand_over(stream)
            return dlpack.capsule(
                self, self._view, self.dtype, here, is_versioned, dlpack.READ_ONLY * (not self.writeable)
            )
        owner: Any = self.numpy()
        if place == dlpack.HOST:
            return dlpack.capsule(owner, View.of(owner), self.dtype, dlpack.HOST, is_versioned, dlpack.IS_COPIED)
        storage = device._allocate(self.nbytes)
        if self.size:
            device._write(storage, owner.reshape(-1).view(np.uint8))
        device._hand_over(stream)
        view = View.contiguous(storage.address, self.shape, self.dtype.itemsize)
        return dlpack.capsule(storage, view, self.dtype, here, is_versioned, dlpack.IS_COPIED)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.place_of(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (self.numpy(), None, self.device.name)

    def __repr__(self) -> str:
        return f"<kp.Array of {self.dtype}, shape {self.shape}, on {self.device}>"


def _integers(given: Any) -> tuple[int, ...]:
    """From a sequence of them, or from one. Only such a tuple can key a cache, since 2.0 equals 2."""
    if type(given) is tuple:
        for item in given:
            if type(item) is not int:
                break
        else:
            return given
    elif type(given) is int:
        return (given,)
    return tuple(map(operator.index, given if isinstance(given, Sequence) else (given,)))


def _hashable(item: Any) -> object:
    if type(item) is int or item is None or item is ...:
        return item
    if type(item) is slice:
        start, stop, step = item.start, item.stop, item.step
        return (
            start if start is None else operator.index(start),
            stop if stop is None else operator.index(stop),
            step if step is None else operator.index(step),
        )
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise IndexError(f"a device array takes integers, slices, None and ... as indices, not {item!r}")
    return int(item)


def viewing(device: Device, storage: Storage, dtype: DType, view: View, access: Access = Access.OWN) -> Array:
    return Array(descriptors.descriptor_of(device, dtype, view, access), storage, view.address)


def borrow(x: Any, /, *, written: bool = False) -> Any:
    """Another library's array as a launch sees it: a NumPy view on the host, and a `kp.Array` on a GPU.

    Anything else is returned as it is. `written` says that the caller is about to write to it.
    """
    if (producer := producer_of(type(x))) is None:
        return x
    array = Array(*producer.view(x))
    if written:
        if not array.writeable:
            raise ValueError(f"cannot write to this array, which {producer.why_read_only(x)}")
        producer.mark_written(x)
    if not array.device._in_host_memory:
        return array
    bits = array._view.opaque_type
    host = described(array._view, bits, array) if array.size else np.empty(array.shape, bits)
    if not array.writeable:
        host.flags.writeable = False
    return host.view(array.dtype.dtype)


def unwrapped(value: Any) -> Any:
    """The array behind an object that has `__kernelpy_array__` or DLPack. Anything else stands for itself."""
    if not hasattr(value, "__kernelpy_array__") or not hasattr(type(value), "__kernelpy_array__"):
        return borrow(value)
    array = value.__kernelpy_array__(False)
    if not isinstance(array, Array):
        raise TypeError(f"{type(value).__name__}.__kernelpy_array__ gave {type(array).__name__}, not a kp.Array")
    return array


def empty(shape: int | Sequence[int], dtype: Any = f32, device: str | Device = "cpu") -> Array:
    """An uninitialised array."""
    lengths = _integers(shape)
    try:
        descriptor = descriptors.contiguous(lengths, dtype, device)
    except TypeError:  # perhaps from hashing, which does not say what is wrong
        descriptor = descriptors.contiguous.__wrapped__(lengths, dtype, device)
    if hooks.active and (current := current_hook()):
        storage = current.allocate(descriptor.device, descriptor.nbytes)
    else:
        storage = descriptor.device._allocate(descriptor.nbytes)
    return Array(descriptor, storage, storage.address)


def zeros(shape: int | Sequence[int], dtype: Any = f32, device: str | Device = "cpu") -> Array:
    """An array of zeros."""
    array = empty(shape, dtype, device)
    if not array._descriptor.size:
        return array
    if current := current_hook():
        current.take(array.device, Zeroing(array._storage))
    else:
        array._descriptor.device._zero(array._storage)
    return array


def asarray(data: ArrayLike | Array, dtype: Any = None, device: str | Device | None = None) -> Array:
    """A copy of `data` on `device`, unless it is there already with this dtype.

    Arrays keep their dtype. Python's floats become f32, its complex numbers c64, and its ints i32 or else i64.
    """
    owner: Any = data
    if producer := producer_of(type(data)):
        data = producer.detached(data)
    with suppress(*[BufferError] * hasattr(data, "__array__")):  # what cannot be viewed may still be copied
        data = unwrapped(data)
    if isinstance(data, Array):
        device = data.device if device is None else devices.device(device)
        if device is data.device and (dtype is None or as_dtype(dtype) is data.dtype):
            if owner is not data and hasattr(type(owner), "__kernelpy_share__"):
                owner.__kernelpy_share__()
            return data
    if current := current_hook():
        current.met_upload()
    refuse_masked(data)
    host = np.asarray(data) if hasattr(data, "dtype") else _from_numbers(data)
    if dtype is None:
        dtype = host.dtype if hasattr(data, "dtype") else default_dtype(host)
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


def from_dlpack(x: Any, /) -> Array:
    """A view of another library's array, on `cpu` or `cuda`. Each sees what the other writes."""
    refuse_masked(x)
    return x if isinstance(x, Array) else Array(*dlpack.take(x))


def refuse_masked(data: object) -> None:
    if isinstance(data, np.ndarray) and hasattr(data, "filled"):
        raise TypeError("kernels would ignore the mask of a masked array; pass its .filled() or its .data")


def _from_numbers(data: Any) -> NDArray[Any]:
    """Ints that no i64 holds stay Python's. Among smaller ones, NumPy would round them to floats."""
    host = np.asarray(data)
    if host.dtype.kind == "O" or (host.dtype == np.float64 and (host >= 2.0**63).any()):
        exact = np.asarray(data, object)
        if all(isinstance(n, int | float) for n in exact.flat):
            return exact if all(isinstance(n, int) for n in exact.flat) else exact.astype(np.float64)
    return host


def default_dtype(host: NDArray[Any]) -> Any:
    if host.dtype.kind == "O" and all(isinstance(n, int) for n in host.flat):
        return np.uint64  # if that holds them
    if host.dtype.kind == "i" and i32.min <= host.min(initial=0) and host.max(initial=0) <= i32.max:
        return i32
    if host.dtype.kind == "c":
        return default_dtype(np.stack([host.real, host.imag])).complex
    if host.dtype.kind != "f":
        return host.dtype
    if (too_large := host[np.isfinite(host) & np.isinf(f32(host))]).size:
        raise OverflowError(f"{too_large[0]} is too large for f32, the default; pass dtype=kp.f64")
    if host.any() and not np.any(f32(host)):  # beside larger numbers, a tiny one is only rounded
        message = f"{host[host != 0][0]} is too small for f32, the default, and becomes 0; pass a dtype"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return f32
