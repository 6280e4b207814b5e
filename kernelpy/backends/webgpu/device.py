"""The `webgpu` devices."""

from __future__ import annotations

import math
import re
import struct
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import wgpu

from kernelpy.analysis.effects import nesting_depth
from kernelpy.backends.device import SLOT_BYTES, Bytes, Executable, Launch, Replay, Step, Storage, Translation
from kernelpy.backends.gpu.device import ForkGuard, GpuDevice
from kernelpy.backends.gpu.log import LOG_BYTES
from kernelpy.backends.memory_pool import Block, Pool
from kernelpy.backends.raw import RawSource
from kernelpy.backends.stopwatch import Stopwatch
from kernelpy.backends.webgpu import adapters, emitter, sharing, timestamps
from kernelpy.backends.webgpu import raw as raw_text
from kernelpy.backends.webgpu.batch import MAX_ARGUMENT_BYTES, Batch
from kernelpy.backends.webgpu.pipeline import Pipeline
from kernelpy.backends.webgpu.shader.form import HEADER, Dialect, Module, Shader
from kernelpy.backends.webgpu.shader.lowering import to_shader, windowed
from kernelpy.backends.webgpu.windows import ALIGNMENT, Window, cover
from kernelpy.errors import CompileError, DeviceError
from kernelpy.ir.nodes import Program, instructions
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import PACK_BYTES, as_dtype, f64, i64, u64
from kernelpy.passes.linear_grid import group_counter

# Asking for all that an adapter lists can fail, so we ask only for these.
_INT64, _F64, _ATOMIC64, _ATOMIC_F32 = (
    "shader-int64",
    "shader-f64",
    "shader-int64-atomic-all-ops",
    "shader-float32-atomic",
)
_SUBGROUPS = "subgroup"
_NEEDS = {i64: {_INT64}, u64: {_INT64}, f64: {_INT64, _F64}}  # the maths library reads an f64's bits
_LOCAL_BYTES = 8 << 10  # what WGSL guarantees
_LAVAPIPE_LOCAL_BYTES = 2 << 10  # it takes seconds to compile this much, and many minutes for 8 KiB
_NESTING = 120  # WGSL allows 127 levels of braces
_LAVAPIPE_NESTING = 64  # past 80 it ignores conditions, and our helpers add a few levels
_MAX_BIND_GROUPS = 4096
# wgpu passes each upload through a staging buffer, which it keeps until we wait. If it cannot
# allocate one, the device is lost for good, so an array is refused unless it leaves room for them.
_STAGING_BYTES = 8 << 20
_STAGING_OVERHEAD = 16 << 10
_HEADROOM_BYTES = 3 * _STAGING_BYTES
_fork_guard = ForkGuard("webgpu or vulkan")


class WebGpuDevice(GpuDevice):
    _has_pointers = False
    _kind = "webgpu"
    _api: str | None = None  # the only graphics API that it runs on, if any

    def __init__(self, index: int, source: Any) -> None:
        """`source` is an adapter, or a device of wgpu's to adopt with the features and limits that it has."""
        self._features = {_INT64, _F64, _ATOMIC64, _ATOMIC_F32, _SUBGROUPS, timestamps.FEATURE} & set(source.features)
        is_open = isinstance(source, wgpu.GPUDevice)
        self._device = source if is_open else source.request_device_sync(required_features=sorted(self._features))
        adapter = self._device.adapter
        info, limits = adapter.info, self._device.limits
        is_lavapipe = "llvmpipe" in info["device"]
        largest = min(limits["max-buffer-size"], 2**32) // PACK_BYTES * PACK_BYTES
        our_limits = {
            "workgroup_threads": min(
                limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
            ),
            "workgroups": min(limits["max-compute-workgroups-per-dimension"], 65535) ** 2,
            "shared_bytes": limits["max-compute-workgroup-storage-size"],
            "local_bytes": _LAVAPIPE_LOCAL_BYTES if is_lavapipe else _LOCAL_BYTES,
            "buffer_bytes": largest,
            "binding_bytes": min(largest, limits["max-storage-buffer-binding-size"] // ALIGNMENT * ALIGNMENT),
            "arrays": limits["max-storage-buffers-per-shader-stage"] - 1,  # the log takes one
            "argument_bytes": MAX_ARGUMENT_BYTES,
            "nesting": _LAVAPIPE_NESTING if is_lavapipe else _NESTING,
        }
        name = f"{self._kind}:{index}" if index else self._kind
        driver = f"{info['backend_type']}, {info['description']}"
        super().__init__(
            name, info["device"], driver, our_limits, _fork_guard, is_software=info["adapter_type"] == "CPU"
        )
        shuffle_width = adapters.subgroup_size(adapter) if _SUBGROUPS in self._features else 1
        self._dialect = Dialect(
            _ATOMIC_F32 in self._features,
            is_lavapipe,
            shuffle_width,
            our_limits["shared_bytes"],
            proves_uniformity=False,
        )
        self._batch = Batch(self._device)
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self._pool = Pool(self._create_buffer, largest, on_evict=self._bind_groups.clear)
        self._shared = sharing.SharedBuffers(self._device)
        self._staged_bytes = 0
        self._log = self._create_buffer(LOG_BYTES)[0]

    @classmethod
    def _roster(cls) -> adapters.Roster:
        _fork_guard.check()
        return adapters.roster(cls._kind, cls._api)

    @classmethod
    def _open(cls, index: int) -> WebGpuDevice:
        source = cls._roster().source(index)
        try:
            return cls(index, source)
        except (wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(f"{adapters.listed([source])} could not start: {_one_line(error)}") from error

    @property
    def family(self) -> str:
        return "webgpu"

    def supports(self, dtype: object) -> bool:
        return super().supports(dtype) and _NEEDS.get(as_dtype(dtype), set()) <= self._features

    def _create_buffer(self, nbytes: int) -> Block:
        with self._allocating(nbytes):
            buffer = self._device.create_buffer(size=nbytes, usage=sharing.USAGE)
            try:
                self._device.create_buffer(size=_HEADROOM_BYTES, usage=wgpu.BufferUsage.MAP_WRITE).destroy()
            except wgpu.GPUError:
                buffer.destroy()
                raise
        return buffer, 0

    @contextmanager
    def _allocating(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except wgpu.GPUError as error:
            if "memory" not in str(error).lower():
                raise DeviceError(f"{self} failed: {_one_line(error)}") from error
            raise MemoryError(f"cannot allocate {nbytes} bytes on {self}: {_one_line(error)}") from error

    def _allocate(self, nbytes: int) -> Storage:
        self._require("the array's size in bytes", nbytes, "buffer_bytes")
        with self._lock:
            return self._pool.allocate(nbytes, self._usage)

    @property
    def memory_idle(self) -> int:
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
        with self._lock:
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
            if self._unheard:
                self.synchronize()
            self._batch.submit()
            return self._copy_out(storage.memory, start, stop)

    def _copy_out(self, buffer: Any, start: int, stop: int) -> Bytes:
        """Waits for all that was submitted."""
        first, last = start - start % 4, stop + -stop % 4
        with self._allocating(last - first):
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
        try:
            return partial(self._batch.replay, self._batch.record(work))
        except wgpu.GPUError as error:
            raise DeviceError(f"{self} could not record a graph: {_one_line(error)}") from error

    def _stopwatch(self) -> Stopwatch:
        if timestamps.FEATURE in self._features:
            return timestamps.QueryStopwatch(self._device, self._batch, lambda: self._lock)
        message = f"{self!r} has no timestamp queries, so it is timed by the host's clock, which includes the waits"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return super()._stopwatch()

    def _finish(self) -> None:
        self._batch.submit()
        if not self._unheard:  # otherwise, reading the log will wait
            self._read_log(0, 4)

    def _read_log(self, start: int, stop: int) -> Bytes:
        return self._copy_out(self._log, start, stop)

    def _clear_log(self, nbytes: int) -> None:
        self._clear(self._log, 0, nbytes)

    def _zero_log_word(self, offset: int) -> None:
        self._clear(self._log, offset, 4)

    def _compile(self, translation: Translation) -> Executable:
        self._require_room(translation.written)
        shader = to_shader(translation, self._dialect)
        program = shader.program
        argument_bytes = self._batch.padded(HEADER.size + SLOT_BYTES * program.slots)
        self._require_features(program)
        self._require(f"the depth of branches and loops in {program.name}", nesting_depth(program.body), "nesting")
        self._require(f"the shared memory of {program.name} in bytes", shader.shared_bytes, "shared_bytes")
        self._require(f"the number of arrays in {program.name}", len(shader.bindings), "arrays")
        self._require(f"the size in bytes of the arguments of {program.name}", argument_bytes, "argument_bytes")
        return self._launcher(shader, argument_bytes)

    def _require_features(self, program: Program) -> None:
        for instr in instructions(program.body):
            for dtype in {value.dtype for value in (instr, *instr.args)} & _NEEDS.keys():
                is_atomic = instr.op.effect is Effect.ATOMIC and dtype is instr.dtype
                if not self.supports(dtype) or (is_atomic and _ATOMIC64 not in self._features):
                    where = f"\n{instr.where.quote()}" if instr.where else ""
                    raise DeviceError(
                        f"kernel {program.name} needs {dtype}{' atomics' * is_atomic}, which {self!r} lacks{where}"
                    )

    def _emit(self, shader: Shader) -> Module:
        return emitter.emit(shader)

    def _create_pipeline(self, shader: Shader, argument_bytes: int) -> Pipeline:
        arguments, log = Window(self._batch.uniform, 0, argument_bytes), Window(self._log, 0, LOG_BYTES)
        module, are_writable = self._emit(shader), [binding.is_writable for binding in shader.bindings]
        try:
            with self._lock:
                return Pipeline(self._device, *module, are_writable, arguments, log if shader.has_log else None)
        except wgpu.GPUError as error:
            raise DeviceError(f"{self!r} could not compile kernel {shader.program.name}: {error}") from error

    def _bind(self, key: tuple[Any, ...], pipeline: Pipeline, windows: Iterable[Window]) -> Any:
        if len(self._bind_groups) == _MAX_BIND_GROUPS:
            self._bind_groups.clear()
        windows = list(windows)
        if not any(window.buffer in self._shared for window in windows):
            return self._bind_groups.setdefault(key, pipeline.bind(windows))
        # It is made for each launch, which finds a buffer that was destroyed. Submitting one would abort the process.
        try:
            self._batch.urgent.add(bind_group := pipeline.bind(windows))
        except wgpu.GPUError as error:
            raise DeviceError(f"{self} cannot use a shared buffer: {_one_line(error)}") from None
        return bind_group

    def _launcher(self, shader: Shader, argument_bytes: int) -> Executable:
        program, limits = shader.program, self.info["limits"]
        count_groups, most_groups, most_bytes = group_counter(program), limits["workgroups"], limits["binding_bytes"]
        plain = self._create_pipeline(shader, argument_bytes)
        number, entry = self._register(program.name, shader.sites)
        unheard = self._unheard if shader.has_log else {}
        arrays = [binding.array for binding in shader.bindings]
        positions = list(map(program.arrays.index, arrays))
        pack = struct.Struct(f"{HEADER.format}{argument_bytes - HEADER.size}s").pack
        bind_groups, serials, add = self._bind_groups, self._serial_numbers, self._batch.add
        whole = partial(Window.at, offset=0, most_bytes=most_bytes)
        variants = {(1,) * len(arrays): plain}  # by the number of windows of each array

        def variant(counts: tuple[int, ...]) -> Pipeline:
            what = f"the number of arrays in {program.name}, counting one for each {most_bytes} bytes that they span,"
            self._require(what, sum(counts), "arrays")
            split = windowed(shader, self._dialect, dict(zip(arrays, counts, strict=True)), most_bytes)
            return variants.setdefault(counts, self._create_pipeline(split, argument_bytes))

        def run_in_windows(block: bytearray, groups: int, storages: tuple[Storage, ...]) -> None:
            covers = [cover(program.arrays[at], storages[at].memory, block, most_bytes) for at in positions]
            counts, windows = tuple(map(len, covers)), [window for some in covers for window in some]
            pipeline = variants.get(counts) or variant(counts)
            key = number, counts, *windows
            with self._lock:
                bind_group = bind_groups.get(key) or self._bind(key, pipeline, windows)
                unheard[number] = entry
                add(pipeline.compiled, bind_group, pack(number, next(serials), block), groups)

        def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            groups, buffers = count_groups(grid), []
            if groups > most_groups:
                self._require(f"the number of workgroups for {program.name}", groups, "workgroups")
            for position in positions:
                storage = storages[position]
                buffers.append(storage.memory)
                if storage.nbytes > most_bytes:
                    return run_in_windows(bytearray(block), groups, storages)
            key = number, *buffers
            with self._lock:
                bind_group = bind_groups.get(key) or self._bind(key, plain, map(whole, buffers))
                unheard[number] = entry
                add(plain.compiled, bind_group, pack(number, next(serials), block), groups)

        weakref.finalize(run, bind_groups.clear).atexit = False
        return run

    def _compile_raw(self, raw: RawSource) -> Executable:
        arrays, argument_bytes = raw_text.arrays(raw), self._batch.padded(SLOT_BYTES * raw.slots)
        self._require(f"the number of arrays in {raw.name}", len(arrays), "arrays")
        self._require(f"the size in bytes of the arguments of {raw.name}", argument_bytes, "argument_bytes")
        shader = raw_text.source(raw), raw.entry, [raw_text.is_writable(raw, array) for array in arrays]
        try:
            with self._lock:
                pipeline = Pipeline(self._device, *shader, Window(self._batch.uniform, 0, argument_bytes), None)
        except wgpu.GPUError as error:
            raise CompileError(f"in raw kernel {raw.name}, {self} could not compile the WGSL:\n{error}") from None
        most_groups = (self._device.limits["max-compute-workgroups-per-dimension"],) * 3

        def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            groups = raw.count_groups(grid)
            self._require_along_axes(f"the number of workgroups for {raw.name}", groups, most_groups)
            windows = [raw_text.window(raw, array, storages[array.storage].memory, block) for array in arrays]
            self._require("the array's size in bytes", max(window.size for window in windows), "binding_bytes")
            key = pipeline, *windows
            with self._lock:
                bind_group = self._bind_groups.get(key) or self._bind(key, pipeline, windows)
                self._batch.add(
                    pipeline.compiled, bind_group, block.ljust(argument_bytes, b"\0"), math.prod(groups), groups
                )

        weakref.finalize(run, self._bind_groups.clear).atexit = False
        return run


def _one_line(error: Exception) -> str:
    return re.sub(r"\s+", " ", str(error)).strip()


open_device, roster = WebGpuDevice._open, WebGpuDevice._roster
