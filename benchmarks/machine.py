"""What this machine has: its processor, its devices and the peers' libraries."""

import importlib
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import kernelpy as kp

_LIBRARIES = ("kernelpy", "numpy", "scipy", "numba", "torch", "triton", "cupy", "wgpu", "transformers", "warp")


class UnavailableError(Exception):
    """A row needs a device or a peer that this machine lacks."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_device(name: str) -> kp.Device:
    try:
        return kp.device(name)
    except kp.DeviceError as error:
        raise UnavailableError(str(error).splitlines()[0]) from None


def require_module(name: str) -> ModuleType:
    """Imports a peer, or a module of kernels that needs one."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in _LIBRARIES:
            raise
        raise UnavailableError(f"{error.name} is not installed") from None


def describe(device_names: set[str]) -> str:
    """The hardware, and the version of each library that has been used."""
    lines = [f"host: {_processor()}, {cores()} cores, {platform.system()} {platform.machine()}"]
    for name in sorted(device_names):
        with suppress(Exception):  # its rows have already said why it did not open
            device = require_device(name)
            lines.append(
                f"{name}: {device.info['adapter']}{' (software)' * device.is_software}, {device.info['driver']}"
            )
    versions = [f"{name} {sys.modules[name].__version__}" for name in _LIBRARIES if name in sys.modules]
    return "\n".join([*lines, ", ".join([f"Python {platform.python_version()}", *versions])])


def _processor() -> str:
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.processor() or "unknown processor"
