"""Array descriptors: all that is known of a device array except where it lies.

A program makes arrays of the same few shapes again and again, so descriptors are cached. Making an array or a view then
takes one look-up, and a launcher tests an array by comparing one pointer.
"""

from __future__ import annotations

import enum
import math
import struct
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any, Protocol

from kernelpy import limits
from kernelpy.backends.device import Device, Executable
from kernelpy.errors import DeviceError
from kernelpy.ir.types import PACK_BYTES, DType, as_dtype, i64
from kernelpy.runtime import devices
from kernelpy.runtime.arrays.views import View, strides_nest
from kernelpy.runtime.signature import size_limit

_REMEMBERED = 4096


class Access(enum.Enum):
    OWN = enum.auto()
    IMPORTED = enum.auto()  # so it may overlap an array that has another storage
    READ_ONLY = enum.auto()  # and imported


class StreamOwner(Hashable, Protocol):
    """Another library, whose own work on an array is on a stream that is not ours."""

    def ordered(self, run: Executable, device: Device, is_alone: bool) -> Executable: ...
    def wait_for_stream(self, device: Device) -> None: ...


class ArrayDescriptor:
    """`view` has the array's address modulo `PACK_BYTES`. `start` and `stop` are its span, from the first element."""

    # Slots, which a native launcher can read in place.
    __slots__ = (
        *("access", "device", "dtype", "dispatch_key", "is_safe_to_write", "producer", "nbytes"),
        *("shape", "size", "start", "stop", "strides", "view", "slots"),
    )

    def __init__(self, device: Device, dtype: DType, view: View, access: Access, producer: StreamOwner | None) -> None:
        self.device, self.dtype, self.view, self.access = device, dtype, view, access
        self.producer = producer  # the library with whose work every launch on the array is ordered
        self.shape, self.strides = view.shape, view.strides
        self.size = math.prod(view.shape)
        self.nbytes = self.size * dtype.itemsize
        self.start, self.stop = view.at(0).span()
        self.is_safe_to_write = access is not Access.READ_ONLY and strides_nest(*view[1:])
        type = view.array_type(dtype, alignment_matters=not device._in_host_memory)
        limit = size_limit([view.shape])
        self.dispatch_key = _interned(device.name, type, limit, access, producer, self.is_safe_to_write)
        words = view.words(dtype)[1:]
        self.slots = struct.pack(f"<{len(words)}q", *words)  # those that follow its address

    def viewing(self, view: View) -> ArrayDescriptor:
        return descriptor_of(self.device, self.dtype, view, self.access, self.producer)


@cache
def _interned(*traits: object) -> object:
    """One object for all the arrays that a launcher treats alike."""
    return object()


_shared = lru_cache(_REMEMBERED)(ArrayDescriptor)


def descriptor_of(
    device: Device, dtype: DType, view: View, access: Access = Access.OWN, producer: StreamOwner | None = None
) -> ArrayDescriptor:
    return _shared(device, dtype, view.at(view.address % PACK_BYTES), access, producer)


def require_dtype(device: Device, dtype: DType, user: str) -> None:
    if not device.supports(dtype):
        raise DeviceError(f"{user} needs {dtype}, which {device!r} lacks; cast to a 32-bit type or use another device")


def check_shape(shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0:
        raise ValueError(f"an array cannot have the shape {shape}")
    limits.RANK.check_value(len(shape))
    limits.ELEMENTS.check_value(math.prod(filter(None, shape)))


@lru_cache(_REMEMBERED)
def contiguous(shape: tuple[int, ...], dtype: Any, device: str | Device) -> ArrayDescriptor:
    """The descriptor of a new array, whose storage starts on a multiple of `PACK_BYTES`."""
    check_shape(shape)
    device, dtype = devices.device(device), as_dtype(dtype)
    require_dtype(device, dtype, "this array")
    return descriptor_of(device, dtype, View.contiguous(0, shape, dtype.itemsize))


@lru_cache(_REMEMBERED)
def transposed(descriptor: ArrayDescriptor, axes: tuple[int, ...]) -> ArrayDescriptor:
    return descriptor.viewing(View.of_placeholder(descriptor.view.placeholder().transpose(axes or None)))


@lru_cache(_REMEMBERED)
def reshaped(descriptor: ArrayDescriptor, shape: tuple[int, ...]) -> ArrayDescriptor:
    return descriptor.viewing(View.of_placeholder(descriptor.view.placeholder().reshape(shape, copy=False)))


@lru_cache(_REMEMBERED)
def indexed(descriptor: ArrayDescriptor, items: tuple[Any, ...]) -> tuple[ArrayDescriptor, int]:
    """The view, and the bytes by which its first element moves. A slice comes as a tuple, which can be hashed."""
    index = tuple(slice(*item) if isinstance(item, tuple) else item for item in items)
    view = View.of_placeholder(descriptor.view.placeholder()[index if ... in index else (*index, ...)])
    return descriptor.viewing(view), view.address - descriptor.view.address


@lru_cache(_REMEMBERED)
def strided(base: ArrayDescriptor, shape: tuple[int, ...], strides: tuple[int, ...], shift: int) -> ArrayDescriptor:
    """`shift` is the bytes by which the first element moves, modulo `PACK_BYTES`."""
    itemsize = base.dtype.itemsize
    if len(shape) != len(strides):
        raise ValueError(f"the shape {shape} and the strides {strides} differ in length")
    check_shape(shape)
    if any(n % itemsize for n in (shift, *strides)):
        raise ValueError(f"the offset and the strides {strides} are in bytes, and must be multiples of {itemsize}")
    view = View(base.view.address + shift, shape, strides, itemsize).normalised()
    if any(abs(stride) > i64.max for stride in view.strides):
        raise ValueError(f"the strides {strides} lead outside any allocation")
    return base.viewing(view)


@lru_cache(_REMEMBERED)
def parts_of(z: ArrayDescriptor) -> ArrayDescriptor:
    """A complex array as floats, with one more axis."""
    return descriptor_of(z.device, z.dtype.real, z.view.parts().normalised(), z.access, z.producer)


@lru_cache(_REMEMBERED)
def overlap(first: ArrayDescriptor, second: ArrayDescriptor, distance: int) -> bool:
    """Whether they share an element when the second starts this many bytes after the first."""
    return first.view.at(-first.start).overlaps(second.view.at(distance - first.start))
