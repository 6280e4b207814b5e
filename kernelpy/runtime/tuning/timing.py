"""`kp.benchmark`: how long a function's launches take, by the device's own clock."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelpy.backends.device import Device, Step
from kernelpy.backends.hooks import LaunchHook, refuse_in_capture, using_hook
from kernelpy.runtime import devices

_SAMPLE_SECONDS = 0.005  # long enough to hide the cost of reading a clock
_MIN_SAMPLES, _MAX_SAMPLES = 3, 1000


@dataclass(frozen=True, repr=False)
class Timing:
    """Seconds for one call."""

    samples: tuple[float, ...]
    device: Device
    clock: str

    @property
    def median(self) -> float:
        return float(np.median(self.samples))

    @property
    def best(self) -> float:
        return min(self.samples)

    def __repr__(self) -> str:
        spread = f"median of {len(self.samples)}, best {duration(self.best)}"
        return f"{duration(self.median)} on {self.device} ({spread}; by {self.clock})"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def benchmark(
    function: Callable[[], object],
    device: str | Device | None = None,
    *,
    seconds: float = 0.2,
    setup: Callable[[], object] | None = None,
) -> Timing:
    """Calls `function` for about this many seconds, after a first call that compiles its kernels.

    `device` is needed only if it launches on none, or on several. `setup` runs before each call, and is not timed.
    """
    refuse_in_capture("kp.benchmark", "time the graph's replay afterwards")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and not negative, but is {seconds}")
    prepare, finder = setup or (lambda: None), _DeviceFinder()
    with using_hook(None):
        prepare()
        with using_hook(finder):
            function()
    where = finder.only_device() if device is None else devices.device(device)
    stopwatch = where._stopwatch()

    def take_samples(count: int, calls: int) -> float:
        """Returns the host's time for each."""
        where.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            prepare()
            with stopwatch.lap():
                for _ in range(calls):
                    function()
        where.synchronize()
        return (time.perf_counter() - start) / count

    with using_hook(None):
        calls, each, trials = 1, take_samples(1, 1), 1
        while setup is None and each < min(_SAMPLE_SECONDS, seconds) / 2:
            calls *= math.ceil(_SAMPLE_SECONDS / max(each, _SAMPLE_SECONDS / 100))
            each, trials = take_samples(1, calls), trials + 1
        take_samples(min(max(_MIN_SAMPLES, int(seconds / each)), _MAX_SAMPLES), calls)
    return Timing(tuple(lap.seconds / calls for lap in stopwatch.laps()[trials:]), where, stopwatch.clock)


class _DeviceFinder(LaunchHook):
    """Notes where work goes."""

    def __init__(self) -> None:
        self._devices: set[Device] = set()

    def take(self, device: Device, step: Step) -> None:
        self._devices.add(device)
        device._perform(step)

    def only_device(self) -> Device:
        if len(self._devices) != 1:
            names = " and ".join(sorted(map(str, self._devices))) or "no device"
            raise ValueError(f"the function launches on {names}; say which clock to read with device=")
        return next(iter(self._devices))
