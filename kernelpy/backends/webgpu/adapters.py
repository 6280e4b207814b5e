"""Finds the adapters that WebGPU can use, best first."""

from __future__ import annotations

import os
import re
import sys
from functools import cache
from typing import Any

import wgpu

from kernelpy.errors import DeviceError

_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_APIS = ("Metal", "Vulkan", "D3D12", "OpenGL")
_NVIDIA = 0x10DE
_INSTALL = (
    "install a Vulkan driver; without a GPU, lavapipe will do (on Debian: apt install mesa-vulkan-drivers libvulkan1)"
    if sys.platform == "linux"
    else "install or update the graphics driver"
)


@cache
def _adapters() -> list[Any]:
    # OpenGL gets integer division wrong on some drivers, so it has to be asked for, by wgpu's own variable.
    asked = os.environ.get("WGPU_BACKEND_TYPE", "").lower()
    apis = [api for api in _APIS if api.lower() == asked] or _APIS[:-1]
    found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["backend_type"] in apis]

    def rank(adapter: Any) -> tuple[int, int]:
        type = adapter.info["adapter_type"]
        return _TYPES.index(type if type in _TYPES else "Unknown"), _APIS.index(adapter.info["backend_type"])

    # One GPU appears once for each API that drives it.
    found.sort(key=rank)
    best_api = {adapter.info["device"]: adapter.info["backend_type"] for adapter in reversed(found)}
    return [adapter for adapter in found if adapter.info["backend_type"] == best_api[adapter.info["device"]]]


def adapter(index: int, kind: str, api: str | None) -> Any:
    adapters = [each for each in _adapters() if api in (None, each.info["backend_type"])]
    if not adapters:
        raise DeviceError(f"{kind} found no adapter: {_INSTALL}")
    if index >= len(adapters):
        raise DeviceError(f"there is no {kind}:{index}; the adapters are {[each.info['device'] for each in adapters]}")
    return adapters[index]


def subgroup_size(adapter: Any) -> int:
    """How many consecutive threads make a hardware subgroup; or 1, where a driver may choose anew for each kernel."""
    if adapter.info["vendor_id"] == _NVIDIA:
        return 32
    vectors = re.fullmatch(r"llvmpipe .*, (\d+) bits\)", adapter.info["device"])
    return int(vectors[1]) // 32 if vectors else 1
