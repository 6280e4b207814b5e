"""The settings of one thread, and the blocks that change them."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import kernelpy as kp

if TYPE_CHECKING:
    from tensor._core.recording import Recording

DeviceLike = str | kp.Device


class _Modes(threading.local):
    def __init__(self) -> None:
        self.tracks_gradients = True
        self.fuses = os.environ.get("KERNELPY_FUSION") != "0"
        self.device: DeviceLike = "cpu"
        self.recording: Recording | None = None


modes = _Modes()


@contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    before = getattr(modes, name)
    setattr(modes, name, value)
    try:
        yield
    finally:
        setattr(modes, name, before)


def no_grad() -> Any:
    """A block, or a decorator, within which results do not require gradients."""
    return setting("tracks_gradients", False)


def enable_grad() -> Any:
    """Undoes `no_grad` within a block."""
    return setting("tracks_gradients", True)


def is_grad_enabled() -> bool:
    """Whether ops are taped, as they are outside `no_grad`."""
    return modes.tracks_gradients


def fusion(enabled: bool) -> Any:
    """A block within which ops are fused, or else each is launched as it is called."""
    return setting("fuses", bool(enabled))


def default_device(device: DeviceLike) -> Any:
    """A block within which new tensors and modules are made on this device, unless they name another."""
    return setting("device", kp.device(device))


def chosen_device(device: DeviceLike | None) -> kp.Device:
    return kp.device(modes.device if device is None else device)
