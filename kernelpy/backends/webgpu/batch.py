"""Gathers dispatches into one submission, which costs far more than any of them."""

from __future__ import annotations

from typing import Any

import wgpu
from wgpu.backends.wgpu_native._ffi import ffi, lib

MAX_ARGUMENT_BYTES = 16 << 10
_RING_BYTES = 128 << 10
_MAX_DISPATCHES = 256
_MAX_GROUPS = 1 << 17  # with this much to do, the GPU had better start


class Batch:
    """Each dispatch finds its arguments at its own offset in one uniform buffer."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._alignment = device.limits["min-uniform-buffer-offset-alignment"]
        self._widest = device.limits["max-compute-workgroups-per-dimension"]
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self.uniform = device.create_buffer(size=_RING_BYTES + MAX_ARGUMENT_BYTES, usage=usage)
        self._arguments = bytearray()
        self._dispatches: list[tuple[Any, Any, int, int]] = []
        self._groups = 0

    def padded(self, nbytes: int) -> int:
        """The size to which a dispatch's arguments must be padded."""
        return int(-(-nbytes // self._alignment) * self._alignment)

    def add(self, pipeline: Any, bind_group: Any, arguments: bytes, groups: int) -> None:
        self._dispatches.append((pipeline, bind_group, len(self._arguments), groups))
        self._arguments += arguments
        self._groups += groups
        if len(self._dispatches) == _MAX_DISPATCHES or self._groups > _MAX_GROUPS or len(self._arguments) > _RING_BYTES:
            self.submit()

    def submit(self) -> None:
        if not self._dispatches:
            return
        dispatches, arguments = self._dispatches, self._arguments
        self._dispatches, self._arguments, self._groups = [], bytearray(), 0
        encoder = self._device.create_command_encoder()
        compute, current = encoder.begin_compute_pass(), None
        # wgpu's Python wrappers would double the cost of a dispatch. Errors are reported by `finish` either way.
        handle, offsets = compute._internal, ffi.new("uint32_t[1]")
        for pipeline, bind_group, offsets[0], groups in dispatches:
            if pipeline is not current:
                lib.wgpuComputePassEncoderSetPipeline(handle, (current := pipeline)._internal)
            lib.wgpuComputePassEncoderSetBindGroup(handle, 0, bind_group._internal, 1, offsets)
            rows = -(-groups // self._widest)
            lib.wgpuComputePassEncoderDispatchWorkgroups(handle, -(-groups // rows), rows, 1)
        compute.end()
        self._device.queue.write_buffer(self.uniform, 0, arguments)
        self._device.queue.submit([encoder.finish()])
