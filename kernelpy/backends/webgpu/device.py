"""The `webgpu` devices, which compile a kernel to a pipeline, and bind and dispatch it at each launch."""

from __future__ import annotations

import math
import struct
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import wgpu

from kernelpy.backends.compiling import Job
from kernelpy.backends.device import SLOT_BYTES, Executable, Launch, Storage, Translation
from kernelpy.backends.explanation import Explanation
from kernelpy.backends.gpu.explaining import explain
from kernelpy.backends.gpu.log import LOG_BYTES
from kernelpy.backends.raw import RawSource
from kernelpy.backends.webgpu import adapters, capabilities, emitter, failures
from kernelpy.backends.webgpu import raw as raw_text
from kernelpy.backends.webgpu.context import WebGpuContext, fork_guard
from kernelpy.backends.webgpu.interrupts import keep_interrupts
from kernelpy.backends.webgpu.pipeline import Pipeline
from kernelpy.backends.webgpu.requirements import require_fit
from kernelpy.backends.webgpu.shader.lowering import to_shader, windowed
from kernelpy.backends.webgpu.shader.shader_ir import HEADER, Dialect, Module, Shader
from kernelpy.backends.webgpu.windows import Window, cover
from kernelpy.errors import CompileError, DeviceError
from kernelpy.ir import ops
from kernelpy.ir.traversal import instructions
from kernelpy.passes.linear_grid import group_counter


class WebGpuDevice(WebGpuContext):
    @classmethod
    def _roster(cls) -> adapters.Roster:
        fork_guard.check()
        return adapters.roster(cls._kind, cls._api)

    @classmethod
    def _open(cls, index: int) -> WebGpuDevice:
        source = cls._roster().source(index)
        keep_interrupts()
        try:
            return cls(index, source)
        except failures.ERRORS as error:
            raise DeviceError(f"{adapters.listed([source])} could not start: {failures.one_line(error)}") from error

    def _compile(self, translation: Translation) -> Executable:
        return self._load(translation, self._job_for_kernel(translation).result())

    def _job_for_kernel(self, translation: Translation) -> Job:
        self._require_room(translation.unoptimised)
        return translation.job(_build, self._dialect, self._emit)

    def _load(self, translation: Translation, built: tuple[Shader, Module]) -> Executable:
        shader, module = built
        argument_bytes = self._batch.padded(HEADER.size + SLOT_BYTES * shader.program.slots)
        require_fit(self, shader, argument_bytes, has_wide_atomics=capabilities.ATOMIC64 in self._features)
        self._require(f"the number of arrays in {shader.program.name}", len(shader.bindings), "arrays")
        return _executable(self, shader, module, argument_bytes)

    def _explain(self, translation: Translation, launch: Launch) -> Explanation:
        shader, program = to_shader(translation, self._dialect), translation.optimised
        obstacles = {instr: "WebGPU has none" for instr in instructions(program.body) if instr.op is ops.TILE_DOT}
        explanation = explain(program, shader.program, launch.block, obstacles)
        explanation.summary += ["registers: the driver does not say", f"shared memory: {shader.shared_bytes} bytes"]
        return explanation

    def _compile_raw(self, raw: RawSource) -> Executable:
        return _raw_executable(self, raw)

    @staticmethod
    def _emit(shader: Shader) -> Module:
        return emitter.emit(shader)


def _build(translation: Translation, dialect: Dialect, emit: Callable[[Shader], Module]) -> tuple[Shader, Module]:
    """The shader comes without the code that the module now has."""
    shader = to_shader(translation, dialect)
    return replace(shader, main=replace(shader.main, body=[]), routines=()), emit(shader)


def _executable(device: WebGpuDevice, shader: Shader, module: Module, argument_bytes: int) -> Executable:
    program, limits = shader.program, device.info["limits"]
    count_groups, most_groups, most_bytes = group_counter(program), limits["workgroups"], limits["binding_bytes"]
    plain = _create_pipeline(device, shader, module, argument_bytes)
    number, entry = device._register(program.name, shader.sites)
    unreported = device._unreported if shader.has_log else {}
    arrays = [binding.array for binding in shader.bindings]
    positions = list(map(program.arrays.index, arrays))
    pack = struct.Struct(f"{HEADER.format}{argument_bytes - HEADER.size}s").pack
    bind_groups, serials, add = device._bind_groups, device._serial_numbers, device._batch.add
    whole = partial(Window.at, offset=0, most_bytes=most_bytes)
    variants = {(1,) * len(arrays): plain}  # by the number of windows of each array

    def variant(counts: tuple[int, ...]) -> Pipeline:
        what = f"the number of arrays in {program.name}, counting one for each {most_bytes} bytes that they span,"
        device._require(what, sum(counts), "arrays")
        split = windowed(shader, device._dialect, dict(zip(arrays, counts, strict=True)), most_bytes)
        return variants.setdefault(counts, _create_pipeline(device, split, device._emit(split), argument_bytes))

    def run_in_windows(block: bytearray, groups: int, storages: tuple[Storage, ...]) -> None:
        covers = [cover(program.arrays[at], storages[at].memory, block, most_bytes) for at in positions]
        counts, windows = tuple(map(len, covers)), [window for some in covers for window in some]
        pipeline = variants.get(counts) or variant(counts)
        key = number, counts, *windows
        with device._lock:
            bind_group = bind_groups.get(key) or device._bind(key, pipeline, windows)
            unreported[number] = entry
            add(pipeline.compiled, bind_group, pack(number, next(serials), block), groups)

    def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        groups, buffers = count_groups(grid), []
        if groups > most_groups:
            device._require(f"the number of workgroups for {program.name}", groups, "workgroups")
        for position in positions:
            storage = storages[position]
            buffers.append(storage.memory)
            if storage.nbytes > most_bytes:
                return run_in_windows(bytearray(block), groups, storages)
        key = number, *buffers
        with device._lock:
            bind_group = bind_groups.get(key) or device._bind(key, plain, map(whole, buffers))
            unreported[number] = entry
            add(plain.compiled, bind_group, pack(number, next(serials), block), groups)

    weakref.finalize(run, bind_groups.clear).atexit = False
    return run


def _create_pipeline(device: WebGpuDevice, shader: Shader, module: Module, argument_bytes: int) -> Pipeline:
    arguments, log = Window(device._batch.uniform, 0, argument_bytes), Window(device._log, 0, LOG_BYTES)
    are_writable = [binding.is_writable for binding in shader.bindings]
    try:
        name, threads = shader.program.name, shader.program.hardware_threads
        return _runnable(device, name, threads, *module, are_writable, arguments, log if shader.has_log else None)
    except wgpu.GPUError as error:
        raise DeviceError(f"{device!r} could not compile kernel {shader.program.name}: {error}") from error


def _runnable(device: WebGpuDevice, name: str, threads: int, *parts: Any) -> Pipeline:
    """A pipeline of these parts, which the driver will not skip."""
    guaranteed = device.info["limits"]["guaranteed_workgroup_threads"]
    with device._lock:
        pipeline = Pipeline(device._device, *parts, has_probe=threads > guaranteed)
        if threads > guaranteed and not pipeline.is_dispatched():
            raise DeviceError(
                f"kernel {name} needs too many registers for {device!r} to run it in workgroups of {threads} threads; "
                f"use a workgroup of {guaranteed} or fewer"
            )
    return pipeline


def _raw_executable(device: WebGpuDevice, raw: RawSource) -> Executable:
    arrays, argument_bytes = raw_text.arrays(raw), device._batch.padded(SLOT_BYTES * raw.slots)
    device._require(f"the number of arrays in {raw.name}", len(arrays), "arrays")
    device._require(f"the size in bytes of the arguments of {raw.name}", argument_bytes, "argument_bytes")
    shader = raw_text.source(raw), raw.entry, [raw_text.is_writable(raw, array) for array in arrays]
    try:
        arguments = Window(device._batch.uniform, 0, argument_bytes)
        pipeline = _runnable(device, raw.name, math.prod(raw.workgroup), *shader, arguments, None)
    except wgpu.GPUError as error:
        if failures.is_loss(error):
            raise failures.translated(device.name, f"compile {raw.name}", error) from error
        raise CompileError(f"in raw kernel {raw.name}, {device} could not compile the WGSL:\n{error}") from None
    most_groups = (device._device.limits["max-compute-workgroups-per-dimension"],) * 3

    def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        groups = raw.count_groups(grid)
        device._require_along_axes(f"the number of workgroups for {raw.name}", groups, most_groups)
        windows = [raw_text.window(raw, array, storages[array.storage].memory, block) for array in arrays]
        device._require("the array's size in bytes", max(window.size for window in windows), "binding_bytes")
        key = pipeline, *windows
        with device._lock:
            bind_group = device._bind_groups.get(key) or device._bind(key, pipeline, windows)
            device._batch.add(
                pipeline.compiled, bind_group, block.ljust(argument_bytes, b"\0"), math.prod(groups), groups
            )

    weakref.finalize(run, device._bind_groups.clear).atexit = False
    return run


open_device, roster = WebGpuDevice._open, WebGpuDevice._roster
