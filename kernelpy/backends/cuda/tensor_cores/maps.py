"""Describes arrays to Hopper's copy engine."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache, partial
from typing import Any

from kernelpy.backends.cuda import libcuda
from kernelpy.backends.cuda.tensor_cores.rings import PANEL_BYTES, Ring
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.ir.types import PACK_BYTES

MAP_BYTES = 192  # a kp_Map: the driver's descriptor, and whether the kernel may use it
MAP_ALIGNMENT = 64
_DESCRIPTOR_BYTES = 128
_UNSIGNED = {2: 1, 4: 2}  # the driver's code for an element of so many bytes
_NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_ZEROS = 0, 3, 2, 0


def map_maker(rings: Sequence[Ring], *, has_engine: bool) -> Callable[[bytes], bytes]:
    """A function from an argument block to the kp_Map of each ring."""
    makers = [
        (
            slice(SLOT_BYTES * ring.array.slot, SLOT_BYTES * (ring.array.slot + 1 + 2 * len(ring.array.shape))),
            partial(_map, ring.rows if has_engine else 0, ring.array.dtype.itemsize),
        )
        for ring in rings
    ]
    return lambda block: b"".join([make(block[words]) for words, make in makers])


@lru_cache(maxsize=1024)
def _map(box_rows: int, itemsize: int, words: bytes) -> bytes:
    address, *numbers = struct.unpack(f"<{len(words) // SLOT_BYTES}q", words)
    shape, strides = numbers[: len(numbers) // 2], [itemsize * stride for stride in numbers[len(numbers) // 2 :]]
    is_valid = strides[-1] == itemsize and 0 not in shape and not math.gcd(address, *strides[:-1]) % PACK_BYTES
    descriptor = bytes(_DESCRIPTOR_BYTES)
    if is_valid and box_rows:
        # The stride of an axis of length 1 never matters, but the driver checks it.
        outer = [stride if length > 1 else PACK_BYTES for length, stride in zip(shape, strides[:-1], strict=False)]
        descriptor = _encode(address, shape[::-1], outer[::-1], box_rows, itemsize) if min(outer) >= 0 else b""
    return (descriptor + bytes([is_valid and bool(descriptor)])).ljust(MAP_BYTES, b"\0")


def _encode(address: int, lengths: Sequence[int], strides: Sequence[int], box_rows: int, itemsize: int) -> bytes:
    """Empty if the driver refuses. Axes are last first, and the last has no stride."""
    rank, memory = len(lengths), ctypes.create_string_buffer(_DESCRIPTOR_BYTES + MAP_ALIGNMENT)
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % MAP_ALIGNMENT
    box = (c_uint32 * rank)(PANEL_BYTES // itemsize, box_rows, *[1] * (rank - 2))
    steps = (c_uint32 * rank)(*[1] * rank)
    geometry = (c_uint64 * rank)(*lengths), (c_uint64 * rank)(*strides), box, steps
    status = _encoder()(
        start, _UNSIGNED[itemsize], rank, address, *geometry, _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_ZEROS
    )
    return b"" if status else ctypes.string_at(start, _DESCRIPTOR_BYTES)


@cache
def _encoder() -> Any:
    """CuPy does not wrap it."""
    function = libcuda.library().cuTensorMapEncodeTiled
    function.argtypes = [c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4]
    return function
