"""Launch hooks, by which a capture or a profile takes over the work that one thread sends to devices."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kernelpy.backends.device import Device, Step, Storage


class CaptureError(RuntimeError):
    """Something that a graph cannot hold was asked for inside `kp.capture`."""


class LaunchHook(ABC):
    only_records = False
    target: Device | None = None  # what launches are compiled for, if not their own device

    @abstractmethod
    def take(self, device: Device, step: Step) -> None:
        """Stands in for `device._perform(step)`."""

    def allocate(self, device: Device, nbytes: int) -> Storage:
        return device._allocate(nbytes)


class _ThisThread(threading.local):
    hook: LaunchHook | None = None


_this_thread = _ThisThread()
active: list[LaunchHook | None] = []  # those of all threads: testing this is all that an ordinary launch pays


def current_hook() -> LaunchHook | None:
    return _this_thread.hook


def export_target() -> Device | None:
    """In a capture for export, the device whose limits launches must fit, wherever their arrays are. Otherwise None."""
    return current.target if active and (current := _this_thread.hook) else None


@contextmanager
def using_hook(new: LaunchHook | None) -> Iterator[None]:
    """The innermost hook takes all the work, and None hides it from the outer ones."""
    outer, _this_thread.hook = _this_thread.hook, new
    active.append(new)
    try:
        yield
    finally:
        active.remove(new)
        _this_thread.hook = outer


def refuse_in_capture(what: str, way_out: str) -> None:
    if active and (current := current_hook()) and current.only_records:
        raise CaptureError(f"a capture cannot record {what}; {way_out}")


refuse_wait_in_capture = partial(refuse_in_capture, "a wait for the device", "synchronize after the replay")
