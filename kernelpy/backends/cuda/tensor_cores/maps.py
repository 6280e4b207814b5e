"""Describes arrays to Hopper's TMA. Each *tensor map* is a parameter, made at the launch."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any, NamedTuple

from kernelpy.backends.cuda import libcuda
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.ir.nodes import Buffer, Param
from kernelpy.ir.types import PACK_BYTES, DType, bf16, f16, f32, u32

TENSOR_MAP = DType("tensor_map", "V", 128)
MAX_RANK = 5
MAX_BOX_ROWS = 256
_ALIGNMENT = 64
_SLOTS = TENSOR_MAP.itemsize // SLOT_BYTES
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}  # by bytes
_FLOATS = {f16: 6, f32: 7, bf16: 9}
_TF32 = 11
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128, _FILL_ZEROS = 0, 2, 0


class Element(Enum):
    """What TMA takes the elements for."""

    BITS = auto()
    FLOAT = auto()  # to add to them
    TF32 = auto()  # to round them as it loads

    def code(self, dtype: DType) -> int:
        """The driver's."""
        return _TF32 if self is Element.TF32 else _FLOATS[dtype] if self is Element.FLOAT else _UNSIGNED[dtype.itemsize]


class TensorMap(NamedTuple):
    """One copy moves a *box*: some rows of one panel."""

    array: Buffer
    box_rows: int
    box_bytes: int  # of each row
    element: Element
    descriptor: Param
    is_valid: Param  # not 0 if the array's rows are contiguous and aligned


class Maps:
    """The maps of a kernel, whose slots follow those of its arguments."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.made: dict[tuple[Buffer, int, int, Element], TensorMap] = {}

    def of(self, array: Buffer, box_rows: int, box_bytes: int, element: Element) -> TensorMap:
        if (key := (array, box_rows, box_bytes, element)) not in self.made:
            descriptor = Param(TENSOR_MAP, self.slots, name=f"{array.name}_map")
            self.made[key] = TensorMap(*key, descriptor, Param(u32, self.slots + _SLOTS, name=f"{array.name}_has_map"))
            self.slots += _SLOTS + 1
        return self.made[key]


def map_maker(maps: Sequence[TensorMap]) -> Callable[[bytes], bytes]:
    """A function from an argument block to the slots of the maps."""
    wanted = [
        (
            slice(SLOT_BYTES * x.slot, SLOT_BYTES * (x.slot + 1 + 2 * len(x.shape))),
            (x.dtype.itemsize, *box, element.code(x.dtype)),
        )
        for x, *box, element, _, _ in maps
    ]
    return lambda block: b"".join([_slots(block[words], *box) for words, box in wanted])


@lru_cache(maxsize=1024)
def _slots(words: bytes, itemsize: int, box_rows: int, box_bytes: int, element: int) -> bytes:
    address, *numbers = struct.unpack(f"<{len(words) // SLOT_BYTES}q", words)
    shape, strides = numbers[: len(numbers) // 2], [itemsize * stride for stride in numbers[len(numbers) // 2 :]]
    # The stride of an axis of length 1 never matters, but the driver checks it.
    outer = [stride if length > 1 else PACK_BYTES for length, stride in zip(shape, strides[:-1], strict=False)]
    descriptor = b""
    if strides[-1] == itemsize and 0 not in shape and min(outer) >= 0 and not math.gcd(address, *outer) % PACK_BYTES:
        descriptor = _encode(
            address,
            shape[::-1],
            outer[::-1],
            element,
            (box_bytes // itemsize, box_rows),
            _SWIZZLES[box_bytes],
        )
    return descriptor.ljust(TENSOR_MAP.itemsize, b"\0") + struct.pack("<Q", bool(descriptor))


def _encode(
    address: int, lengths: Sequence[int], strides: Sequence[int], element: int, box: Sequence[int], swizzle: int
) -> bytes:
    """Empty if the driver refuses. Axes are last first, and the last has no stride."""
    rank, memory = len(lengths), ctypes.create_string_buffer(TENSOR_MAP.itemsize + _ALIGNMENT)
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % _ALIGNMENT
    sides = (c_uint32 * rank)(*box, *[1] * (rank - 2))
    geometry = (c_uint64 * rank)(*lengths), (c_uint64 * rank)(*strides), sides, (c_uint32 * rank)(*[1] * rank)
    options = _NO_INTERLEAVE, swizzle, _PROMOTE_128, _FILL_ZEROS
    status = _encoder()(start, element, rank, address, *geometry, *options)
    return b"" if status else ctypes.string_at(start, TENSOR_MAP.itemsize)


@cache
def _encoder() -> Any:
    """CuPy does not wrap it."""
    function = libcuda.library().cuTensorMapEncodeTiled
    function.argtypes = [c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4]
    return function
