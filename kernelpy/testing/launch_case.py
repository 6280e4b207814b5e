"""One launch of a kernel, which can be run on any device and on each interpreter without touching its arguments."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernelpy.analysis.effects import buffers, written_arrays
from kernelpy.backends.device import Device
from kernelpy.backends.reference.interpreter import Interpreter, Mask
from kernelpy.backends.reference.races import RaceChecker
from kernelpy.errors import RaceError
from kernelpy.ir.nodes import Buffer, For, Loop, Program, Space
from kernelpy.ir.numerics import Array as NumpyArray
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DType
from kernelpy.passes.pipeline import interpretable
from kernelpy.runtime import devices
from kernelpy.runtime.arrays.array import Array, refuse_masked
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Parameter
from kernelpy.testing.bounds.accuracy import Accuracy, promised_by, with_short_sums
from kernelpy.testing.bounds.interpreter import BoundedInterpreter
from kernelpy.testing.bounds.intervals import Interval, exactly
from kernelpy.testing.copies import Copies
from kernelpy.testing.findings import EndlessLoop, Finding, element, first, share
from kernelpy.testing.specs import Input, Output, Scalar

FAULTS = (IndexError, AssertionError, ValueError, RaceError)  # what a running kernel can raise
I = TypeVar("I", bound=Interpreter)  # noqa: E741


class Launch(NamedTuple):
    kernel: Kernel
    grid: Any
    workgroup: Any
    arguments: Mapping[str, Any]  # for every parameter, in order: a value or an `Output`

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.kernel._parameters.taking(len(self.arguments))


class LaunchCase:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.declared = {name: value for name, value in launch.arguments.items() if isinstance(value, Output)}
        self.given = Copies(on_host(launch.arguments))
        self.start = Copies(self.given.values)  # the same, with poison
        self.grid, arguments = self.read_arguments(self.start)
        self.specialisation = launch.kernel._specialise(arguments)
        self.program = interpretable(self.specialisation.translation.unoptimised)
        self.arrays = {buffer.name: buffer for buffer in self.program.arrays}
        written = written_arrays(self.program.body)
        self.outputs = [name for name, buffer in self.arrays.items() if buffer in written or name in self.declared]
        self.read = {buffer.name for buffer in buffers(self.program.body, Space.GLOBAL, Effect.LOAD, Effect.ATOMIC)}
        self._contended: Collection[Buffer] = self.program.arrays  # until the checker has seen which are
        self._bounds: dict[Accuracy, dict[str, Interval]] = {}

    def run_checker(self, max_iterations: float) -> None:
        """Raises what the interpreter finds by itself, or leaves its arrays in `results`."""
        poisoned = [name for name, output in self.declared.items() if output.fill is None]
        uninitialised = [self.arrays[name] for name in poisoned]
        self._checker, self.results = self.interpret(
            partial(LoopLimitedChecker, uninitialised=uninitialised, limit=max_iterations)
        )
        self._contended = self._checker.contended
        self.stamps = {name: self._last_writes(name) for name in self.outputs}
        for name in poisoned:
            if (unwritten := self.stamps[name] == 0).any():
                raise Finding(
                    f"{element(self.label(name), first(unwritten))} is left unwritten ({share(unwritten)})"
                    "\nIf that is meant, give the output a fill=."
                )
        for name in self.outputs:
            if name in poisoned or name not in self.read:
                self._poison(name)

    def read_arguments(self, copies: Copies) -> tuple[tuple[int, ...], Any]:
        kernel, grid, workgroup, _ = self.launch
        return kernel._read_arguments(grid, workgroup, tuple(copies.values.values()), in_host_memory=True)

    def interpret(self, make: Callable[[Program, bytes, tuple[int, ...]], I]) -> tuple[I, dict[str, Any]]:
        """The interpreter once it has run, and the arguments as it left them."""
        copies, made = Copies(self.start.values), []

        def run(block: bytes, grid: tuple[int, ...], storages: object) -> None:
            made.append(make(self.program, block, grid))
            try:
                with redirect_stdout(io.StringIO()):
                    made[0].run()
            except FAULTS as fault:
                raise Finding(f"{type(fault).__name__} on reference, {fault}") from fault

        self.specialisation.launch(devices.device("reference"), *self.read_arguments(copies), run)
        return made[0] if made else make(self.program, b"", self.grid), copies.floats

    def accuracy_on(self, device: Device) -> Accuracy:
        return with_short_sums(promised_by(device), device, self.specialisation.translation.unoptimised)

    def run_on(self, device: Device) -> dict[str, Any]:
        """The arguments as the device left them."""
        kernel, grid, workgroup, _ = self.launch
        copies = Copies(self.start.values)
        device.synchronize()  # an earlier launch's error is not this one's
        arguments = copies.upload(device)
        try:
            kernel._launch_general(grid, *arguments.values(), device, workgroup)
            device.synchronize()
        except FAULTS as fault:
            raise Finding(
                f"{type(fault).__name__} on {device} but not on reference, {fault}", (device.name,)
            ) from fault
        copies.download()
        if name := copies.corrupted(self.start, self.outputs):
            raise Finding(
                f"{device} changed memory in or beside {name} that is no element of an output", (device.name,)
            )
        return copies.floats

    def bounds(self, name: str, accuracy: Accuracy) -> Interval:
        """An interval for each element of an output, in C order."""
        if accuracy not in self._bounds:
            interpreter, results = self.interpret(
                partial(BoundedInterpreter, accuracy=accuracy, contended=self._contended)
            )
            self._bounds[accuracy] = {name: exactly(results[name]) for name in self.outputs} | {
                buffer.name: memory.intervals
                for buffer, memory in interpreter.bounded.items()
                if buffer.space is Space.GLOBAL
            }
        return self._bounds[accuracy][name]

    def dtypes(self) -> list[DType]:
        body = self.specialisation.translation.optimised.body
        dtypes = [value.dtype for instr in instructions(body) for value in instr.args]
        return list(dict.fromkeys([*(array.dtype for array in self.program.arrays), *dtypes]))

    def label(self, name: str) -> str:
        """What a message calls an array that it indexes as the program does."""
        return f"view_as_real({name})" if self.arrays[name].is_complex else name

    def origin(self, name: str, index: tuple[int, ...]) -> str:
        """The line that last wrote an element."""
        stamp = self.stamps[name][index]
        return self._checker.quote(stamp) if stamp else "On reference, no thread writes it."

    def _last_writes(self, name: str) -> NumpyArray:
        result = self.results[name]
        stamps: NumpyArray = self._checker.last_writes(self.arrays[name], np.arange(result.size)).reshape(result.shape)
        return stamps

    def _poison(self, name: str) -> None:
        """Makes each element that must be written start far from its result, so that a missing store shows."""
        result, is_written = self.results[name], self.stamps[name] != 0
        if is_written.any():
            is_float = self.arrays[name].dtype.is_float
            poison = np.where(np.isnan(result), 1, np.nan).astype(result.dtype) if is_float else ~result
            np.copyto(self.start.floats[name], poison, where=is_written)


class LoopLimitedChecker(RaceChecker):
    """Limits the iterations of each loop, since drawn values can keep one going for ever."""

    def __init__(self, program: Program, block: bytes, grid: tuple[int, ...], uninitialised: Any, limit: float) -> None:
        super().__init__(program, block, grid, uninitialised)
        self.limit = limit
        self.iterations: dict[For | Loop, int] = {}

    def region(self, region: Any, mask: Mask) -> Mask:
        self.iterations[region] = 0
        return super().region(region, mask)

    def iteration(self, loop: For | Loop, mask: Mask) -> Mask:
        self.iterations[loop] += 1
        if self.iterations[loop] > self.limit:
            assert loop.where is not None
            raise EndlessLoop(
                f"this loop is still running after {self.limit} iterations\n{loop.where.quote()}\n"
                "If the kernel is not meant for these values, narrow them with elements=."
            )
        return super().iteration(loop, mask)


def on_host(arguments: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(arguments)
    downloaded: dict[int, NumpyArray] = {}  # one device array that is passed twice stays one array
    for name, value in arguments.items():
        refuse_masked(value)
        if isinstance(value, Input | Scalar):
            raise TypeError(f"argument {name} is a description, from which only fuzz draws; pass a value")
        if isinstance(value, Output):
            values[name] = value.allocate()
        elif isinstance(value, Array):
            values[name] = downloaded.setdefault(id(value), value.numpy())
    return values
