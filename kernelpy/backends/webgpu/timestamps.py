"""Times work by the adapter's own clock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import lib

from kernelpy.backends.stopwatch import Stopwatch
from kernelpy.backends.webgpu.batch import Batch

FEATURE = "timestamp-query"
_QUERIES_PER_SET = 512
_QUERY_BYTES = 8


class QueryStopwatch(Stopwatch):
    clock = "WebGPU timestamp queries"

    def __init__(self, device: Any, batch: Batch, lock: Callable[[], AbstractContextManager[object]]) -> None:
        self._device = device
        self._batch = batch
        self._lock = lock
        self._query_sets: list[Any] = []
        self._count = 0

    @contextmanager
    def lap(self) -> Iterator[None]:
        with self._lock():
            self._batch.submit()
            self._batch.is_held = True  # a second submission would add the host's time to the lap
            self._stamp()
        try:
            yield
        finally:
            with self._lock():
                self._stamp()
                self._batch.submit()

    def _stamp(self) -> None:
        index = self._count % _QUERIES_PER_SET
        if not index:
            self._query_sets.append(self._device.create_query_set(type="timestamp", count=_QUERIES_PER_SET))
        writes = {"query_set": self._query_sets[-1], "end_of_pass_write_index": index}
        self._batch.enqueue(lambda encoder: encoder.begin_compute_pass(timestamp_writes=writes).end())
        self._count += 1

    def _readings(self) -> list[float]:
        if not self._count:
            return []
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        with self._lock():
            results = self._device.create_buffer(size=_QUERY_BYTES * self._count, usage=usage)
            encoder, queue = self._device.create_command_encoder(), self._device.queue
            for first, query_set in zip(range(0, self._count, _QUERIES_PER_SET), self._query_sets, strict=True):
                written = min(_QUERIES_PER_SET, self._count - first)  # a driver would wait for ever for the others
                encoder.resolve_query_set(query_set, 0, written, results, _QUERY_BYTES * first)
            queue.submit([encoder.finish()])
            ticks = np.frombuffer(queue.read_buffer(results), np.int64)
            tick_seconds = lib.wgpuQueueGetTimestampPeriod(queue._internal) / 1e9
        return [tick * tick_seconds for tick in (ticks - ticks[0]).tolist()]
