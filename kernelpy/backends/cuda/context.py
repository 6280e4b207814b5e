"""The memory, the streams and the graphs of a CUDA device. `device.py` adds its kernels."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.compiler import Compiler
from kernelpy.backends.cuda.streams import EventStopwatch, record_graph
from kernelpy.backends.cuda.tensor_cores.instructions import instructions_of
from kernelpy.backends.device import Bytes, Executable, Replay, Storage
from kernelpy.backends.gpu.device import ForkGuard, GpuDevice
from kernelpy.backends.gpu.log import LAYOUT, LOG_BYTES
from kernelpy.backends.hooks import CaptureError
from kernelpy.backends.stopwatch import Stopwatch
from kernelpy.errors import DeviceError

_LOCAL_BYTES = 32 << 10  # the driver reserves this much for every thread that the GPU can hold
_MAX_DROPPED_GRAPHS = 64
_DEFAULT_STREAM, _NO_WAIT = 1, -1  # as DLPack numbers streams
fork_guard = ForkGuard("cuda")


class CudaContext(GpuDevice):
    """Launches go on CuPy's current stream, and memory comes from CuPy's pool."""

    def __init__(self, index: int) -> None:
        properties = runtime.getDeviceProperties(index)
        version = runtime.driverGetVersion()
        limits = {
            "workgroup_threads": properties["maxThreadsPerBlock"],
            "workgroups": properties["maxGridSize"][0],
            "shared_bytes": properties["sharedMemPerBlockOptin"],
            "local_bytes": _LOCAL_BYTES,
            "memory_bytes": properties["totalGlobalMem"],
        }
        name, adapter = f"cuda:{index}" if index else "cuda", properties["name"].decode()
        self._compiler = Compiler(adapter, 10 * properties["major"] + properties["minor"])
        self._architecture = Architecture(self._compiler.architecture, limits["shared_bytes"])
        description = f"CUDA {version // 1000}.{version % 1000 // 10}, {self._compiler.version}"
        super().__init__(name, adapter, description, limits, fork_guard, is_software=False)
        self.capabilities = replace(
            self.capabilities,
            cores=properties["multiProcessorCount"],
            adds_doubles=True,
            matrix_dtypes=frozenset(row.a for row in instructions_of(self._architecture)),
            accumulator_bytes=(128 if self._architecture.is_hopper else 64) << 10,
            forward_progress=True,
        )
        self._index, self._capacity = index, limits["memory_bytes"]
        self._external_stream = 0  # while the lock is held for a launch on another library's stream
        self._captured: set[Executable] = set()  # in graphs of another library, whose end we cannot see
        self._dropped_modules: list[int] = []
        self._dropped_graphs: list[int] = []
        self._most_threads_along_axes = tuple(properties["maxThreadsDim"])
        self._most_groups_along_axes = tuple(properties["maxGridSize"])
        with cupy.cuda.Device(index):
            runtime.free(0)  # creates the context
            self._context = driver.ctxGetCurrent()
            self._event = cupy.cuda.Event(disable_timing=True)
            log = cupy.cuda.alloc(LOG_BYTES)
        self._log = Storage(log, log.ptr, LOG_BYTES)
        self._clear_log(LOG_BYTES)

    @contextmanager
    def _current(self) -> Iterator[int]:
        """Makes this device current in this thread, and gives its current stream."""
        with self._lock:
            previous = driver.ctxGetCurrent()
            driver.ctxSetCurrent(self._context)
            try:
                yield self._external_stream or cupy.cuda.get_current_stream(self._index).ptr
            except (driver.CUDADriverError, runtime.CUDARuntimeError) as error:
                raise self._translated(error) from error
            finally:
                driver.ctxSetCurrent(previous or self._context)

    def _allocate(self, nbytes: int) -> Storage:
        if nbytes > self._capacity:
            raise MemoryError(f"cannot allocate {nbytes} bytes on {self}, which has {self._capacity}")
        try:
            with self._lock:
                if driver.ctxGetCurrent() != self._context:
                    with self._current():
                        return self._allocate(nbytes)
                spare = None if self._usage.limit is None else self._usage.spare(nbytes)
                memory = cupy.cuda.alloc(nbytes)
                if spare is not None:
                    self._trim(spare)
        except (driver.CUDADriverError, runtime.CUDARuntimeError) as error:
            raise self._translated(error) from error
        self._usage.add(storage := Storage(memory, memory.ptr, nbytes))
        return storage

    def _idle_in_pool(self) -> int:
        with self._lock, cupy.cuda.Device(self._index):
            return int(cupy.get_default_memory_pool().free_bytes())

    def _trim(self, most_idle: int) -> None:
        """CuPy frees all of its idle blocks or none."""
        if self._idle_in_pool() > most_idle:
            with self._lock, cupy.cuda.Device(self._index):
                cupy.get_default_memory_pool().free_all_blocks()

    def _write(self, storage: Storage, data: Bytes) -> None:
        with self._current() as stream:
            runtime.memcpyAsync(storage.address, data.ctypes.data, len(data), runtime.memcpyHostToDevice, stream)
            runtime.streamSynchronize(stream)

    def _read(self, storage: Storage, start: int, stop: int) -> Bytes:
        self.synchronize()
        return self._copy_out(storage, start, stop)

    def _copy_out(self, storage: Storage, start: int, stop: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        with self._current():
            runtime.memcpy(data.ctypes.data, storage.address + start, len(data), runtime.memcpyDeviceToHost)
        return data

    def _zero(self, storage: Storage) -> None:
        with self._current() as stream:
            runtime.memsetAsync(storage.address, 0, storage.nbytes, stream)

    def _finish(self) -> None:
        with self._current():
            runtime.deviceSynchronize()
            while self._dropped_graphs:  # only now is it certain that none of these is running
                runtime.graphExecDestroy(self._dropped_graphs.pop())
            while self._dropped_modules:
                driver.moduleUnload(self._dropped_modules.pop())

    def _record(self, work: Callable[[], None]) -> Replay:
        if len(self._dropped_graphs) >= _MAX_DROPPED_GRAPHS:
            self._finish()
        with self._current():
            graph = record_graph(self._index, work)

        def submit() -> None:
            if driver.ctxGetCurrent() != self._context:  # `_current` costs as much as the launch
                with self._current():
                    return submit_here()
            return submit_here()

        def submit_here() -> None:
            try:
                runtime.graphLaunch(graph, cupy.cuda.get_current_stream(self._index).ptr)
            except runtime.CUDARuntimeError as error:
                raise self._translated(error) from error

        weakref.finalize(submit, self._dropped_graphs.append, graph)
        return submit

    def _stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self._index).ptr) or _DEFAULT_STREAM

    def _hand_over(self, stream: int | None) -> None:
        stream = _DEFAULT_STREAM if stream is None else stream
        if not isinstance(stream, int) or (stream < _DEFAULT_STREAM and stream != _NO_WAIT):
            raise ValueError(f"stream must be a CUDA stream's handle, 1, 2, -1 or None, not {stream!r}")
        if stream not in (_NO_WAIT, self._stream()):
            with self._current() as ours:
                self._order(ours, stream)

    def _wait_for(self, stream: int) -> None:
        with self._current() as ours:
            self._order(stream, ours)

    def _order(self, earlier: int, later: int) -> None:
        """A wait is for the event's latest record at the time, so one event serves them all."""
        runtime.eventRecord(self._event.ptr, earlier)
        runtime.streamWaitEvent(later, self._event.ptr)

    def _on_stream(self, run: Executable, stream: Callable[[], int], is_alone: bool) -> Executable:
        current_stream, index = cupy.cuda.get_current_stream, self._index

        def run_on_their_stream(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            theirs = stream()
            if not theirs and not current_stream(index).ptr:
                return run(block, grid, storages)
            with self._current() as ours:
                self._external_stream = theirs or _DEFAULT_STREAM
                try:
                    if theirs and runtime.streamIsCapturing(theirs):
                        self._join_capture(run, partial(run, block, grid, storages), is_alone)
                    elif is_alone or theirs == ours:
                        run(block, grid, storages)
                    else:
                        self._order(ours, theirs)
                        run(block, grid, storages)
                        self._order(theirs, ours)
                finally:
                    self._external_stream = 0

        if (native := self._native_calls.get(run)) and (driver_call := native.driver):
            begin = driver_call.begin

            def begin_on_default_stream() -> int | None:
                return None if stream() or current_stream(index).ptr else begin()

            self._native_calls[run_on_their_stream] = native._replace(
                driver=driver_call._replace(begin=begin_on_default_stream)
            )
        return run_on_their_stream

    def _join_capture(self, run: Executable, launch: Callable[[], None], is_alone: bool) -> None:
        """Records a launch in another library's graph, as `_link` does in ours."""
        if not is_alone:
            raise CaptureError(
                "another library's graph can record a launch only if all of the arrays are that library's, "
                "since it would not keep ours alive; allocate them with it, or use kp.capture"
            )
        launch()
        self._captured.add(run)
        self._in_external_graphs.update(self._unreported)
        runtime.memsetAsync(self._log.address + 4 * LAYOUT["KP_FAULTED_LAUNCH"], 0, 4, self._external_stream)

    def _stopwatch(self) -> Stopwatch:
        return EventStopwatch(self._current)

    def _zero_log_word(self, offset: int) -> None:
        with self._current() as stream:
            runtime.memsetAsync(self._log.address + offset, 0, 4, stream)

    def _read_log(self, start: int, stop: int) -> Bytes:
        return self._copy_out(self._log, start, stop)

    def _clear_log(self, nbytes: int) -> None:
        with self._current() as stream:
            runtime.memsetAsync(self._log.address, 0, nbytes, stream)
            runtime.streamSynchronize(stream)

    def _translated(self, error: Exception) -> Exception:
        return (MemoryError if "out of memory" in str(error) else DeviceError)(f"{self} failed: {error}")
