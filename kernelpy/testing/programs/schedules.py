"""Repeats a launch by every schedule that its device could have chosen for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from kernelpy.backends.device import Device, Executable, Launch, Step
from kernelpy.backends.hooks import LaunchHook, call_with_hook

T = TypeVar("T")


def by_every_schedule(run: Callable[[], T]) -> Iterator[T]:
    """`run` must launch with the same sizes each time. The first result is that of the device's own choice."""
    hook = _NextSchedule()
    yield call_with_hook(hook, run)
    while any(hook.untried.values()):
        yield call_with_hook(hook, run)


class _NextSchedule(LaunchHook):
    def __init__(self) -> None:
        self.untried: dict[Executable, list[Callable[[bytes], None]]] = {}

    def take(self, device: Device, step: Step) -> None:
        if isinstance(step, Launch):
            if others := self.untried.get(step.run):
                return others.pop(0)(step.block)
            if others is None:
                self.untried[step.run] = list(device._every_schedule(step))
        device._perform(step)
