"""The buffers that a device shares with other users of wgpu."""

from __future__ import annotations

import weakref
from collections.abc import Container
from typing import Any

import wgpu

from kernelpy.backends.device import Storage
from kernelpy.errors import DeviceError
from kernelpy.ir.types import PACK_BYTES

USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
USAGE |= wgpu.BufferUsage.VERTEX | wgpu.BufferUsage.INDEX  # so that any array can be drawn


class SharedBuffers:
    """Each has one storage at a time, by which a launch sees that two arrays overlap."""

    def __init__(self, device: Any) -> None:
        self._device = device
        entry = {"binding": 0, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": "storage"}}
        self._layout = device.create_bind_group_layout(entries=[entry])
        self._storages: weakref.WeakValueDictionary[Any, Storage] = weakref.WeakValueDictionary()
        self._buffers: weakref.WeakSet[Any] = weakref.WeakSet()  # a graph may use one whose storage is gone

    def __contains__(self, buffer: Any) -> bool:
        return buffer in self._buffers

    def add(self, storage: Storage) -> None:
        self._storages[storage.memory] = storage
        self._buffers.add(storage.memory)

    def storage(self, buffer: Any) -> Storage:
        if (storage := self._storages.get(buffer)) is None:
            self._check(buffer)
            # A kernel may read 16 bytes at once, and WebGPU gives nothing for a vector that runs past the end.
            self.add(storage := Storage(buffer, 0, buffer.size - buffer.size % PACK_BYTES))
        return storage

    def refuse_destroyed(self, used: Container[Any]) -> None:
        """wgpu aborts the process if such a buffer is submitted, and tells of it beforehand only when it is bound."""
        for buffer in [buffer for buffer in self._buffers if buffer in used]:
            entry = {"binding": 0, "resource": {"buffer": buffer, "offset": 0, "size": PACK_BYTES}}
            try:
                self._device.create_bind_group(layout=self._layout, entries=[entry])
            except wgpu.GPUError as error:
                raise DeviceError("an array's buffer, which is shared with wgpu, has been destroyed") from error

    def _check(self, buffer: Any) -> None:
        needed = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
        if buffer.usage & needed != needed:
            raise ValueError("this buffer cannot hold an array; create it with the usages STORAGE and COPY_SRC")
        if buffer.size < PACK_BYTES or buffer.size % 4:
            raise ValueError(f"this buffer has {buffer.size} bytes; round that up to a multiple of {PACK_BYTES}")
        if buffer.map_state != "unmapped":
            raise ValueError("this buffer is mapped; unmap it first")
