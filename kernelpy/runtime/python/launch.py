"""Reads the arguments as any launch does, and runs each thread of the grid in turn."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

import numpy as np

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.launch_ranges import assumed_range
from kernelpy.backends.hooks import refuse_in_capture
from kernelpy.errors import CompileError
from kernelpy.ir.complex import ComplexParam
from kernelpy.ir.nodes import Buffer, Id, Param
from kernelpy.lang.arrays import ArrayView, Handle
from kernelpy.lang.source import source_of
from kernelpy.lang.translate import traced, translate
from kernelpy.runtime.arguments import Arguments, ArrayArgument
from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.launch.taping import tape_of
from kernelpy.runtime.parameters import signature_of
from kernelpy.runtime.python.executing import Launch, Thread, memories, results
from kernelpy.runtime.python.hooks import with_hooks
from kernelpy.runtime.python.joins import Joins
from kernelpy.runtime.python.workgroups import Workgroup
from kernelpy.runtime.signature import declare

_OURS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), name, "") for name in ("runtime", "lang")
)


class PythonKernel:
    """`k.python`, which is launched as `k` is."""

    __iter__ = None  # or Python would iterate by subscripting, for ever

    def __init__(self, kernel: Any) -> None:
        if kernel._is_raw:
            raise TypeError(f"{kernel.__name__} is a raw kernel, which has no Python to run")
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def __call__(self, /, *args: Any, grid: Any = None, **keywords: Any) -> None:
        if grid is None:
            name = self._kernel.__name__
            raise TypeError(f"kernel {name} needs a grid: launch it as {name}.python[n](...)")
        self._launch(grid, *args, **keywords)

    def __repr__(self) -> str:
        return f"<kernel {self._kernel.__name__}, in Python>"

    def _launch(self, grid: Any, /, *args: Any, **keywords: Any) -> None:
        refuse_in_capture(f"a launch of {self._kernel.__name__}.python", "launch the kernel itself")
        given, workgroup = self._kernel._bound(args, keywords)
        flat, given = self._kernel._flattened(given)
        flat._choose_device(keywords.get("device"), given)
        _, arguments = flat._read_arguments(grid, workgroup, given, in_host_memory=True)
        run = _Run(flat, arguments)
        _tape(flat, arguments, given)
        try:
            run.all_threads()
        except Exception as error:
            error.__traceback__ = _without_our_frames(error.__traceback__)
            raise
        finally:
            run.copy_back()


class _Run:
    def __init__(self, kernel: Any, arguments: Arguments) -> None:
        self.arguments, self.function, signature = arguments, kernel.python_function, arguments.signature
        names = [parameter.name for parameter in kernel._parameters.taking(len(signature.arguments))]
        program, declared = declare(kernel.__name__, signature, names)
        program.checked = kernel._options["checked"]
        self.buffers = {name: value for name, value in declared.items() if isinstance(value, Buffer)}
        self.written: set[str] = set()

        def variables() -> tuple[dict[str, Any], dict[str, Handle]]:
            handles = {name: Handle(name) for name in self.buffers}
            views = {name: ArrayView(buffer, handle=handles[name]) for name, buffer in self.buffers.items()}
            return kernel._parameters.gathered([*(declared | views).values()]), handles

        joins, types = Joins(self.function), (signature.default_int, signature.default_float)
        range_of = functools.partial(assumed_range, program, Assumptions(arguments.integers()))
        with suppress(CompileError):  # what matters will be raised by the thread that gets there
            translate(self.function, variables()[0], program, *types, range_of, joins.translator())
        self.variables, self.handles = variables()
        source = source_of(self.function)
        self.launch = Launch(program, *types, joins, source.locate(source.node), range_of, self._before_write)
        for length, param in zip(arguments.grid, program.grid, strict=True):
            results[param] = np.asarray(length, param.dtype.dtype)
        for value, parameter in zip(arguments.values, declared.values(), strict=True):
            _bind(parameter, value)

    def _before_write(self) -> None:
        if (written := {name for name, handle in self.handles.items() if handle.is_written}) != self.written:
            buffers = [self.buffers[name] for name in written]
            self.arguments.check_writes([array in buffers for array in self.launch.program.arrays], written)
            self.arguments.mark_written(written - self.written)
            self.written = written

    def all_threads(self) -> None:
        grid = self.arguments.grid
        sizes = self.launch.program.workgroup or (1,) * len(grid)
        for group in np.ndindex(*(length // size for length, size in zip(grid, sizes, strict=True))):
            Workgroup(math.prod(sizes), functools.partial(self._thread, group, sizes)).run()

    def _thread(self, group: Sequence[int], sizes: Sequence[int], workgroup: Workgroup, number: int) -> None:
        local = [int(at) for at in np.unravel_index(number, sizes)]
        own = tuple(first * size + at for first, size, at in zip(group, sizes, local, strict=True))
        thread = Thread(self.launch, workgroup, number, {Id.GROUP: group, Id.LOCAL: local, Id.GLOBAL: own})
        with thread.active():
            bound = inspect.BoundArguments(self.signature, {name: traced(x) for name, x in self.variables.items()})
            thread.catch_up()
            try:
                result = with_hooks(self.function)(*bound.args, **bound.kwargs)
                thread.catch_up()
            except Exception as error:
                error.add_note(f"in thread {own if len(own) > 1 else own[0]} of kernel {self.launch.program.name}")
                raise
        if result is not None:
            raise CompileError("a kernel cannot return a value", "Store it in an array argument.")

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    def copy_back(self) -> None:
        written = [self.buffers[name] for name in self.written]
        for argument, buffer in zip(self.arguments.arrays, self.launch.program.arrays, strict=True):
            if isinstance(argument.array, Array) and buffer in written:
                argument.array[...] = memories[buffer]


def _bind(parameter: Any, value: Any) -> None:
    if isinstance(value, ArrayArgument):
        memories[parameter] = memory = (
            value.array.numpy() if isinstance(value.array, Array) else np.asarray(value.array)
        )
        for length, param in zip(memory.shape, parameter.shape, strict=False):
            results[param] = np.asarray(length, param.dtype.dtype)
    elif isinstance(parameter, ComplexParam):
        for part, number in zip(parameter.parts, (value.real, value.imag), strict=True):
            results[part] = np.asarray(number)
    elif isinstance(parameter, Param):
        results[parameter] = np.asarray(value)


def _tape(kernel: Any, arguments: Arguments, given: Sequence[Any]) -> None:
    """The gradient of a launch on tensors comes from the compiled kernel."""
    if not any(hasattr(x, "__kernelpy_tape__") and x.requires_grad for x in given):
        return
    try:
        specialisation = kernel._specialise(arguments)
    except CompileError as error:
        reason = f"{kernel.__name__} does not compile, so it has no gradient"
        raise ValueError(f"{reason}; pass the detach() of each tensor that requires one") from error
    arguments.check_writes(specialisation.written, specialisation._written_names)
    if tape := tape_of(kernel, kernel._parameters.taking(len(given)), specialisation, given):
        tape(arguments.grid, *given)


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """So that a post-mortem debugger starts in the kernel."""
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(_OURS):
            kept.append(traceback)
        traceback = traceback.tb_next
    for each in reversed(kept):
        traceback = TracebackType(traceback, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return traceback
