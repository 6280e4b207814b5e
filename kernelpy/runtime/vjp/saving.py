"""Chooses the results of loops that a forward launch saves, and makes the kernel that stores them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Buffer, Program
from kernelpy.ir.types import DType
from kernelpy.lang.guards import Guard
from kernelpy.passes.tiles.rules import has_tiles
from kernelpy.passes.vjp.saving import stored_shape
from kernelpy.passes.vjp.tiles.needs import needed_results
from kernelpy.passes.vjp.tiles.results import Result, list_results, store_results
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Parameters
from kernelpy.runtime.signature import Signature
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.vjp.extended import ExtendedKernel

Layout = tuple[tuple[int, ...], DType]


@dataclass(frozen=True, eq=False)
class Selection:
    """What the forward kernel and the backward one, which are compiled apart, must agree on."""

    results: tuple[Result, ...]
    chosen: tuple[int, ...]
    guards: Sequence[Guard]
    max_arrays: int | None  # of one kernel, on this device

    @property
    def saved(self) -> list[Result]:
        return [self.results[at] for at in self.chosen]

    def layouts(self, grid: Sequence[int]) -> list[Layout]:
        return [((math.prod(grid), *stored_shape(result.shape)), result.dtype) for result in self.saved]

    def is_current(self) -> bool:
        return all(guard.holds() for guard in self.guards)

    def with_stores(self, program: Program, arrays: Sequence[Buffer]) -> Program | None:
        """None if it is not the program that they were chosen for."""
        if not self.is_current() or list_results(program) != self.results:
            return None
        return store_results(program, dict(zip(self.chosen, arrays, strict=True)))


class StaleSelection(Exception):
    """The kernel has changed, as when a global that it reads has."""


def select(
    kernel: Kernel, plain: Specialisation, integers: Mapping[int, int], max_arrays: int | None
) -> Selection | None:
    """`plain` is the kernel's own code for a launch with these integers."""
    program = plain.translation.unoptimised
    if not (has_tiles(program) and (results := list_results(program))):
        return None
    try:
        trial = _Trial(kernel.python_function, kernel._parameters, plain.signature, integers, **kernel._options)
    except CompileError:  # the backward launch reports it, if it is asked for such a gradient
        return None
    is_useful = trial.needed and trial.results == results
    return Selection(results, trial.needed, plain.guards, max_arrays) if is_useful else None


class _Trial(Specialisation):
    """It sees the program as the backward kernel will, and has no code."""

    def _translate(
        self, function: FunctionType, parameters: Parameters, program: Program, arguments: dict[str, Any]
    ) -> tuple[Program, set[str]]:
        program.marks_derivatives = True
        program, written = super()._translate(function, parameters, program, arguments)
        self.results, self.needed = list_results(program), needed_results(program, self._assumed)
        return replace(program, body=[], marks_derivatives=False), written


class SavingKernel(ExtendedKernel):
    """The forward kernel, with an array for each saved result."""

    def __init__(self, forward: Kernel, selection: Selection) -> None:
        self.selection = selection
        super().__init__(forward, forward.__name__, [f"saved_{result.name}" for result in selection.saved])

    def _compile(self, signature: Signature, integers: Mapping[int, int] | None) -> Specialisation:
        return _SavingSpecialisation(self, signature, integers)


class _SavingSpecialisation(Specialisation):
    def __init__(self, kernel: SavingKernel, signature: Signature, integers: Mapping[int, int] | None) -> None:
        self._forward, self._selection = kernel.forward, kernel.selection
        super().__init__(kernel.python_function, kernel._parameters, signature, integers, **kernel._options)

    def _translate(
        self, function: FunctionType, parameters: Parameters, program: Program, arguments: dict[str, Any]
    ) -> tuple[Program, set[str]]:
        forward, count = self._forward, len(self._selection.chosen)
        own = dict(list(arguments.items())[count:])
        program, written = super()._translate(forward.python_function, forward._parameters, program, own)
        if (saving := self._selection.with_stores(program, list(arguments.values())[:count])) is None:
            raise StaleSelection
        return saving, written | set(list(arguments)[:count])
