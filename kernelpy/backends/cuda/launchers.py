"""Makes an executable of a function that the driver has loaded."""

from __future__ import annotations

import ctypes
import struct
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NoReturn

import cupy
from cupy.cuda import driver

from kernelpy.backends.cuda import libcuda
from kernelpy.backends.cuda.emitter import CudaSource
from kernelpy.backends.cuda.tensor_cores.maps import MAP_BYTES, map_maker
from kernelpy.backends.device import SLOT_BYTES, DriverCall, Executable, NativeCall, Storage
from kernelpy.backends.raw import RawSource
from kernelpy.passes.linear_grid import group_counter, group_divisors

if TYPE_CHECKING:
    from kernelpy.backends.cuda.device import CudaDevice

_LAUNCH = struct.Struct("<QII")  # a kp_Launch
_SERIAL = _LAUNCH.size - 4  # where its last field is
_RECENT_LAUNCHES = 64


def launcher(device: CudaDevice, source: CudaSource, function: int) -> Executable:
    program, shared = source.printed.program, source.dynamic_shared_bytes
    threads, count_groups = program.hardware_threads, group_counter(program)
    most_groups = device.info["limits"]["workgroups"]
    number, entry = device._register(program.name, source.printed.sites)
    unheard = device._unheard if source.printed.sites else {}

    # `staging` holds a kp_Launch, the argument block, any maps, and a table of where each parameter is in those.
    rings, block_bytes = source.pipeline.rings if source.pipeline else (), SLOT_BYTES * program.slots
    table_offset = _LAUNCH.size + block_bytes + MAP_BYTES * len(rings)
    offsets = [0, *(_LAUNCH.size + SLOT_BYTES * slot for slot in source.slots)]
    offsets += [_LAUNCH.size + block_bytes + MAP_BYTES * ring.number for ring in rings]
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
                serial[0], unheard[number] = next(serials), entry
                return device._guest_stream or current_stream(index).ptr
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

    if source.pipeline is None:
        device._native_calls[run] = NativeCall(
            libcuda.address_of("cuLaunchKernel"),
            (function, "groups", 1, 1, threads, 1, 1, shared, "stream", table, 0),
            fail,
            most_groups,
            *group_divisors(program),
            DriverCall(begin, end, start + _LAUNCH.size),
        )
        return run
    make_maps = map_maker(rings, has_engine=device._compiler.architecture == "sm_90a")
    most_at_once = device._processors if source.pipeline.is_persistent else most_groups

    @lru_cache(_RECENT_LAUNCHES)
    def with_maps(block: bytes, grid: tuple[int, ...]) -> tuple[bytes, tuple[int, ...]]:
        if current_context() != context:  # the driver makes maps only in a context
            with device._current():
                return with_maps(block, grid)
        return block + make_maps(block), (min(count_groups(grid), most_at_once),)

    def run_with_maps(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        block, grid = with_maps(block, grid)
        run(block, grid, storages)

    return run_with_maps


def raw_launcher(device: CudaDevice, raw: RawSource, function: int) -> Executable:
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
