"""Stands in for a WebGPU adapter that has only the standard features."""

from functools import cache

import kernelpy as kp


@cache
def without_64_bits(device):
    """The same adapter, opened with no optional feature."""
    bare = kp.device(kp.to_wgpu(device).adapter.request_device_sync())
    assert not bare.supports(kp.i64)
    return bare
