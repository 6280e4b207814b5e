"""A backward pass that has several stages, or temporaries. It has no code of its own, and launches each stage."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from kernelpy.analysis.effects import written_arrays
from kernelpy.analysis.symbolic import evaluate
from kernelpy.backends.device import Device, Executable
from kernelpy.backends.hooks import refuse_in_capture
from kernelpy.ir.nodes import Param
from kernelpy.ir.printer import format_program
from kernelpy.ir.types import DType
from kernelpy.passes.vjp.plan import Plan
from kernelpy.runtime import dynamo
from kernelpy.runtime.arguments import Arguments
from kernelpy.runtime.arrays.array import empty
from kernelpy.runtime.specialisation import Delegate, Specialisation, argument_in
from kernelpy.runtime.vjp.specialisation import BackwardSpecialisation
from kernelpy.runtime.vjp.stages import StageKernel

Shape = tuple[int, ...]
Allocate = Callable[[Shape, DType], Any]
StageLaunch = tuple[StageKernel, Shape, list[Any]]  # with its grid and its arguments

_REMEMBERED = 256
_COUNTING = (
    "the gradient of an update in place, in a loop whose length depends on the data",
    "give the loop a range that follows from shapes and integer arguments",
)


class _Sizes(NamedTuple):
    """All that follows from the numbers of one launch."""

    temporaries: list[tuple[Shape, DType]]
    scalars: list[np.generic]
    grids: list[Shape]


class StagedSpecialisation(Specialisation):
    """Each stage is an ordinary launch, with its own guards. So nothing here depends on an array but for its shape."""

    def __init__(self, whole: BackwardSpecialisation, plan: Plan) -> None:
        self._whole, self._plan = whole, plan
        self.jobs = {}  # each stage has its own
        self.signature, self.declared, self.translation = whole.signature, whole.declared, whole.translation
        self.guards, self.assumptions, self.same_shapes = whole.guards, whole.assumptions, whole.same_shapes
        self._written_names, self.written_parameters = whole._written_names, whole.written_parameters
        program = whole.translation.unoptimised
        written = {array for stage in plan.stages for array in written_arrays(stage.program.body)}
        self.written = tuple(array in written for array in program.arrays)

        self._kernels = [StageKernel(stage.program, number) for number, stage in enumerate(plan.stages, 1)]
        self._scalars = [*dict.fromkeys(x for kernel in self._kernels for x in kernel.inputs if isinstance(x, Param))]
        slots = [array.slot for array in (*program.arrays, *plan.temporaries)] + [x.slot for x in self._scalars]
        self._positions = [[slots.index(x.slot) for x in kernel.inputs] for kernel in self._kernels]
        # For each stage, the temporaries whose lengths are known just before it, and where those are.
        self._counted: list[list[tuple[int, int]]] = [[] for _ in self._kernels]
        for array, length in plan.counted.items():
            first = next(number for number, kernel in enumerate(self._kernels) if array in kernel.inputs)
            self._counted[first].append((slots.index(array.slot), slots.index(length.slot)))
        addresses = {array.slot for array in program.arrays}
        self._numbers = struct.Struct("<" + "".join("8x" if at in addresses else "q" for at in range(program.slots)))
        self._sizes = lru_cache(_REMEMBERED)(self._work_out_sizes)

    def identity(self) -> str:
        return "".join(format_program(stage.program) for stage in self._plan.stages)

    def source_for(self, target: str, arguments: Arguments) -> Any:
        if target == "spirv":
            raise ValueError(f"{arguments.kernel} takes several launches, so it is not one SPIR-V module")
        launches = self.stage_launches(arguments, lambda shape, dtype: np.zeros(shape, dtype.dtype))
        return "\n".join(kernel.source(target, *given, grid=grid) for kernel, grid, given in launches)

    def stage_launches(self, arguments: Arguments, allocate: Allocate) -> Iterator[StageLaunch]:
        block = self._block(arguments.grid, arguments, {})
        return self._launches(block, [argument.array for argument in arguments.arrays], allocate)

    def launch(self, device: Device, grid: Shape, arguments: Arguments, run: Executable | None = None) -> None:
        self._whole.check_shapes(arguments)
        arguments.check_writes(self.written, self._written_names)
        arguments.mark_written(self._written_names)
        if 0 not in grid:
            self.delegate(device)(self._block(grid, arguments, {}), grid, [each.array for each in arguments.arrays])

    def delegate(self, device: Device) -> Delegate:
        allocate = partial(empty, device=device)

        def launch_stages(block: bytes, grid: Shape, arrays: Sequence[Any]) -> None:
            for kernel, lengths, given in self._launches(block, arrays, allocate):
                kernel[lengths](*given, device=device)

        return launch_stages

    def _launches(self, block: bytes, arrays: Sequence[Any], allocate: Allocate) -> Iterator[StageLaunch]:
        temporaries, scalars, grids = self._sizes(self._numbers.unpack(block))
        values = [*arrays, *[allocate(*each) for each in temporaries], *scalars]
        for kernel, grid, positions, counted in zip(self._kernels, grids, self._positions, self._counted, strict=True):
            for at, of_length in counted:
                refuse_in_capture(*_COUNTING)
                (_, *others), dtype = temporaries[at - len(arrays)]
                values[at] = allocate((int(np.asarray(values[of_length])[0]), *others), dtype)
            yield kernel, grid, [values[at] for at in positions]

    @dynamo.untraced
    def _work_out_sizes(self, numbers: tuple[int, ...]) -> _Sizes:
        """`numbers` is the argument block without its addresses, which no size depends on."""
        plan, block = self._plan, self._numbers.pack(*numbers)
        integers = dict(enumerate(memoryview(block).cast("q")))
        for each in self.declared:  # a narrow one fills only a part of its slot
            if isinstance(each, Param) and not each.dtype.is_inexact:
                integers[each.slot] = int(argument_in(block, each).scalar)
        derived = {size.slot: size.dtype(evaluate(length, integers)) for size, length in plan.arguments.items()}
        return _Sizes(
            [(tuple(evaluate(n, integers) for n in shape), array.dtype) for array, shape in plan.temporaries.items()],
            [derived[x.slot] if x.slot in derived else argument_in(block, x).scalar for x in self._scalars],
            [tuple(evaluate(length, integers) for length in stage.grid) for stage in plan.stages],
        )
