"""WebGPU devices that pass for those of other platforms."""

import itertools

import kernelpy as kp

_numbers = itertools.count(100)


def stand_in(device, backend_type=None):
    """A new device on the same adapter, which claims to run on another graphics API."""
    adapter = kp.to_wgpu(device).adapter
    gpu = adapter.request_device_sync(required_features=sorted(device._features))
    if backend_type:
        info = {**adapter.info, "backend_type": backend_type}
        gpu._adapter = type("StandIn", (), {"info": info})()
    return type(kp.device("webgpu"))(next(_numbers), gpu)
