"""Turns wgpu's errors, such as those of a device that has been lost, into ours."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import wgpu

from kernelpy.errors import DeviceError

ERRORS = wgpu.GPUError, RuntimeError  # it raises the second if the device is lost while we wait for it


def one_line(error: Exception) -> str:
    return re.sub(r"\s+", " ", str(error)).strip()


def is_loss(error: Exception) -> bool:
    return "device is lost" in one_line(error).lower()


def translated(device: str, action: str, error: Exception) -> Exception:
    text = one_line(error)
    if "memory" in text.lower():
        return MemoryError(f"cannot {action} on {device}: {text}")
    if is_loss(error):
        return DeviceError(f"{device} has been lost, with its arrays; restart the process to use it again ({text})")
    return DeviceError(f"{device} failed to {action}: {text}")


@contextmanager
def translating(device: str, action: str) -> Iterator[None]:
    try:
        yield
    except ERRORS as error:
        if not isinstance(error, wgpu.GPUError) and type(error) is not RuntimeError:  # ours are RuntimeErrors too
            raise
        raise translated(device, action, error) from error
