"""One kernel compiled for one signature, and its launch from any arguments that have that signature."""

from __future__ import annotations

import importlib
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import numpy as np

from kernelpy.analysis.assumptions import Assumption, Assumptions
from kernelpy.analysis.effects import buffers, stored_by_position, written_arrays
from kernelpy.analysis.launch_ranges import assumed_range
from kernelpy.analysis.lost_updates import LostUpdate, find_lost_updates
from kernelpy.backends import backlog
from kernelpy.backends.compiling import Job, compiling
from kernelpy.backends.device import SLOT_BYTES, Device, Executable, Launch, Storage, Translation
from kernelpy.backends.hooks import current_hook, refuse_in_capture
from kernelpy.backends.kinds import EMITTERS
from kernelpy.ir.complex import as_written
from kernelpy.ir.nodes import Buffer, Const, Param, Program, Space, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.printer import format_program
from kernelpy.lang.arrays import ArrayView, Handle
from kernelpy.lang.translate import translate
from kernelpy.mathlib.library import definition
from kernelpy.passes.complex import split_complex
from kernelpy.passes.dead_code import may_report
from kernelpy.passes.pipeline import fix_widths, optimise
from kernelpy.passes.sizes import note_sizes
from kernelpy.passes.updates import make_updates_atomic, store_private_updates
from kernelpy.runtime.arguments import Arguments, ArrayArgument
from kernelpy.runtime.arrays.array import Array, asarray
from kernelpy.runtime.arrays.descriptors import require_dtype
from kernelpy.runtime.arrays.foreign import with_stream_sync
from kernelpy.runtime.parameters import Parameters
from kernelpy.runtime.signature import Signature, declare

# It is called like an executable, but with the arrays in place of their storages, and launches other kernels.
Delegate = Callable[[bytes, tuple[int, ...], Sequence[Any]], None]


class Specialisation:
    same_shapes: Sequence[tuple[int, int]] = ()  # the positions of arguments that a launch requires to match
    lost_updates: Sequence[LostUpdate] = ()  # a launch in which one happens is refused
    assumptions: Sequence[Assumption] = ()  # a launch that breaks one needs another specialisation
    has_atomics = False
    jobs: dict[Device, Job]  # for the executables that a step has asked for, and that are still to be loaded

    def __init__(
        self,
        function: FunctionType,
        parameters: Parameters,
        signature: Signature,
        integers: Mapping[int, int] | None,
        *,
        checked: bool,
        fast_math: bool,
    ) -> None:
        """`integers` are those of one launch, by slot. Without them, the code serves any."""
        self.signature, self._assumed = signature, Assumptions(integers)
        names = [parameter.name for parameter in parameters.taking(len(signature.arguments))]
        program, arguments = declare(function.__name__, signature, names)
        program.checked, program.fast_math = checked, fast_math
        with compiling(program.name):
            program, self._written_names = self._translate(function, parameters, program, arguments)
            optimised = note_sizes(optimise(program), self._assumed) if signature.is_for_gpu else optimise(program)
            self.translation = Translation(program, optimised, definition)
            self.lost_updates = find_lost_updates(self.translation.optimised)
        self.declared, self.assumptions = tuple(arguments.values()), self._assumed.recorded()
        written = written_arrays(program.body)
        self.written = tuple(array in written for array in program.arrays)
        self.has_atomics = bool(buffers(program.body, Space.GLOBAL, Effect.ATOMIC))
        self.written_parameters = tuple(name in self._written_names for name in names)
        self._executables: dict[Device, Executable] = {}
        self.jobs = {}

    def _translate(
        self, function: FunctionType, parameters: Parameters, program: Program, arguments: dict[str, Any]
    ) -> tuple[Program, set[str]]:
        """The program with its body, and the parameters that it writes."""
        handles = {name: Handle(name) for name, value in arguments.items() if isinstance(value, Buffer)}
        arguments = arguments | {name: ArrayView(arguments[name], handle=handle) for name, handle in handles.items()}
        variables, signature = parameters.gathered(list(arguments.values())), self.signature
        range_of = partial(assumed_range, program, self._assumed)
        self.guards = translate(function, variables, program, signature.default_int, signature.default_float, range_of)
        program = split_complex(program)
        store_private_updates(program, self._assumed)
        program = make_updates_atomic(fix_widths(program, self._assumed))
        return program, {name for name, handle in handles.items() if handle.is_written}

    @cached_property
    def read(self) -> tuple[bool, ...]:
        """Like `written`, it follows the arrays."""
        program = self.translation.unoptimised
        read = buffers(program.body, Space.GLOBAL, Effect.LOAD, Effect.ATOMIC)
        return tuple(array in read for array in program.arrays)

    @cached_property
    def stored_by_position(self) -> Sequence[Buffer]:
        return stored_by_position(self.translation.optimised)

    @cached_property
    def may_report(self) -> bool:
        """Whether it may print or fail, even though the arrays that it is given have the right shapes."""
        return may_report(self.translation.optimised)

    def is_current(self) -> bool:
        return all(guard.holds() for guard in self.guards)

    def serves(self, arguments: Arguments) -> bool:
        """Whether it is right for these arguments, which have its signature."""
        integers = arguments.integers() if self.assumptions else {}
        return self.is_current() and all(each.holds(integers) for each in self.assumptions)

    def identity(self) -> str:
        """Text that differs wherever the work does."""
        return str(self.source("ir"))

    def source(self, target: str) -> Any:
        with compiling(self.translation.unoptimised.name):
            if target == "ir":
                return format_program(self.translation.optimised)
            return importlib.import_module(f"kernelpy.backends.{EMITTERS[target]}.emitter").source(self.translation)

    def source_for(self, target: str, arguments: Arguments) -> Any:
        return self.source(target)

    def delegate(self, device: Device) -> Delegate | None:
        """What a launcher calls in place of the executable, if there is no code of its own."""
        return None

    def executable(self, device: Device) -> Executable:
        if device not in self._executables:
            self._require_dtypes(device)
            with compiling(self.translation.unoptimised.name):
                if device not in self._executables:
                    job, translation = self.jobs.get(device), self.translation
                    self._executables[device] = (
                        device._load(translation, job.result()) if job else device._compile(translation)
                    )
                self.jobs.pop(device, None)
        return self._executables[device]

    def executable_or_pending(self, device: Device) -> Executable:
        if device in self._executables:
            return self._executables[device]
        self._require_dtypes(device)
        if (job := self.jobs.get(device) or device._job_for_kernel(self.translation)) is None:
            return self.executable(device)
        self.jobs[device] = job
        return backlog.Pending(job, partial(self.executable, device))

    def _require_dtypes(self, device: Device) -> None:
        program = self.translation.unoptimised
        for array in program.arrays:
            require_dtype(device, as_written(array).dtype, f"argument {array.name} of kernel {program.name}")

    def launch(
        self, device: Device, grid: tuple[int, ...], arguments: Arguments, run: Executable | None = None
    ) -> None:
        """`run` stands in for the device's own executable, as when the parity tools watch the interpreter."""
        arguments.check_writes(self.written, self._written_names)
        if current_hook():
            _refuse_foreign_arrays_in_capture(arguments)
        current = current_hook()  # a backlog may just have ended
        # A profile times the device's own stream, as if one of the arrays were ours.
        producers = [array.producer for array in arguments.arrays] + [None] * bool(current)
        target = current.target if current else None
        are_ours = all(isinstance(each.array, Array) and not each.producer for each in arguments.arrays)
        if may_wait := are_ours and not (run or target or 0 in grid) and backlog.can_defer(current):
            run = self.executable_or_pending(device)
        run = self.executable(target) if target else with_stream_sync(run or self.executable(device), device, producers)
        arguments.mark_written(self._written_names)
        if 0 in grid:
            return
        copies = {
            array: _copy_to(device, array) for array in arguments.arrays if array.needs_copy(device._in_host_memory)
        }
        block = self._block(grid, arguments, {array: copy._address for array, copy in copies.items()})
        for update in self.lost_updates:
            if update.happens(grid, partial(argument_in, block)):
                raise update.error(grid)
        resident: list[Any] = [copies.get(array, array.array) for array in arguments.arrays]
        storages = self._storages(resident)
        if current or may_wait:
            step = Launch(arguments.kernel, self._traffic(arguments), run, block, grid, storages, self.written)
            if may_wait:
                backlog.defer(device, step, is_urgent=device._in_host_memory and self.may_report)
            elif current:
                current.take(device, step)
        else:
            run(block, grid, storages)
            device._launches.value += 1
        if copies:
            device.synchronize()
        for array, is_written in zip(arguments.arrays, self.written, strict=True):
            if is_written and array in copies:
                np.copyto(array.array, copies[array].numpy())  # type: ignore[arg-type]

    def explain(self, device: Device, grid: tuple[int, ...], arguments: Arguments) -> str:
        copies = {array: 0 for array in arguments.arrays if array.needs_copy(device._in_host_memory)}
        block, storages = self._block(grid, arguments, copies), self._storages(each.array for each in arguments.arrays)
        launch = Launch(arguments.kernel, 0, self.executable(device), block, grid, storages)
        with compiling(arguments.kernel):
            return device._explain(self.translation, launch).text(
                f"{arguments.kernel}[{', '.join(map(str, grid))}] on {device}"
            )

    def _storages(self, arrays: Iterable[Any]) -> tuple[Storage, ...]:
        return tuple(storage_of(array) for array in arrays if self.has_atomics or isinstance(array, Array))

    def _block(self, grid: tuple[int, ...], arguments: Arguments, copies: Mapping[ArrayArgument, int]) -> bytes:
        """The argument block. `copies` has the address of each array that the device gets a copy of."""
        block = struct.pack(f"<{len(grid)}q", *grid)
        for value, declared in zip(arguments.values, self.declared, strict=True):
            if isinstance(value, ArrayArgument):
                words = (value.copied_view(copies[value]) if value in copies else value.view).words(value.dtype)
                block += struct.pack(f"<{len(words)}q", *words)
            elif isinstance(value, np.complexfloating):
                block += b"".join(map(_slot, (value.real, value.imag), declared.parts))
            elif value is not None:
                block += _slot(value, declared)
        return block

    def _traffic(self, arguments: Arguments) -> int:
        """The bytes that a launch moves, if it reads all that it may read once, and writes likewise."""
        return sum(
            math.prod(array.uploaded_shape()) * array.dtype.itemsize * (is_read + is_written)
            for array, is_read, is_written in zip(arguments.arrays, self.read, self.written, strict=True)
        )


def _slot(number: np.generic, param: Param) -> bytes:
    return bytes(number.astype(param.dtype.dtype).tobytes()).ljust(SLOT_BYTES, b"\0")


def argument_in(block: bytes, param: Param) -> Const:
    return const(param.dtype, np.frombuffer(block, param.dtype.dtype, 1, SLOT_BYTES * param.slot)[0])


def _refuse_foreign_arrays_in_capture(arguments: Arguments) -> None:
    for argument in arguments.arrays:
        if not isinstance(argument.array, Array):
            what = f"a launch of {arguments.kernel}, whose argument {argument.name} is a NumPy array"
            refuse_in_capture(what, "copy it to the device with kp.asarray before the capture")
        elif argument.producer:
            what = f"a launch of {arguments.kernel}, whose argument {argument.name} follows another library's stream"
            refuse_in_capture(what, "import it with kp.from_dlpack before the capture")


def _copy_to(device: Device, argument: ArrayArgument) -> Array:
    distinct: tuple[Any, ...] = (*map(slice, argument.uploaded_shape()), ...)
    return asarray(np.asarray(argument.array)[distinct], device=device)


def storage_of(array: Array | np.ndarray[Any, Any]) -> Storage:
    """That of a NumPy array tells only whose memory it is."""
    return array._storage if isinstance(array, Array) else Storage(array, 0, 0)
