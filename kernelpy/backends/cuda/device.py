"""The `cuda` devices, which compile a kernel, load it, and make an executable of the loaded function."""

from __future__ import annotations

import ctypes
import struct
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NoReturn

from kernelpy.backends.compiling import Job
from kernelpy.backends.cuda import libcuda
from kernelpy.backends.cuda import raw as raw_text
from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.emitter import CudaSource, emit
from kernelpy.backends.cuda.tensor_cores.maps import map_maker
from kernelpy.backends.cuda.tensor_cores.misses import warn_of_misses
from kernelpy.backends.device import SLOT_BYTES, DriverCall, Executable, Launch, NativeCall, Storage, Translation
from kernelpy.backends.explanation import Explanation
from kernelpy.backends.gpu.explaining import explain
from kernelpy.backends.raw import RawSource
from kernelpy.errors import CompileError, DeviceError
from kernelpy.passes.linear_grid import group_counter, group_divisors

_INSTALL = 'pip install ".[cuda13]" in the kernelpy folder, or ".[cuda12]" for a CUDA 12 driver'
try:
    import cupy
    from cupy.cuda import driver, runtime

    from kernelpy.backends.cuda.compiler import Compiler
    from kernelpy.backends.cuda.context import CudaContext, fork_guard
except ImportError as error:
    reason = str(error).strip().splitlines()[0]
    raise DeviceError(f"cuda needs CuPy and an NVIDIA GPU ({reason}): {_INSTALL}") from error

_LAUNCH = struct.Struct("<QII")  # a kp_Launch
_SERIAL = _LAUNCH.size - 4  # where its last field is
_RECENT_LAUNCHES = 64


class CudaDevice(CudaContext):
    def _compile(self, translation: Translation) -> Executable:
        return self._load(translation, self._job_for_kernel(translation).result())

    def _job_for_kernel(self, translation: Translation) -> Job:
        self._require_room(translation.unoptimised)
        return translation.job(_build, self._architecture, self._compiler)

    def _load(self, translation: Translation, built: tuple[CudaSource, bytes]) -> Executable:
        source, cubin = built
        warn_of_misses(translation.unoptimised.name, source.obstacles, self._architecture)
        with self._current():
            module = driver.moduleLoadData(cubin)
            function = driver.moduleGetFunction(module, source.printed.entry)
            if source.dynamic_shared_bytes:
                needed = source.dynamic_shared_bytes + driver.funcGetAttribute(
                    driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
                )
                self._require(f"the shared memory of {translation.unoptimised.name} in bytes", needed, "shared_bytes")
                driver.funcSetAttribute(
                    function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, source.dynamic_shared_bytes
                )
            run = _executable(self, source, function)
        weakref.finalize(run, self._dropped_modules.append, module)
        return run

    def _explain(self, translation: Translation, launch: Launch) -> Explanation:
        source = emit(translation, self._architecture)
        cubin = self._compiler.cubin(source.printed.text, translation.unoptimised.fast_math)
        with self._current():
            module = driver.moduleLoadData(cubin)
            function = driver.moduleGetFunction(module, source.printed.entry)
            registers = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
            spilled = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function)
            shared = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            driver.moduleUnload(module)
        explanation = explain(translation.optimised, source.printed.program, launch.block, source.obstacles)
        explanation.summary += source.pipeline.summary if source.pipeline else ()
        explanation.summary.append(f"registers: {registers} for each thread; spills and local arrays: {spilled} bytes")
        explanation.summary.append(f"shared memory: {shared + source.dynamic_shared_bytes} bytes")
        return explanation

    def _compile_raw(self, raw: RawSource) -> Executable:
        self._require_along_axes(f"the workgroup of {raw.name}", raw.workgroup, self._most_threads_along_axes)
        try:
            cubin = self._compiler.cubin(raw_text.source(raw), raw.fast_math)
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
        run = _raw_executable(self, raw, function)
        weakref.finalize(run, self._dropped_modules.append, module)
        return run


def _build(translation: Translation, architecture: Architecture, compiler: Compiler) -> tuple[CudaSource, bytes]:
    """The source comes without its text and its statements, which a launch does not need."""
    source = emit(translation, architecture)
    cubin = compiler.cubin(source.printed.text, translation.optimised.fast_math)
    printed = replace(source.printed, text="", program=replace(source.printed.program, body=[]))
    return replace(source, printed=printed), cubin


def _executable(device: CudaDevice, source: CudaSource, function: int) -> Executable:
    program, shared = source.printed.program, source.dynamic_shared_bytes
    threads, count_groups = program.hardware_threads, group_counter(program)
    most_groups = device.info["limits"]["workgroups"]
    number, entry = device._register(program.name, source.printed.sites)
    unreported = device._unreported if source.printed.sites else {}

    # `staging` holds a kp_Launch, the argument block, and a table of where each parameter is in those.
    table_offset = _LAUNCH.size + SLOT_BYTES * program.slots
    offsets = [0, *(_LAUNCH.size + SLOT_BYTES * slot for slot in source.slots)]
    staging = ctypes.create_string_buffer(table_offset + 8 * len(offsets))
    start = ctypes.addressof(staging)
    _LAUNCH.pack_into(staging, 0, device._log.address, number, 0)
    struct.pack_into(f"{len(offsets)}Q", staging, table_offset, *(start + offset for offset in offsets))
    table, view = start + table_offset, memoryview(staging).cast("B")
    serial, staged = view[_SERIAL : _LAUNCH.size].cast("I"), view[_LAUNCH.size : table_offset]

    serials, context, index = device._serial_numbers, device._context, device._index
    launch, current_context = driver.launchKernel, driver.ctxGetCurrent
    current_stream, end = cupy.cuda.get_current_stream, device._lock.release

    def begin() -> int | None:
        """Takes the lock and gives the stream, if the device is current."""
        try:
            device._lock.acquire()  # Ctrl-C may strike just after this
            if current_context() == context:
                serial[0], unreported[number] = next(serials), entry
                return device._external_stream or current_stream(index).ptr
        except BaseException:
            with suppress(RuntimeError):  # or before
                end()
            raise
        end()
        return None

    def fail(block: int, status: int) -> NoReturn:
        error = driver.CUDADriverError(status)
        raise device._translated(error) from error

    def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        groups = count_groups(grid)
        if groups > most_groups:
            device._require(f"the number of workgroups for {program.name}", groups, "workgroups")
        if (stream := begin()) is None:
            with device._current():
                return run(block, grid, storages)
        try:
            staged[:] = block
            launch(function, groups, 1, 1, threads, 1, 1, shared, stream, table, 0)
        except driver.CUDADriverError as error:
            fail(0, error.status)
        finally:
            end()

    if source.pipeline is None or (schedule := source.pipeline.schedule) is None:
        device._native_calls[run] = NativeCall(
            libcuda.address_of("cuLaunchKernel"),
            (function, "groups", 1, 1, threads, 1, 1, shared, "stream", table, 0),
            fail,
            most_groups,
            *group_divisors(program),
            program.resident_groups,
            DriverCall(begin, end, start + _LAUNCH.size),
        )
        return run
    make_maps = map_maker(source.pipeline.maps)
    resident = driver.occupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared) * device.capabilities.cores

    @lru_cache(_RECENT_LAUNCHES)
    def with_maps(block: bytes, grid: tuple[int, ...]) -> tuple[bytes, tuple[int, ...]]:
        if current_context() != context:  # the driver makes maps only in a context
            with device._current():
                return with_maps(block, grid)
        return block + make_maps(block), (schedule.workgroups(grid, resident),)

    def run_with_maps(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        block, grid = with_maps(block, grid)
        run(block, grid, storages)

    return run_with_maps


def _raw_executable(device: CudaDevice, raw: RawSource, function: int) -> Executable:
    most_groups = device._most_groups_along_axes
    block_bytes = SLOT_BYTES * raw.slots
    staging = ctypes.create_string_buffer(block_bytes)
    places = [ctypes.addressof(staging) + SLOT_BYTES * parameter.slot for parameter in raw.parameters]
    table = (ctypes.c_void_p * len(places))(*places)

    def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        groups = raw.count_groups(grid)
        device._require_along_axes(f"the number of workgroups for {raw.name}", groups, most_groups)
        with device._current() as stream:
            ctypes.memmove(staging, block, block_bytes)
            driver.launchKernel(function, *groups, *raw.workgroup, 0, stream, ctypes.addressof(table), 0)

    return run


def open_device(index: int) -> CudaDevice:
    fork_guard.check()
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
