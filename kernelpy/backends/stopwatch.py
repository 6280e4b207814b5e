"""Times stretches of a device's work."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple


class Lap(NamedTuple):
    start: float  # in seconds after the start of the first lap
    seconds: float


class Stopwatch(ABC):
    clock: str  # what it reads, for people

    @abstractmethod
    def lap(self) -> AbstractContextManager[None]:
        """Times the work that is sent to the device inside the block."""

    @abstractmethod
    def _readings(self) -> list[float]:
        """The clock in seconds, at the start and at the end of each lap."""

    def laps(self) -> list[Lap]:
        """Call this once the device has finished."""
        readings = self._readings()
        return [Lap(start - readings[0], end - start) for start, end in zip(readings[::2], readings[1::2], strict=True)]


class HostStopwatch(Stopwatch):
    """Waits for the device at both ends of a lap."""

    clock = "the host's clock"

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._times: list[float] = []

    @contextmanager
    def lap(self) -> Iterator[None]:
        self._wait()
        start = time.perf_counter()
        try:
            yield
            self._wait()
        finally:
            self._times += start, time.perf_counter()

    def _readings(self) -> list[float]:
        return self._times
