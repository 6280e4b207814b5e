"""Arrays and devices as the buffers and devices of wgpu, in both directions and without a copy."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from kernelpy.backends.device import Device
from kernelpy.backends.hooks import refuse_in_capture
from kernelpy.ir.types import PACK_BYTES
from kernelpy.runtime import devices
from kernelpy.runtime.arrays import descriptors
from kernelpy.runtime.arrays.array import Array


def to_wgpu(x: Array | Device, /) -> Any:
    """The `GPUBuffer` of an array, whose first element is `x.offset` bytes in; or the `GPUDevice` of a device."""
    if not isinstance(x, Array | Device):
        raise TypeError(f"to_wgpu takes a kp.Array or a kp.Device, not {type(x).__name__}; see kp.asarray")
    device: Any = x if isinstance(x, Device) else x.device
    if device.family != "webgpu":
        raise ValueError(f"to_wgpu takes a webgpu device or an array on one, not on {device}")
    if isinstance(x, Device):
        return device._device
    refuse_in_capture("handing out a buffer", "call to_wgpu before the capture or after it")
    return device._share(x._storage)


def from_wgpu(buffer: Any, shape: int | Sequence[int], dtype: Any, offset: int = 0) -> Array:
    """A C-contiguous array that starts `offset` bytes into a `GPUBuffer`, on the device that owns it."""
    if not devices.is_of_wgpu(buffer, "GPUBuffer"):
        raise TypeError(f"from_wgpu takes a wgpu.GPUBuffer, not {type(buffer).__name__}")
    device: Any = devices.device(buffer._device)
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    whole = Array(descriptors.contiguous(lengths, dtype, device), storage := device._adopt(buffer), storage.address)
    offset = operator.index(offset)
    if not 0 <= offset <= storage.nbytes - whole.nbytes:
        is_in_tail = 0 <= offset <= buffer.size - whole.nbytes and buffer.size % PACK_BYTES
        raise ValueError(
            f"the array covers bytes {offset} to {offset + whole.nbytes} of a buffer that has room for {storage.nbytes}"
            + f"; round its size up to a multiple of {PACK_BYTES}" * bool(is_in_tail)
        )
    return whole.as_strided(whole.shape, whole.strides, offset)
