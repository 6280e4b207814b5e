"""Passes a kernel an array whose allocation is larger than one binding may be.

The part that the array spans is bound as consecutive *windows*. If there are several, each access picks one by
its index. Windows are a multiple of 256 bytes apart, so no word or vector lies in two.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from kernelpy.backends.device import SLOT_BYTES
from kernelpy.ir.nodes import Buffer

ALIGNMENT = 256  # the most that an adapter may ask of a binding's offset


class Window(NamedTuple):
    buffer: Any
    offset: int
    size: int

    @staticmethod
    def at(buffer: Any, offset: int, most_bytes: int) -> Window:
        return Window(buffer, offset, min(buffer.size - offset, most_bytes))


def cover(array: Buffer, buffer: Any, block: bytearray, window_bytes: int) -> list[Window]:
    """The windows that hold `array`. Its address in the argument block is changed to count from the first."""
    rank, itemsize, place = len(array.shape), array.dtype.itemsize, SLOT_BYTES * array.slot
    address, *geometry = struct.unpack_from(f"<{1 + 2 * rank}q", block, place)
    shape, strides = geometry[:rank], geometry[rank:]
    if 0 in shape:
        return [Window.at(buffer, 0, window_bytes)]
    extents = [(length - 1) * stride * itemsize for length, stride in zip(shape, strides, strict=True)]
    first, last = (address + sum(side(extent, 0) for extent in extents) for side in (min, max))
    start = first - first % ALIGNMENT
    struct.pack_into("<q", block, place, address - start)
    return [Window.at(buffer, offset, window_bytes) for offset in range(start, last + 1, window_bytes)]
