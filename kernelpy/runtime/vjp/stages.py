"""Launches a backward pass that has several stages, or temporaries. Each stage is a kernel of its own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

from kernelpy.analysis.effects import buffers, params_used, written_arrays
from kernelpy.analysis.symbolic import evaluate
from kernelpy.ir.nodes import Buffer, Instr, Param, Program, Space, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.passes.vjp.tiles.plan import Plan
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Parameters, added_parameters
from kernelpy.runtime.signature import Signature, index_type
from kernelpy.runtime.specialisation import Specialisation

StageLaunch = tuple["StageKernel", tuple[int, ...], list[Any]]  # with its grid and its arguments


class Stages:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._kernels = [StageKernel(stage.program, number) for number, stage in enumerate(plan.stages, 1)]

    def launches(
        self,
        arrays: Mapping[int, Any],
        number: Callable[[Param], Any],
        integers: Mapping[int, int],
        allocate: Callable[[tuple[int, ...], Any], Any],
    ) -> Iterator[StageLaunch]:
        """`arrays` and `integers` are those of the backward launch, by slot, and `number` gives any of its scalars."""
        plan, values = self._plan, dict(arrays)
        for array, shape in plan.temporaries.items():
            values[array.slot] = allocate(tuple(evaluate(length, integers) for length in shape), array.dtype)
        for size, length in plan.arguments.items():
            values[size.slot] = size.dtype(evaluate(length, integers))
        for kernel, stage in zip(self._kernels, plan.stages, strict=True):
            given = [values[x.slot] if x.slot in values or isinstance(x, Buffer) else number(x) for x in kernel.inputs]
            yield kernel, tuple(evaluate(length, integers) for length in stage.grid), given


class StageKernel(Kernel):
    def __init__(self, program: Program, number: int) -> None:
        self.program, arrays = program, buffers(program.body, Space.GLOBAL)
        sizes = {*program.grid, *(length for array in arrays for length in array.shape)}
        self.inputs: list[Buffer | Param] = [*arrays, *(x for x in params_used(program.body) if x not in sizes)]
        function = FunctionType(_stage.__code__, {}, f"{program.name}_{number}")
        function.__dict__["__signature__"] = inspect.Signature(added_parameters(each.name for each in self.inputs))
        super().__init__(function, checked=program.checked, fast_math=program.fast_math)

    def _compile(self, signature: Signature, integers: Mapping[int, int] | None) -> Specialisation:
        limit = max(signature.size_limit, self.program.size_limit)
        if index_type(limit) is not index_type(self.program.size_limit):
            raise OverflowError(f"{self.__name__} needs a temporary of 2**31 elements or more; launch it in parts")
        return _StageSpecialisation(self, signature._replace(size_limit=limit), integers)


def _stage() -> None:
    """A kernel needs a function, but a stage already has its program."""


class _StageSpecialisation(Specialisation):
    def __init__(self, kernel: StageKernel, signature: Signature, integers: Mapping[int, int] | None) -> None:
        self._kernel, self.guards = kernel, ()
        super().__init__(kernel.python_function, kernel._parameters, signature, integers, **kernel._options)

    def _translate(
        self, function: FunctionType, parameters: Parameters, program: Program, arguments: dict[str, Any]
    ) -> tuple[Program, set[str]]:
        rebind = _Rebind(self._kernel.program)
        rebind.values |= dict(zip(rebind.program.grid, program.grid, strict=True))
        for old, new in zip(self._kernel.inputs, arguments.values(), strict=True):
            if isinstance(old, Buffer):
                rebind.arrays[old] = new
                rebind.values |= dict(zip(old.shape, new.shape, strict=True))
            else:
                rebind.values[old], new.is_size = new, old.is_size
        program = replace(program, body=rebind.run().body)
        written = written_arrays(program.body)
        return program, {name for name, value in arguments.items() if value in written}


class _Rebind(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.arrays: dict[Buffer, Buffer] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if isinstance(instr.target, Buffer):
            return self.b.instruction(instr.op, args, instr.dtype, self.arrays[instr.target])
        return super().instr(instr, args)
