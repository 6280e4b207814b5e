"""Finds devices by name. A backend is imported when one of its devices is first asked for."""

from __future__ import annotations

import copyreg
import importlib
import itertools
import re
from collections.abc import Iterator
from functools import lru_cache

from kernelpy.backends.device import Device
from kernelpy.backends.lock import exclusively
from kernelpy.errors import DeviceError

_KINDS = ("cpu", "cuda", "webgpu", "vulkan", "reference")
_NUMBERED = ("cuda", "webgpu", "vulkan")
_opened: dict[tuple[str, int], Device] = {}


def device(name: str | Device = "cpu") -> Device:
    """The device with this name, or a `DeviceError` that says what it needs."""
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f"a device is a name such as 'cpu' or 'cuda:1', not {name!r}")
    key = _kind_and_index(name)
    if key not in _opened:
        with exclusively():
            if key not in _opened:
                _opened[key] = _open(*key)
    return _opened[key]


@lru_cache
def _kind_and_index(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", name)
    kind, index = (match[1], int(match[2] or 0)) if match else ("", 0)
    if kind not in (_NUMBERED if index else _KINDS):
        raise DeviceError(f"there is no device {name!r}; the names are {', '.join(_KINDS)}, cuda:1, webgpu:1 and so on")
    return kind, index


def devices() -> list[Device]:
    """The devices that are available on this machine."""
    return [found for _, found in survey() if isinstance(found, Device)]


def survey() -> Iterator[tuple[str, Device | DeviceError]]:
    """Each device by name, and for each kind that has none, the reason."""
    for kind in _KINDS:
        for index in itertools.count() if kind in _NUMBERED else [0]:
            try:
                found = device(f"{kind}:{index}")
            except DeviceError as error:
                if not index:
                    yield kind, error
                break
            yield found.name, found


def _open(kind: str, index: int) -> Device:
    try:
        backend = importlib.import_module(f"kernelpy.backends.{kind}.device")
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise DeviceError(f"{kind} needs {package}: pip install {package}") from error
    opened: Device = backend.open_device(index)
    copyreg.pickle(type(opened), lambda each: (device, (each.name,)))
    return opened
