"""Finds devices by name. A backend is imported when one of its devices is first asked for."""

from __future__ import annotations

import copyreg
import itertools
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType

from kernelpy.backends.compiling import compiler_lock
from kernelpy.backends.device import Device
from kernelpy.backends.kinds import KINDS
from kernelpy.errors import DeviceError
from kernelpy.signals import import_whole, signals_held

_opened: dict[tuple[str, int], Device] = {}


def device(name: str | Device = "cpu", *, api: str | None = None, adapter: str | None = None) -> Device:
    """The device with this name, or a `DeviceError` that says what it needs. It adopts a `wgpu.GPUDevice`.

    For `webgpu` and `vulkan`, `api` names a graphics API, and `adapter` is a part of an adapter's name.
    """
    if api is not None or adapter is not None:
        return _chosen(name, api, adapter)
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        if is_of_wgpu(name, "GPUDevice"):
            return _adopted(name)
        raise TypeError(f"a device is a name such as 'cpu' or 'cuda:1', not {name!r}")
    key = _kind_and_index(name)
    if key not in _opened:
        with signals_held(), compiler_lock:
            if key not in _opened:
                _opened[key] = _open(*key)
    return _opened[key]


def is_of_wgpu(x: object, class_name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get("wgpu"), class_name, ()))


def _chosen(kind: object, api: str | None, adapter: str | None) -> Device:
    if not isinstance(kind, str) or kind not in ("webgpu", "vulkan"):
        raise ValueError(f"api= and adapter= choose among the devices of 'webgpu' or 'vulkan', not of {kind!r}")
    if not (isinstance(api, str | None) and isinstance(adapter, str | None)):
        raise TypeError(f"api= and adapter= are names, not {api!r} and {adapter!r}; a number goes in '{kind}:1'")
    with signals_held(), compiler_lock:
        index = _backend(kind).roster().choose(api, adapter)
    return device(f"{kind}:{index}")


def _adopted(foreign: object) -> Device:
    with signals_held(), compiler_lock:
        for opened in _opened.values():
            if getattr(opened, "_device", None) is foreign:
                return opened
        index = _backend("webgpu").roster().number(foreign)
    return device(f"webgpu:{index}")


@lru_cache
def _kind_and_index(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", name)
    kind, index = (match[1], int(match[2] or 0)) if match else ("", 0)
    if kind not in KINDS or (index and not KINDS[kind].is_numbered):
        raise DeviceError(f"there is no device {name!r}; the names are {', '.join(KINDS)}, cuda:1, webgpu:1 and so on")
    return kind, index


def browser() -> Device:
    """What a capture for export compiles for. It has no name that `device` takes, since it runs nothing."""
    target: Device = import_whole("kernelpy.backends.webgpu.browser").BROWSER
    return target


def devices() -> list[Device]:
    """The devices that are available on this machine."""
    return [found for _, found in survey() if isinstance(found, Device)]


def survey() -> Iterator[tuple[str, Device | DeviceError]]:
    """Each device by name, and for each kind that has none, the reason."""
    for kind in KINDS:
        for index in itertools.count() if KINDS[kind].is_numbered else [0]:
            try:
                found = device(f"{kind}:{index}")
            except DeviceError as error:
                if not index:
                    yield kind, error
                break
            yield found.name, found


def _backend(kind: str) -> ModuleType:
    try:
        return import_whole(f"kernelpy.backends.{kind}.device")
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise DeviceError(f"{kind} needs {package}: pip install {package}") from error
    except (ImportError, OSError, RuntimeError) as error:  # as when a native library is missing or damaged
        raise DeviceError(f"{kind} could not load a library that it needs: {error}") from error


def _open(kind: str, index: int) -> Device:
    opened: Device = _backend(kind).open_device(index)
    copyreg.pickle(type(opened), lambda each: (device, (each.name,)))
    return opened
