"""What is recorded on CUDA streams: graphs, and the events that time work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import cupy
from cupy.cuda import runtime

from kernelpy.backends.stopwatch import Stopwatch


def record_graph(index: int, work: Callable[[], None]) -> int:
    """An executable graph of what `work` sends to the current stream of this device, which must be current."""
    # The default stream cannot be captured, and its users would disturb a stream that waits for it.
    previous, private = cupy.cuda.get_current_stream(index), cupy.cuda.Stream(non_blocking=True)
    with ExitStack() as cleanup:
        private.use()  # leaving a `with` block would undo the caller's own `use`
        cleanup.callback(previous.use)
        runtime.streamBeginCapture(private.ptr, runtime.streamCaptureModeRelaxed)
        try:
            work()
        finally:
            graph = runtime.streamEndCapture(private.ptr)
            cleanup.callback(runtime.graphDestroy, graph)
        return int(runtime.graphInstantiate(graph))


class EventStopwatch(Stopwatch):
    clock = "CUDA events"

    def __init__(self, current: Callable[[], AbstractContextManager[int]]) -> None:
        """`current` makes the device current, and gives its stream."""
        self._current = current
        self._events: list[Any] = []

    @contextmanager
    def lap(self) -> Iterator[None]:
        with self._current() as stream:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            runtime.eventRecord(start.ptr, stream)
        try:
            yield
        finally:
            with self._current() as stream:
                runtime.eventRecord(end.ptr, stream)
            self._events += start, end

    def _readings(self) -> list[float]:
        # The driver answers in f32, which is precise only between neighbours.
        with self._current():
            gaps = [runtime.eventElapsedTime(a.ptr, b.ptr) / 1e3 for a, b in itertools.pairwise(self._events)]
        return [*itertools.accumulate(gaps, initial=0.0)] if gaps else []
