"""Lists kernelpy's versions, its devices and its cache, and says what each missing device needs."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress

import kernelpy as kp
from kernelpy.backends import cache
from kernelpy.ir.types import ALL_DTYPES
from kernelpy.runtime.devices import survey

_LIBRARIES = ("numpy", "ml_dtypes", "llvmlite", "wgpu", "cupy-cuda12x", "cupy-cuda13x", "cupy", "hypothesis")


def _versions() -> Iterator[str]:
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            yield f"{library} {importlib.metadata.version(library)}"


def _describe_device(device: kp.Device | kp.DeviceError) -> list[str]:
    if isinstance(device, kp.DeviceError):
        return [f"missing: {device}"]
    return [
        device.info["adapter"] + " (software)" * device.is_software,
        f"driver: {device.info['driver']}",
        f"dtypes: {' '.join(str(dtype) for dtype in ALL_DTYPES if device.supports(dtype))}",
    ]


def _size(entries: list[cache.Entry]) -> str:
    megabytes = sum(entry.nbytes for entry in entries) / 2**20
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {megabytes:.1f} MiB"


def _describe_cache() -> list[str]:
    try:
        capacity = cache.capacity()
    except ValueError as error:
        return [cache.directory(), str(error)]
    lines = [cache.directory(), f"{_size(cache.entries())} of at most {capacity >> 20:,} MiB"]
    return [*lines, f"not used: {reason}"] if (reason := cache.objection()) else lines


def _clear_cache() -> None:
    before = cache.entries()
    cache.clear()
    if stuck := list(set(before) & set(cache.entries())):
        sys.exit(f"could not remove {_size(stuck)}, from {cache.directory()}")
    print(f"removed {_size(before)}, from {cache.directory()}")


def _show(title: str, lines: list[str]) -> None:
    print(f"{title:<11}" + f"\n{'':<11}".join(lines), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kernelpy", description=__doc__)
    parser.add_argument("--clear-cache", action="store_true", help="remove the compiled kernels that are kept on disk")
    if parser.parse_args().clear_cache:
        return _clear_cache()
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    _show("kernelpy", [kp.__version__, python, ", ".join(_versions())])
    for name, device in survey():
        _show(name, _describe_device(device))
    _show("cache", _describe_cache())


if __name__ == "__main__":
    main()
