"""Has a small launch run by the schedules that its device would choose for other sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from kernelpy.backends.device import Device, Executable, Launch, Step
from kernelpy.backends.hooks import LaunchHook, call_with_hook
from kernelpy.passes.sizes import resident_threads

T = TypeVar("T")


@contextmanager
def on_a_tiny_gpu() -> Iterator[None]:
    """Within it, kernels are compiled for a GPU that any launch fills, and whose workgroups must take turns."""
    token = resident_threads.set(0)
    try:
        yield
    finally:
        resident_threads.reset(token)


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
