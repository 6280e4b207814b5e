"""One stage of a backward pass, as a kernel of its own."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

from kernelpy.analysis.effects import buffers, params_used, written_arrays
from kernelpy.ir.nodes import Buffer, Instr, Param, Program, Space, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Parameters, added_parameters
from kernelpy.runtime.signature import Signature, index_type
from kernelpy.runtime.specialisation import Specialisation


class StageKernel(Kernel):
    def __init__(self, program: Program, number: int) -> None:
        self.program, arrays = program, buffers(program.body, Space.GLOBAL)
        sizes = {*program.grid, *(length for array in arrays for length in array.shape)}
        self.inputs: list[Buffer | Param] = [*arrays, *(x for x in params_used(program.body) if x not in sizes)]
        function = FunctionType(_stage.__code__, {}, f"{program.name}_{number}")
        function.__dict__["__signature__"] = inspect.Signature(added_parameters(each.name for each in self.inputs))
        super().__init__(function, workgroup=program.workgroup, checked=program.checked, fast_math=program.fast_math)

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
        self.lost_updates = ()  # an earlier stage reports the race, in the user's terms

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
        if instr.target in self.arrays:
            return self.b.instruction(instr.op, args, instr.dtype, self.arrays[instr.buffer])
        return super().instr(instr, args)
