"""Finds the adapters that WebGPU can use, best first, and numbers those that are used."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import wgpu

from kernelpy.errors import DeviceError

_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_APIS = ("Metal", "Vulkan", "D3D12", "OpenGL")
_API_NAMES = {"vulkan": "Vulkan", "metal": "Metal", "dx12": "D3D12", "d3d12": "D3D12", "opengl": "OpenGL"}
_API_VARIABLE, _ADAPTER_VARIABLE = "KERNELPY_WEBGPU_API", "KERNELPY_WEBGPU_ADAPTER"
_INSTALL = (
    "install a Vulkan driver; without a GPU, lavapipe will do (on Debian: apt install mesa-vulkan-drivers libvulkan1)"
    if sys.platform == "linux"
    else "install or update the graphics driver"
)


@cache
def _all() -> list[Any]:
    """One GPU appears once for each API that drives it."""

    def rank(adapter: Any) -> tuple[int, int]:
        type = adapter.info["adapter_type"]
        return _TYPES.index(type if type in _TYPES else "Unknown"), _APIS.index(adapter.info["backend_type"])

    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"wgpu could not list the adapters ({error}); {_INSTALL}") from error
    return sorted((each for each in found if each.info["backend_type"] in _APIS), key=rank)


def _matching(kind: str, only_api: str | None, api: str | None = None, name: str | None = None) -> list[Any]:
    """Each adapter that fits, through its best API. The environment says what the arguments do not."""
    if api is None and only_api is None:
        of_wgpu = os.environ.get("WGPU_BACKEND_TYPE", "")
        api = os.environ.get(_API_VARIABLE) or (of_wgpu if of_wgpu.lower() in _API_NAMES else None)
    name = os.environ.get(_ADAPTER_VARIABLE, "") if name is None else name
    wanted = only_api if api is None else _API_NAMES.get(api.lower())
    if api is not None and wanted is None:
        raise DeviceError(f"there is no graphics API {api!r}; api= and {_API_VARIABLE} take {', '.join(_API_NAMES)}")
    if only_api not in (None, wanted):
        raise DeviceError(f"{kind} runs only on {only_api}; for {wanted}, use webgpu")
    # OpenGL gets integer division wrong on some drivers, so it has to be asked for.
    apis = [wanted] if wanted else _APIS[:-1]
    found = [x for x in _all() if x.info["backend_type"] in apis and name.lower() in x.info["device"].lower()]
    if not found and (api or name):
        asked = f" on {wanted}" * bool(wanted) + f" with {name!r} in its name" * bool(name)
        there = f"the adapters are {listed(_all())}" if _all() else _INSTALL
        raise DeviceError(f"{kind} found no adapter{asked} (see {_API_VARIABLE} and {_ADAPTER_VARIABLE}); {there}")
    best_api = {adapter.info["device"]: adapter.info["backend_type"] for adapter in reversed(found)}
    return [adapter for adapter in found if adapter.info["backend_type"] == best_api[adapter.info["device"]]]


def listed(sources: Sequence[Any]) -> str:
    infos = [getattr(source, "adapter", source).info for source in sources]
    return ", ".join(f"{info['device']!r} on {info['backend_type']}" for info in infos)


class Roster:
    """What the devices of one kind run on, by number: the default adapters, and then whatever was asked for.

    A source is an adapter, or a device of wgpu's that is already open.
    """

    def __init__(self, kind: str, only_api: str | None = None) -> None:
        self._kind, self._only_api = kind, only_api

    @cached_property
    def _sources(self) -> list[Any]:
        return _matching(self._kind, self._only_api)

    def source(self, index: int) -> Any:
        if not self._sources:
            raise DeviceError(f"{self._kind} found no adapter: {_INSTALL}")
        if index >= len(self._sources):
            raise DeviceError(f"there is no {self._kind}:{index}; the adapters are {listed(self._sources)}")
        return self._sources[index]

    def choose(self, api: str | None, name: str | None) -> int:
        if found := _matching(self._kind, self._only_api, api, name):
            return self.number(found[0])
        raise DeviceError(f"{self._kind} found no adapter: {_INSTALL}")

    def number(self, source: Any) -> int:
        if source not in self._sources:
            self._sources.append(source)
        return self._sources.index(source)


@cache
def roster(kind: str, only_api: str | None) -> Roster:
    return Roster(kind, only_api)
