"""`kp.profile`: the time and the bandwidth of each kernel in a block."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from kernelpy.backends.device import Device, Launch, Step
from kernelpy.backends.hooks import LaunchHook, refuse_in_capture, using_hook
from kernelpy.runtime.tuning.timing import duration


class Event(NamedTuple):
    """One launch, or one `kp.zeros`."""

    name: str
    device: Device
    start: float  # in seconds after the profile began
    seconds: float
    nbytes: int  # of the arrays that it reads, plus those that it writes


class Profile:
    """Its `events` are there once the block has ended. `str` gives a table."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.clocks: dict[Device, str] = {}

    def __str__(self) -> str:
        kernels: dict[tuple[str, Device], list[Event]] = {}
        for event in self.events:
            kernels.setdefault((event.name, event.device), []).append(event)
        rows = [("kernel", "device", "calls", "total", "each", "GB/s")]
        for events in sorted(kernels.values(), key=_seconds, reverse=True):
            times = duration(_seconds(events)), duration(_seconds(events) / len(events))
            rows.append((events[0].name, events[0].device.name, str(len(events)), *times, f"{_rate(events):.2f}"))
        width = max(len(row[0]) for row in rows)
        lines = ["{:<{width}}  {:<9}{:>7}{:>12}{:>12}{:>10}".format(*row, width=width) for row in rows]
        return "\n".join([*lines, *(f"{device} was timed by {clock}." for device, clock in self.clocks.items())])

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the events in Chrome's trace format, with a track for each device."""
        tracks = {device: number for number, device in enumerate(self.clocks, 1)}
        records: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": device.name}}
            for device, track in tracks.items()
        ]
        for event in self.events:
            place = {"pid": 1, "tid": tracks[event.device], "ts": event.start * 1e6, "dur": event.seconds * 1e6}
            traffic = {"bytes": event.nbytes, "GB/s": _rate([event])}
            records.append({"ph": "X", "name": event.name, **place, "args": traffic})
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": records}, file)


def _seconds(events: Sequence[Event]) -> float:
    return sum(event.seconds for event in events)


def _rate(events: Sequence[Event]) -> float:
    """In GB/s, or 0 if the clock was too coarse to see them."""
    seconds = _seconds(events)
    return sum(event.nbytes for event in events) / seconds / 1e9 if seconds > 0 else 0.0


class _Track:
    """The work of one device. It keeps no step, since a step keeps its arrays."""

    def __init__(self, device: Device, origin: float) -> None:
        self.device = device
        self.stopwatch = device._stopwatch()
        self._start = time.perf_counter() - origin
        self._labels: list[tuple[str, int]] = []

    def time(self, step: Step) -> None:
        self._labels.append((step.name, step.nbytes))
        with self.stopwatch.lap():
            self.device._perform(step)

    def events(self) -> Iterator[Event]:
        self.device.synchronize()
        for (name, nbytes), lap in zip(self._labels, self.stopwatch.laps(), strict=True):
            yield Event(name, self.device, self._start + lap.start, lap.seconds, nbytes)


class _Timer(LaunchHook):
    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self.tracks: dict[Device, _Track] = {}

    def take(self, device: Device, step: Step) -> None:
        if isinstance(step, Launch):
            device._prepare(step)
        if device not in self.tracks:
            self.tracks[device] = _Track(device, self._origin)
        self.tracks[device].time(step)


@contextmanager
def profile(trace: str | os.PathLike[str] | None = None, *, quiet: bool = False) -> Iterator[Profile]:
    """Times this thread's launches on every device. Then it prints a table, and writes a Chrome trace to `trace`."""
    refuse_in_capture("kp.profile", "profile the graph's replay afterwards")
    result, timer = Profile(), _Timer()
    with using_hook(timer):
        yield result
    events = [event for track in timer.tracks.values() for event in track.events()]
    result.events = sorted(events, key=lambda event: event.start)
    result.clocks = {device: track.stopwatch.clock for device, track in timer.tracks.items()}
    if not quiet:
        print(result)
    if trace is not None:
        result.write_trace(trace)
