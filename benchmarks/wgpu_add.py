"""The peer of a WebGPU launch: wgpu-py by hand, with all that can be kept between dispatches kept."""

import math

import numpy as np
import wgpu
from numpy.typing import NDArray

from benchmarks.machine import UnavailableError

_WORKGROUP = 256
_SHADER = f"""
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size({_WORKGROUP})
fn add(@builtin(global_invocation_id) id: vec3u) {{
    if id.x < arrayLength(&out) {{
        out[id.x] = x[id.x] + y[id.x];
    }}
}}
"""


class HandWrittenAdd:
    def __init__(self, adapter: str, x: NDArray[np.float32], y: NDArray[np.float32], out: NDArray[np.float32]) -> None:
        device = self._device = _adapter_called(adapter).request_device_sync()
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
        self._buffers = [device.create_buffer_with_data(data=array, usage=usage) for array in (x, y, out)]
        self._pipeline = device.create_compute_pipeline(
            layout="auto", compute={"module": device.create_shader_module(code=_SHADER), "entry_point": "add"}
        )
        self._bind_group = device.create_bind_group(
            layout=self._pipeline.get_bind_group_layout(0),
            entries=[{"binding": k, "resource": {"buffer": buffer}} for k, buffer in enumerate(self._buffers)],
        )
        self._workgroups = math.ceil(len(out) / _WORKGROUP)

    def launch(self) -> None:
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(self._pipeline)
        compute.set_bind_group(0, self._bind_group)
        compute.dispatch_workgroups(self._workgroups)
        compute.end()
        self._device.queue.submit([encoder.finish()])

    def result(self) -> NDArray[np.float32]:
        """Waits for the launches so far."""
        return np.frombuffer(self._device.queue.read_buffer(self._buffers[-1]), np.float32)


def _adapter_called(name: str) -> wgpu.GPUAdapter:
    for adapter in wgpu.gpu.enumerate_adapters_sync():
        # One card is listed once for each API, and kernelpy does not use OpenGL.
        if adapter.info["device"] in name and not adapter.info["backend_type"].startswith("OpenGL"):
            return adapter
    raise UnavailableError(f"wgpu lists no adapter called {name}")
