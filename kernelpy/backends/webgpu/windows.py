"""Passes a kernel an array whose allocation is larger than one binding may be.

The part that the array spans is bound as consecutive *windows*. If there are several, each access picks one by
its index. Windows are a multiple of 256 bytes apart, so no word or vector lies in two.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelpy.backends.device import SLOT_BYTES
from kernelpy.backends.webgpu.memory import Memory
from kernelpy.backends.webgpu.spellings import held_as
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer
from kernelpy.ir.ops import Effect, Op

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
    reaches = [(length - 1) * stride * itemsize for length, stride in zip(shape, strides, strict=True)]
    first, last = (address + sum(side(reach, 0) for reach in reaches) for side in (min, max))
    start = first - first % ALIGNMENT
    struct.pack_into("<q", block, place, address - start)
    return [Window.at(buffer, offset, window_bytes) for offset in range(start, last + 1, window_bytes)]


class WindowedMemory:
    """Accesses an array through the `Memory` of each of its windows."""

    def __init__(self, windows: Sequence[Memory], window_bytes: int) -> None:
        self.windows = windows
        self.length = window_bytes // windows[0].dtype.itemsize
        self.helpers: dict[str, str] = {}

    def access(self, op: Op, index: str, values: Sequence[str]) -> str:
        name = f"kp_windowed{self.windows[0].buffer.slot}_{op}"
        if name not in self.helpers:
            self.helpers[name] = self._helper(name, op, [f"kp_value{k}" for k in range(len(values))])
            for window in self.windows:
                self.helpers |= window.helpers
        return f"{name}({', '.join([index, *values])})"

    def _helper(self, name: str, op: Op, operands: Sequence[str]) -> str:
        first, has_result = self.windows[0], op.effect is not Effect.STORE
        element = held_as(first.dtype)
        result = first.element_type if op is ops.LOAD_PACK else element.name
        parameters = ", ".join(["kp_index: u32", *(f"{operand}: {element}" for operand in operands)])
        body = [f"let kp_window = kp_index / {self.length}u;", f"let kp_at = kp_index % {self.length}u;"]
        # The branches follow one another, so the depth of nesting does not grow with the array.
        body += [
            f"if (kp_window == {number}u) {{ {'kp_result = ' * has_result}{window.access(op, 'kp_at', operands)}; }}"
            for number, window in enumerate(self.windows)
        ]
        if has_result:
            body = [f"var kp_result: {result};", *body, "return kp_result;"]
        return "\n    ".join([f"fn {name}({parameters}) {f'-> {result} ' * has_result}{{", *body]) + "\n}"
