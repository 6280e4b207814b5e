"""Lets a capture or a profile take over the work that one thread sends to devices."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelpy.backends.device import Device, Step, Storage


class CaptureError(RuntimeError):
    """Something that a graph cannot hold was asked for inside `kp.capture`."""


class Watcher(ABC):
    only_records = False
    target: Device | None = None  # what launches are compiled for, if not their own device

    @abstractmethod
    def take(self, device: Device, step: Step) -> None:
        """Stands in for `device._perform(step)`."""

    def allocate(self, device: Device, nbytes: int) -> Storage:
        return device._allocate(nbytes)


class _ThisThread(threading.local):
    watcher: Watcher | None = None


_this_thread = _ThisThread()
anywhere: list[Watcher | None] = []  # those of all threads: testing this is all that an ordinary launch pays


def watcher() -> Watcher | None:
    return _this_thread.watcher


def export_target() -> Device | None:
    """In a capture for export, the device whose limits launches must fit, wherever their arrays are. Otherwise None."""
    return current.target if anywhere and (current := _this_thread.watcher) else None


@contextmanager
def watched_by(new: Watcher | None) -> Iterator[None]:
    """The innermost watcher takes all the work, and None hides it from the outer ones."""
    outer, _this_thread.watcher = _this_thread.watcher, new
    anywhere.append(new)
    try:
        yield
    finally:
        anywhere.remove(new)
        _this_thread.watcher = outer


def refuse_in_capture(what: str, way_out: str) -> None:
    if anywhere and (current := watcher()) and current.only_records:
        raise CaptureError(f"a capture cannot record {what}; {way_out}")
