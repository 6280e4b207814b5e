"""The `cuda` devices."""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np

from kernelpy.backends.cache import cached
from kernelpy.backends.cuda import raw as raw_text
from kernelpy.backends.cuda.emitter import CudaSource, emit, options, options_after_failure
from kernelpy.backends.cuda.tensor_cores.maps import MAP_BYTES, map_maker
from kernelpy.backends.device import SLOT_BYTES, Bytes, Executable, Replay, Storage, Translation, Usage
from kernelpy.backends.gpu.device import ForkGuard, GpuDevice
from kernelpy.backends.gpu.log import LAYOUT, LOG_BYTES
from kernelpy.backends.raw import RawSource
from kernelpy.backends.stopwatch import Stopwatch
from kernelpy.backends.watching import CaptureError
from kernelpy.errors import CompileError, DeviceError
from kernelpy.passes.linear_grid import group_counter

_INSTALL = 'pip install ".[cuda13]" in the kernelpy folder, or ".[cuda12]" for a CUDA 12 driver'
try:
    import cupy
    from cupy.cuda import driver, nvrtc, runtime

    from kernelpy.backends.cuda.streams import EventStopwatch, record_graph
except ImportError as error:
    raise DeviceError(
        f"cuda needs CuPy and an NVIDIA GPU ({str(error).strip().splitlines()[0]}): {_INSTALL}"
    ) from error

_LOCAL_BYTES = 32 << 10  # the driver reserves this much for every thread that the GPU can hold
_LAUNCH = struct.Struct("<QII")  # a kp_Launch
_MAX_DROPPED_GRAPHS = 64
_RECENT_LAUNCHES = 64
_DEFAULT_STREAM, _NO_WAIT = 1, -1  # as DLPack numbers streams
_fork_guard = ForkGuard("cuda")


class _Allocation(Storage):
    __slots__ = ("_usage",)

    def __init__(self, memory: cupy.cuda.MemoryPointer, nbytes: int, usage: Usage) -> None:
        self.memory, self.address, self.nbytes, self._usage = memory, memory.ptr, nbytes, usage
        usage.add(nbytes)

    def __del__(self) -> None:
        self._usage.nbytes -= self.nbytes


class CudaDevice(GpuDevice):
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
        self._toolchain = "NVRTC {}.{}".format(*nvrtc.getVersion())
        name, adapter = f"cuda:{index}" if index else "cuda", properties["name"].decode()
        description = f"CUDA {version // 1000}.{version % 1000 // 10}, {self._toolchain}"
        super().__init__(name, adapter, description, limits, _fork_guard, is_software=False)
        self._index = index
        self._guest_stream = 0  # while the lock is held for a launch on another library's stream
        self._captured: set[Executable] = set()  # in graphs of another library, whose end we cannot see
        self._dropped_modules: list[int] = []
        self._dropped_graphs: list[int] = []
        self._architecture = _architecture(adapter, 10 * properties["major"] + properties["minor"])
        self._tensor_core_shared_bytes = limits["shared_bytes"] if properties["major"] >= 8 else 0
        self._most_along_axes = tuple(properties["maxThreadsDim"]), tuple(properties["maxGridSize"])
        self._processors = properties["multiProcessorCount"]
        with cupy.cuda.Device(index):
            runtime.free(0)  # creates the context
            self._context = driver.ctxGetCurrent()
            self._event = cupy.cuda.Event(disable_timing=True)
            self._log = _Allocation(cupy.cuda.alloc(LOG_BYTES), LOG_BYTES, Usage())
        self._clear_log(LOG_BYTES)

    @contextmanager
    def _current(self) -> Iterator[int]:
        """Makes this device current in this thread, and gives its current stream."""
        with self._lock:
            previous = driver.ctxGetCurrent()
            driver.ctxSetCurrent(self._context)
            try:
                yield self._guest_stream or cupy.cuda.get_current_stream(self._index).ptr
            except (driver.CUDADriverError, runtime.CUDARuntimeError) as error:
                raise self._translated(error) from error
            finally:
                driver.ctxSetCurrent(previous or self._context)

    def _allocate(self, nbytes: int) -> Storage:
        capacity = self.info["limits"]["memory_bytes"]
        if nbytes > capacity:
            raise MemoryError(f"cannot allocate {nbytes} bytes on {self}, which has {capacity}")
        self._lock.acquire()  # as in a launch, `with` would take most of the time
        try:
            if driver.ctxGetCurrent() != self._context:
                with self._current():
                    return self._allocate(nbytes)
            spare = None if self._usage.limit is None else self._usage.spare(nbytes)
            memory = cupy.cuda.alloc(nbytes)
            if spare is not None:
                self._trim(spare)
        except (driver.CUDADriverError, runtime.CUDARuntimeError) as error:
            raise self._translated(error) from error
        finally:
            self._lock.release()
        return _Allocation(memory, nbytes, self._usage)

    @property
    def memory_idle(self) -> int:
        with self._lock, cupy.cuda.Device(self._index):
            return int(cupy.get_default_memory_pool().free_bytes())

    def _trim(self, most_idle: int) -> None:
        """CuPy frees all of its idle blocks or none."""
        if self.memory_idle > most_idle:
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
            with self._current() as stream:
                runtime.graphLaunch(graph, stream)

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

        def run_as_guest(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            theirs = stream()
            if not theirs and not current_stream(index).ptr:
                return run(block, grid, storages)
            with self._current() as ours:
                self._guest_stream = theirs or _DEFAULT_STREAM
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
                    self._guest_stream = 0

        return run_as_guest

    def _join_capture(self, run: Executable, launch: Callable[[], None], is_alone: bool) -> None:
        """Records a launch in another library's graph, as `_link` does in ours."""
        if not is_alone:
            raise CaptureError(
                "another library's graph can record a launch only if all of the arrays are that library's, "
                "since it would not keep ours alive; allocate them with it, or use kp.capture"
            )
        launch()
        self._captured.add(run)
        self._unwatched.update(self._unheard)
        runtime.memsetAsync(self._log.address + 4 * LAYOUT["KP_FAULTED_LAUNCH"], 0, 4, self._guest_stream)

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

    def _cubin(self, text: str, fast_math: bool) -> bytes:
        flags = *options(fast_math), f"-arch={self._architecture}"
        return cached(f"{self._toolchain} {flags}", text, lambda: _compile_cubin(text, flags))

    def _compile(self, translation: Translation) -> Executable:
        self._require_room(translation.written)
        source = emit(translation, self._tensor_core_shared_bytes)
        cubin = self._cubin(source.printed.text, translation.written.fast_math)
        with self._current():
            module = driver.moduleLoadData(cubin)
            function = driver.moduleGetFunction(module, source.printed.entry)
            if source.dynamic_shared_bytes:
                needed = source.dynamic_shared_bytes + driver.funcGetAttribute(
                    driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
                )
                self._require(f"the shared memory of {translation.written.name} in bytes", needed, "shared_bytes")
                driver.funcSetAttribute(
                    function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, source.dynamic_shared_bytes
                )
        run = self._launcher(source, function)
        weakref.finalize(run, self._dropped_modules.append, module)
        return run

    def _launcher(self, source: CudaSource, function: int) -> Executable:
        program, shared = source.printed.program, source.dynamic_shared_bytes
        threads, count_groups = program.hardware_threads, group_counter(program)
        most_groups = self.info["limits"]["workgroups"]
        number, entry = self._register(program.name, source.printed.sites)
        unheard = self._unheard if source.printed.sites else {}

        # `staging` holds a kp_Launch, the argument block, any maps, and a table of where each parameter is in those.
        rings, block_bytes = source.pipeline.rings if source.pipeline else (), SLOT_BYTES * program.slots
        layout = struct.Struct(f"{_LAUNCH.format}{block_bytes + MAP_BYTES * len(rings)}s")
        offsets = [0, *(_LAUNCH.size + SLOT_BYTES * slot for slot in source.slots)]
        offsets += [_LAUNCH.size + block_bytes + MAP_BYTES * ring.number for ring in rings]
        staging = ctypes.create_string_buffer(layout.size + 8 * len(offsets))
        start = ctypes.addressof(staging)
        struct.pack_into(f"{len(offsets)}Q", staging, layout.size, *(start + offset for offset in offsets))
        table, pack_into = start + layout.size, layout.pack_into

        log, serials, context, index = self._log.address, self._serial_numbers, self._context, self._index
        launch, current_context = driver.launchKernel, driver.ctxGetCurrent
        current_stream = cupy.cuda.get_current_stream

        def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            groups = count_groups(grid)
            if groups > most_groups:
                self._require(f"the number of workgroups for {program.name}", groups, "workgroups")
            self._lock.acquire()  # `with` would take twice as long
            try:
                if current_context() != context:
                    with self._current():
                        return run(block, grid, storages)
                pack_into(staging, 0, log, number, next(serials), block)
                unheard[number] = entry
                stream = self._guest_stream or current_stream(index).ptr
                launch(function, groups, 1, 1, threads, 1, 1, shared, stream, table, 0)
            except driver.CUDADriverError as error:
                raise self._translated(error) from error
            finally:
                self._lock.release()

        if source.pipeline is None:
            return run
        make_maps = map_maker(rings, has_engine=self._architecture == "sm_90a")
        most_at_once = self._processors if source.pipeline.is_persistent else most_groups

        @lru_cache(_RECENT_LAUNCHES)
        def with_maps(block: bytes, grid: tuple[int, ...]) -> tuple[bytes, tuple[int, ...]]:
            if current_context() != context:  # the driver makes maps only in a context
                with self._current():
                    return with_maps(block, grid)
            return block + make_maps(block), (min(count_groups(grid), most_at_once),)

        def run_with_maps(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            block, grid = with_maps(block, grid)
            run(block, grid, storages)

        return run_with_maps

    def _compile_raw(self, raw: RawSource) -> Executable:
        most_threads, most_groups = self._most_along_axes
        self._require_along_axes(f"the workgroup of {raw.name}", raw.workgroup, most_threads)
        try:
            cubin = self._cubin(raw_text.source(raw), raw.fast_math)
        except DeviceError as error:
            raise CompileError(f"in raw kernel {raw.name}, {error}") from None
        with self._current():
            module = driver.moduleLoadData(cubin)
            try:
                function = driver.moduleGetFunction(module, raw.entry)
            except driver.CUDADriverError:
                driver.moduleUnload(module)
                hint = f'Declare it as extern "C" __global__ void {raw.entry}(...).'
                raise CompileError(f"the CUDA of {raw.name} exports no kernel {raw.entry}", hint) from None
        block_bytes = SLOT_BYTES * raw.slots
        staging = ctypes.create_string_buffer(block_bytes)
        places = [ctypes.addressof(staging) + SLOT_BYTES * parameter.slot for parameter in raw.parameters]
        table = (ctypes.c_void_p * len(places))(*places)

        def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            groups = raw.count_groups(grid)
            self._require_along_axes(f"the number of workgroups for {raw.name}", groups, most_groups)
            with self._current() as stream:
                ctypes.memmove(staging, block, block_bytes)
                driver.launchKernel(function, *groups, *raw.workgroup, 0, stream, ctypes.addressof(table), 0)

        weakref.finalize(run, self._dropped_modules.append, module)
        return run

    def _translated(self, error: Exception) -> Exception:
        return (MemoryError if "out of memory" in str(error) else DeviceError)(f"{self} failed: {error}")


def _architecture(adapter: str, capability: int) -> str:
    supported = nvrtc.getSupportedArchs()
    if capability not in supported:
        raise DeviceError(
            f"{adapter} has compute capability {capability}, but this NVRTC compiles for {supported}; "
            "CUDA 12 supports older GPUs than CUDA 13"
        )
    runnable = ["sm_90a", "sm_90"] if capability == 90 else [f"sm_{capability}"]
    chosen = os.environ.get("KERNELPY_CUDA_ARCH") or runnable[0]
    if chosen not in runnable:
        raise DeviceError(f"KERNELPY_CUDA_ARCH is {chosen!r}, but {adapter} runs {' or '.join(runnable)}")
    return chosen


def _compile_cubin(text: str, flags: tuple[str, ...]) -> bytes:
    """Calls NVRTC directly, because CuPy's own wrapper would flush subnormals."""
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, list(flags))
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, taking it for a terminator
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        if others := options_after_failure(flags, log):
            return _compile_cubin(text, others)
        raise DeviceError(f"NVRTC could not compile the kernel:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def open_device(index: int) -> CudaDevice:
    _fork_guard.check()
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"cuda needs an NVIDIA GPU and a recent driver; install one ({error})") from error
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}: this machine has {count} NVIDIA GPUs")
    try:
        return CudaDevice(index)
    except (RuntimeError, OSError) as error:
        if isinstance(error, DeviceError):
            raise
        raise DeviceError(f"cuda:{index} could not start ({error}); it needs NVRTC: {_INSTALL}") from error
