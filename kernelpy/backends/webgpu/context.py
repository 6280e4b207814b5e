"""The buffers, the queue and the graphs of a WebGPU device. `device.py` adds its kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import wgpu

from kernelpy.backends.device import Bytes, Launch, Replay, Step, Storage
from kernelpy.backends.gpu.device import ForkGuard, GpuDevice
from kernelpy.backends.gpu.log import LOG_BYTES
from kernelpy.backends.memory_pool import Block, Pool
from kernelpy.backends.stopwatch import Stopwatch
from kernelpy.backends.webgpu import capabilities, failures, sharing, timestamps
from kernelpy.backends.webgpu.batch import Batch
from kernelpy.backends.webgpu.pipeline import Pipeline
from kernelpy.backends.webgpu.windows import Window
from kernelpy.errors import DeviceError
from kernelpy.ir.types import as_dtype

_MAX_BIND_GROUPS = 4096
# wgpu passes each upload through a staging buffer, which it keeps until we wait. If it cannot
# allocate one, the device is lost for good, so an array is refused unless it leaves room for them.
_STAGING_BYTES = 8 << 20
_STAGING_OVERHEAD = 16 << 10
_HEADROOM_BYTES = 3 * _STAGING_BYTES
fork_guard = ForkGuard("webgpu or vulkan")


class WebGpuContext(GpuDevice):
    _has_pointers = False
    _kind = "webgpu"
    _api: str | None = None  # the only graphics API that it runs on, if any
    _wanted_features = capabilities.FEATURES

    def __init__(self, index: int, source: Any) -> None:
        """`source` is an adapter, or a device of wgpu's to adopt with the features and limits that it has."""
        self._features = self._wanted_features & set(source.features)
        is_open = isinstance(source, wgpu.GPUDevice)
        self._device = source if is_open else source.request_device_sync(required_features=sorted(self._features))
        info, limits = self._device.adapter.info, capabilities.limits_of(self._device)
        name = f"{self._kind}:{index}" if index else self._kind
        driver = f"{info['backend_type']}, {info['description']}"
        super().__init__(name, info["device"], driver, limits, fork_guard, is_software=info["adapter_type"] == "CPU")
        self._dialect = capabilities.dialect_of(self._device.adapter, self._features, limits["shared_bytes"])
        self._batch = Batch(self._device, name)
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self._usage = self._pool = Pool(self._create_buffer, limits["buffer_bytes"], on_evict=self._bind_groups.clear)
        self._shared = sharing.SharedBuffers(self._device)
        self._staged_bytes = 0
        self._log = self._create_buffer(LOG_BYTES)[0]

    @property
    def family(self) -> str:
        return "webgpu"

    def supports(self, dtype: object) -> bool:
        return super().supports(dtype) and capabilities.NEEDED_FOR.get(as_dtype(dtype).real, set()) <= self._features

    def _create_buffer(self, nbytes: int) -> Block:
        with failures.translating(self.name, f"allocate {nbytes} bytes"):
            buffer = self._device.create_buffer(size=nbytes, usage=sharing.USAGE)
            try:
                self._device.create_buffer(size=_HEADROOM_BYTES, usage=wgpu.BufferUsage.MAP_WRITE).destroy()
            except wgpu.GPUError:
                buffer.destroy()
                raise
        return buffer, 0

    def _allocate(self, nbytes: int) -> Storage:
        self._require("the array's size in bytes", nbytes, "buffer_bytes")
        with self._lock:
            return self._pool.allocate(nbytes)

    def _idle_in_pool(self) -> int:
        self._pool.collect()
        return self._pool.idle_bytes

    def _trim(self, most_idle: int) -> None:
        with self._lock:
            self._pool.trim(most_idle)
            self._wait()  # wgpu frees a buffer only once it sees that the work on it is done

    def _share(self, storage: Storage) -> Any:
        """Its buffer, which no other array will ever get, with the launches so far submitted."""
        with self._lock:
            if storage.memory not in self._shared:
                self._pool.disown(storage.memory)
                self._shared.add(storage)
                self._bind_groups.clear()
            self._batch.submit()
        return storage.memory

    def _adopt(self, buffer: Any) -> Storage:
        self._require("the buffer's size in bytes", buffer.size, "buffer_bytes")
        with self._lock:
            return self._shared.storage(buffer)

    def _write(self, storage: Storage, data: Bytes) -> None:
        with self._lock, failures.translating(self.name, "write an array"):
            self._batch.submit()
            for start in range(0, len(data), _STAGING_BYTES):
                part = data[start : start + _STAGING_BYTES]
                whole_words = np.pad(part, (0, -len(part) % 4)) if len(part) % 4 else part
                if self._staged_bytes > _STAGING_BYTES:
                    self._wait()
                self._device.queue.write_buffer(storage.memory, start, whole_words)
                self._staged_bytes += len(whole_words) + _STAGING_OVERHEAD

    def _read(self, storage: Storage, start: int, stop: int) -> Bytes:
        with self._lock:
            self._shared.refuse_destroyed([storage.memory])
            if self._unreported:
                self.synchronize()
            self._batch.submit()
            return self._copy_out(storage.memory, start, stop)

    def _copy_out(self, buffer: Any, start: int, stop: int) -> Bytes:
        """Waits for all that was submitted."""
        first, last = start - start % 4, stop + -stop % 4
        with failures.translating(self.name, f"read {last - first} bytes"):
            words = self._device.queue.read_buffer(buffer, first, last - first)
        self._staged_bytes = 0
        return np.frombuffer(words, np.uint8)[start - first : stop - first]

    def _wait(self) -> None:
        self._batch.submit()
        self._read_log(0, 4)

    def _zero(self, storage: Storage) -> None:
        with self._lock:
            self._shared.refuse_destroyed([storage.memory])
            self._clear(storage.memory, 0, storage.memory.size)

    def _clear(self, buffer: Any, offset: int, nbytes: int) -> None:
        with self._lock:
            self._batch.enqueue(lambda encoder: encoder.clear_buffer(buffer, offset, nbytes))
            self._batch.start()

    def _link(self, steps: Sequence[Step]) -> Replay:
        submit = super()._link(steps)
        used = {x.memory for step in steps for x in (step.storages if isinstance(step, Launch) else [step.storage])}

        def replay() -> None:
            with self._lock:
                self._shared.refuse_destroyed(used)
                submit()

        return replay

    def _record(self, work: Callable[[], None]) -> Replay:
        with failures.translating(self.name, "record a graph"):
            return partial(self._batch.replay, self._batch.record(work))

    def _stopwatch(self) -> Stopwatch:
        if timestamps.FEATURE in self._features:
            return timestamps.QueryStopwatch(self.name, self._device, self._batch, lambda: self._lock)
        message = f"{self!r} has no timestamp queries, so it is timed by the host's clock, which includes the waits"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return super()._stopwatch()

    def _finish(self) -> None:
        self._batch.submit()
        if not self._unreported:  # otherwise, reading the log will wait
            self._read_log(0, 4)

    def _read_log(self, start: int, stop: int) -> Bytes:
        return self._copy_out(self._log, start, stop)

    def _clear_log(self, nbytes: int) -> None:
        self._clear(self._log, 0, nbytes)

    def _zero_log_word(self, offset: int) -> None:
        self._clear(self._log, offset, 4)

    def _bind(self, key: tuple[Any, ...], pipeline: Pipeline, windows: Iterable[Window]) -> Any:
        if len(self._bind_groups) == _MAX_BIND_GROUPS:
            self._bind_groups.clear()
        windows = list(windows)
        if not any(window.buffer in self._shared for window in windows):
            with failures.translating(self.name, "bind a kernel's arrays"):
                return self._bind_groups.setdefault(key, pipeline.bind(windows))
        # It is made for each launch, which finds a buffer that was destroyed. Submitting one would abort the process.
        try:
            self._batch.urgent.add(bind_group := pipeline.bind(windows))
        except wgpu.GPUError as error:
            raise DeviceError(f"{self} cannot use a shared buffer: {failures.one_line(error)}") from None
        return bind_group
