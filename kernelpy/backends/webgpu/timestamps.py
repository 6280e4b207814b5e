"""Times work by the adapter's own clock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import lib

from kernelpy.backends.stopwatch import Stopwatch
from kernelpy.backends.webgpu import failures
from kernelpy.backends.webgpu.batch import Batch

FEATURE = "timestamp-query"
_QUERIES_PER_SET = 512
_QUERY_BYTES = 8
_DOES_NOTHING = "@compute @workgroup_size(1) fn main() {}"


class QueryStopwatch(Stopwatch):
    clock = "WebGPU timestamp queries"

    def __init__(
        self, name: str, device: Any, batch: Batch, lock: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._device = device
        self._translating = partial(failures.translating, name, "time its work")
        self._batch = batch
        self._lock = lock
        self._query_sets: list[Any] = []
        self._count = 0

    @contextmanager
    def lap(self) -> Iterator[None]:
        with self._lock(), self._translating():
            self._batch.submit()
            self._batch.is_held = True  # a second submission would add the host's time to the lap
            self._stamp()
        try:
            yield
        finally:
            with self._lock(), self._translating():
                self._stamp()
                self._batch.submit()

    def _stamp(self) -> None:
        index = self._count % _QUERIES_PER_SET
        if not index:
            self._query_sets.append(self._device.create_query_set(type="timestamp", count=_QUERIES_PER_SET))
        writes = {"query_set": self._query_sets[-1], "end_of_pass_write_index": index}
        is_metal = self._device.adapter.info["backend_type"] == "Metal"
        self._batch.enqueue(partial(_encode_stamp, writes, _idle_pipeline(self._device) if is_metal else None))
        self._count += 1

    def _readings(self) -> list[float]:
        if not self._count:
            return []
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        with self._lock(), self._translating():
            results = self._device.create_buffer(size=_QUERY_BYTES * self._count, usage=usage)
            encoder, queue = self._device.create_command_encoder(), self._device.queue
            for first, query_set in zip(range(0, self._count, _QUERIES_PER_SET), self._query_sets, strict=True):
                written = min(_QUERIES_PER_SET, self._count - first)  # a driver would wait for ever for the others
                encoder.resolve_query_set(query_set, 0, written, results, _QUERY_BYTES * first)
            queue.submit([encoder.finish()])
            ticks = np.frombuffer(queue.read_buffer(results), np.int64)
            tick_seconds = lib.wgpuQueueGetTimestampPeriod(queue._internal) / 1e9
        return [tick * tick_seconds for tick in (ticks - ticks[0]).tolist()]


def _encode_stamp(writes: dict[str, Any], idle_pipeline: Any, encoder: Any) -> None:
    compute = encoder.begin_compute_pass(timestamp_writes=writes)
    if idle_pipeline:  # Metal stamps a pass that has no dispatch with 0
        compute.set_pipeline(idle_pipeline)
        compute.dispatch_workgroups(1)
    compute.end()


@cache
def _idle_pipeline(device: Any) -> Any:
    module = device.create_shader_module(code=_DOES_NOTHING)
    return device.create_compute_pipeline(layout="auto", compute={"module": module, "entry_point": "main"})
