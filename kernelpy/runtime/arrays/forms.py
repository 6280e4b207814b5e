"""All that is known of a device array but where it lies. Programs make the same few, so each is worked out once."""

from __future__ import annotations

import enum
import math
import struct
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from kernelpy import limits
from kernelpy.backends.device import Device
from kernelpy.errors import DeviceError
from kernelpy.ir.types import PACK_BYTES, DType, as_dtype, i64
from kernelpy.runtime import devices
from kernelpy.runtime.arrays.views import View, strides_nest
from kernelpy.runtime.signature import size_limit

if TYPE_CHECKING:
    from kernelpy.runtime.arrays.lenders import Lender

_REMEMBERED = 4096


class Access(enum.Enum):
    OWN = enum.auto()
    IMPORTED = enum.auto()  # so it may overlap an array that has another storage
    READ_ONLY = enum.auto()  # and imported


class Form:
    """`view` has the array's address modulo `PACK_BYTES`. `start` and `stop` are its span, from the first element."""

    # Slots, which a compiled shortcut can read in place.
    __slots__ = (
        *("access", "device", "dtype", "is_plain_to_write", "kind", "lender", "nbytes"),
        *("shape", "size", "start", "stop", "strides", "view", "words"),
    )

    def __init__(self, device: Device, dtype: DType, view: View, access: Access, lender: Lender | None) -> None:
        self.device, self.dtype, self.view, self.access = device, dtype, view, access
        self.lender = lender  # the library with whose work every launch on the array is ordered
        self.shape, self.strides = view.shape, view.strides
        self.size = math.prod(view.shape)
        self.nbytes = self.size * dtype.itemsize
        self.start, self.stop = view.at(0).span()
        self.is_plain_to_write = access is not Access.READ_ONLY and strides_nest(*view[1:])
        type = view.array_type(dtype, alignment_matters=not device._in_host_memory)
        # A shortcut tests the kind, and copies the words: the array's slots after its address.
        self.kind = _kind(device.name, type, size_limit([view.shape]), access, lender, self.is_plain_to_write)
        self.words = struct.pack(f"<{2 * len(view.shape)}q", *view.words()[1:])

    def viewing(self, view: View) -> Form:
        return form_of(self.device, self.dtype, view, self.access, self.lender)


@cache
def _kind(*traits: object) -> object:
    """One object for all the arrays that a shortcut treats alike."""
    return object()


_shared = lru_cache(_REMEMBERED)(Form)


def form_of(
    device: Device, dtype: DType, view: View, access: Access = Access.OWN, lender: Lender | None = None
) -> Form:
    return _shared(device, dtype, view.at(view.address % PACK_BYTES), access, lender)


def require_dtype(device: Device, dtype: DType, user: str) -> None:
    if not device.supports(dtype):
        raise DeviceError(f"{user} needs {dtype}, which {device!r} lacks; cast to a 32-bit type or use another device")


def check_shape(shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0:
        raise ValueError(f"an array cannot have the shape {shape}")
    limits.RANK.check_value(len(shape))
    limits.ELEMENTS.check_value(math.prod(filter(None, shape)))


@lru_cache(_REMEMBERED)
def contiguous(shape: tuple[int, ...], dtype: Any, device: str | Device) -> Form:
    """That of a new array, whose storage starts on a multiple of `PACK_BYTES`."""
    check_shape(shape)
    device, dtype = devices.device(device), as_dtype(dtype)
    require_dtype(device, dtype, "this array")
    return form_of(device, dtype, View.contiguous(0, shape, dtype.itemsize))


@lru_cache(_REMEMBERED)
def transposed(form: Form, axes: tuple[int, ...]) -> Form:
    return form.viewing(View.of_stand_in(form.view.stand_in().transpose(axes or None)))


@lru_cache(_REMEMBERED)
def reshaped(form: Form, shape: tuple[int, ...]) -> Form:
    return form.viewing(View.of_stand_in(form.view.stand_in().reshape(shape, copy=False)))


@lru_cache(_REMEMBERED)
def indexed(form: Form, items: tuple[Any, ...]) -> tuple[Form, int]:
    """And the bytes by which the first element moves. A slice comes as a tuple, which can be hashed."""
    index = tuple(slice(*item) if isinstance(item, tuple) else item for item in items)
    view = View.of_stand_in(form.view.stand_in()[index if ... in index else (*index, ...)])
    return form.viewing(view), view.address - form.view.address


@lru_cache(_REMEMBERED)
def strided(form: Form, shape: tuple[int, ...], strides: tuple[int, ...], shift: int) -> Form:
    """`shift` is the bytes by which the first element moves, modulo `PACK_BYTES`."""
    itemsize = form.dtype.itemsize
    if len(shape) != len(strides):
        raise ValueError(f"the shape {shape} and the strides {strides} differ in length")
    check_shape(shape)
    if any(n % itemsize for n in (shift, *strides)):
        raise ValueError(f"the offset and the strides {strides} are in bytes, and must be multiples of {itemsize}")
    view = View(form.view.address + shift, shape, strides, itemsize).normalised()
    if any(abs(stride) > i64.max for stride in view.strides):
        raise ValueError(f"the strides {strides} lead outside any allocation")
    return form.viewing(view)


@lru_cache(_REMEMBERED)
def overlap(first: Form, second: Form, distance: int) -> bool:
    """Whether they share an element when the second starts this many bytes after the first."""
    return first.view.at(-first.start).overlaps(second.view.at(distance - first.start))
