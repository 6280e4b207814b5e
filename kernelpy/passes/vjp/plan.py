"""The launches that make up a backward pass, and the arrays that they pass to each other."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelpy.analysis import symbolic
from kernelpy.analysis.effects import buffers
from kernelpy.analysis.integer_bounds import argument_term
from kernelpy.analysis.symbolic import Term
from kernelpy.ir.nodes import Buffer, Param, Program, Space, Value, const, constants
from kernelpy.ir.types import DType


class Stage(NamedTuple):
    program: Program  # it may use any array, parameter or length of the backward kernel, and any temporary
    grid: tuple[Term, ...]


@dataclass
class Plan:
    """Its lengths are expressions in the integers of a launch."""

    forward: Program
    stages: list[Stage] = field(default_factory=list)
    temporaries: dict[Buffer, tuple[Term, ...]] = field(default_factory=dict)  # they start uninitialised
    arguments: dict[Param, Term] = field(default_factory=dict)  # lengths that the host works out
    # The first length of each of these temporaries is the one element of another, which an earlier stage leaves there.
    counted: dict[Buffer, Buffer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._slots = itertools.count(self.forward.slots)

    @property
    def is_one_launch(self) -> bool:
        """Whether it is an ordinary kernel, on the grid of the forward one."""
        return not self.temporaries and [stage.program.grid for stage in self.stages] == [self.forward.grid]

    def drop_unused_temporaries(self) -> None:
        used = {array for stage in self.stages for array in buffers(stage.program.body, Space.GLOBAL)}
        self.temporaries = {array: shape for array, shape in self.temporaries.items() if array in used}

    def length(self, size: Value) -> Term:
        return argument_term(self.forward, size) if isinstance(size, Param) else constants([size])[0]

    def threads(self) -> Term:
        """Of the forward kernel."""
        return symbolic.product(map(self.length, self.forward.grid))

    def on_forward_grid(self, program: Program) -> Stage:
        return Stage(program, tuple(map(self.length, self.forward.grid)))

    def size(self, name: str) -> Param:
        """A new length, of a stage's grid or of a temporary."""
        return Param(self.forward.grid[0].dtype, next(self._slots), is_size=True, name=name)

    def argument(self, name: str, length: Term) -> Value:
        self.arguments[size := self.size(name)] = length
        return size

    def temporary(self, name: str, dtype: DType, shape: Sequence[Term]) -> Buffer:
        lengths = tuple(self.size(f"{name}_shape{axis}") for axis in range(len(shape)))
        # The strides are those of the array that a launch allocates.
        array = Buffer(dtype, name, Space.GLOBAL, lengths, tuple(const(length.dtype, 0) for length in lengths))
        array.slot, self.temporaries[array] = next(self._slots), tuple(shape)
        return array
