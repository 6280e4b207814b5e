"""Launch hooks, by which a capture, a trace or a profile takes over the work that one thread sends to devices."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from kernelpy.backends.device import Device, Step, Storage


class CaptureError(RuntimeError):
    """Something that a graph cannot hold was asked for inside `kp.capture`."""


class LaunchHook(ABC):
    target: Device | None = None  # what launches are compiled for, if not their own device
    can_wait = False  # whether it takes launches whose kernels are still being compiled

    @abstractmethod
    def take(self, device: Device, step: Step) -> None:
        """Stands in for `device._perform(step)`."""

    def allocate(self, device: Device, nbytes: int) -> Storage:
        return device._allocate(nbytes)

    def launched(self, dispatcher: Any, call: tuple[Any, ...]) -> None:  # noqa: B027
        """Hears of a bound call of a kernel, once `take` has had its step."""

    def met_host_work(self, what: str, way_out: str) -> None:  # noqa: B027
        """Hears of work that no step describes, such as a read, before it is done."""

    def met_upload(self) -> None:
        self.met_host_work("an upload", "make the array before the capture, and pass only device arrays")

    def give_way(self) -> None:  # noqa: B027
        """Hears that an inner hook is about to hide work from it."""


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
    outer, _this_thread.hook = _making_way(), new
    active.append(new)
    try:
        yield
    finally:
        active.remove(new)
        _this_thread.hook = outer


def call_with_hook(new: LaunchHook | None, function: Callable[..., Any], *args: Any) -> Any:
    """As `using_hook`. Ctrl-C can strike between a `with` block and its generator, but not here."""
    outer = _making_way()
    try:
        _this_thread.hook = new
        active.append(new)
        return function(*args)
    finally:
        _this_thread.hook = outer
        active.remove(new)


def uncaptured(function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls it now and once, outside any capture or profile: for making arrays that are kept, such as tables."""
    return call_with_hook(None, function, *args) if active else function(*args)


def _making_way() -> LaunchHook | None:
    if current := _this_thread.hook:
        current.give_way()
    return _this_thread.hook


def install(hook: LaunchHook) -> None:
    """For a hook that belongs to no block, in a thread that has none. It must `remove` itself to give way."""
    _this_thread.hook = hook
    active.append(hook)


def remove(hook: LaunchHook) -> None:
    if _this_thread.hook is hook:
        _this_thread.hook = None
        active.remove(hook)


def refuse_in_capture(what: str, way_out: str) -> None:
    if active and (current := current_hook()):
        current.met_host_work(what, way_out)


refuse_wait_in_capture = partial(refuse_in_capture, "a wait for the device", "synchronize after the replay")
