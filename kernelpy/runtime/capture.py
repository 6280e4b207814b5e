"""`kp.capture`: records launches once, to run them many times for less."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.backends import watching
from kernelpy.backends.device import Device, Launch, Replay, Step
from kernelpy.backends.watching import CaptureError, Watcher, refuse_in_capture, watched_by
from kernelpy.runtime import devices


class Graph:
    """The launches of a `kp.capture` block. It keeps their arrays and kernels alive."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches = 0  # in each replay
        self._steps: list[Step] = []
        self._replay: Replay = _unfinished

    def replay(self) -> None:
        """Runs the launches on what their arrays hold now. On a GPU it returns before they have run."""
        if watching.anywhere and (watcher := watching.watcher()) and self._replay is not _unfinished:
            refuse_in_capture("the replay of a graph", "make its launches again instead")
            for step in self._steps:
                watcher.take(self.device, step)
        else:
            self._replay()
            self.device.launches += self.launches

    def __repr__(self) -> str:
        return f"<graph of {self.launches} launches on {self.device}>"

    def _finish(self, steps: list[Step]) -> None:
        self._replay = self.device._link(steps) if steps else lambda: None
        self._steps, self.launches = steps, sum(isinstance(step, Launch) for step in steps)


def _unfinished() -> None:
    raise CaptureError("this graph cannot be replayed, because its capture is still open or ended with an error")


class _Recorder(Watcher):
    only_records = True

    def __init__(self, device: Device) -> None:
        self._device = device
        self.steps: list[Step] = []

    def take(self, device: Device, step: Step) -> None:
        if device is not self._device:
            raise CaptureError(f"a capture on {self._device} cannot record {step.name} on {device}; use one device")
        self.steps.append(step)


@contextmanager
def capture(device: str | Device = "cpu") -> Iterator[Graph]:
    """Records this thread's launches on device arrays, and its `kp.zeros`, without running them."""
    refuse_in_capture("another capture", "end the first before starting the second")
    graph = Graph(devices.device(device))
    recorder = _Recorder(graph.device)
    with watched_by(recorder):
        yield graph
    graph._finish(recorder.steps)
