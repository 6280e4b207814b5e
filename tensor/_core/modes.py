"""The settings of one thread, and the blocks that change them."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import kernelpy as kp
from tensor._core.recording import Recording

DeviceLike = str | kp.Device

DEFAULT_DEVICE = "cpu"


class _Modes(threading.local):
    def __init__(self) -> None:
        self.tracks_gradients = True
        self.fuses = os.environ.get("KERNELPY_FUSION") != "0"
        self.device: DeviceLike = DEFAULT_DEVICE
        self.recording: Recording | None = None


modes = _Modes()


class Setting:
    """A block, or a decorator, within which a mode has this value."""

    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value
        self._before: list[object] = []  # one for each block that it is in

    def __enter__(self) -> None:
        self._before.append(getattr(modes, self._name))
        setattr(modes, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(modes, self._name, self._before.pop())

    def __call__(self, f: Callable[..., Any]) -> Any:
        def call(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
            with Setting(self._name, self._value):
                return function(*args, **keywords)

        def generate(*args: Any, **keywords: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, and not between its items."""
            generator = f(*args, **keywords)
            resume, given = generator.send, None
            while True:
                try:
                    item = call(resume, given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:
                    resume, given = generator.throw, error

        if inspect.isgeneratorfunction(f):
            return functools.wraps(f)(generate)
        return functools.wraps(f)(lambda *args, **keywords: call(f, *args, **keywords))


def no_grad() -> Any:
    """A block, or a decorator, within which results do not require gradients."""
    return Setting("tracks_gradients", False)


def enable_grad() -> Any:
    """Undoes `no_grad` within a block."""
    return Setting("tracks_gradients", True)


def is_grad_enabled() -> bool:
    """Whether ops are taped, as they are outside `no_grad`."""
    return modes.tracks_gradients


def fusion(enabled: bool) -> Any:
    """A block within which ops are fused, or else each is launched as it is called."""
    return Setting("fuses", bool(enabled))


def default_device(device: DeviceLike) -> Any:
    """A block within which new tensors and modules are made on this device, unless they name another."""
    return Setting("device", kp.device(device))


def chosen_device(device: DeviceLike | None) -> kp.Device:
    return kp.device(modes.device if device is None else device)


@contextmanager
def unrecorded() -> Iterator[None]:
    """A block that runs now and once, even under `T.jit`: for making state that later steps update in place."""
    with nullcontext() if modes.recording is None else modes.recording.graph.paused(), Setting("recording", None):
        yield


def refuse_under_jit(action: str, way_out: str) -> None:
    if modes.recording is not None:
        raise kp.CaptureError(f"T.jit cannot record {action}, since a replay runs no Python; {way_out}")
