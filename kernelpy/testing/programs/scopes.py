"""What the generator knows of the whole program, and of the place where it is writing.

Every program has `n`, a positive i32 argument; `large`, a Python integer; `long`, a long array; `me`, which numbers the
threads; and `trace`, a u32 hash of what a thread has computed. In a workgroup it also has `t` and `group`, the flat
positions in it and of it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

from kernelpy.ir.types import DTYPES, DType, f64
from kernelpy.testing.programs.program import Data, Fill, Grade

T = TypeVar("T")


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: DType
    grade: Grade
    is_uniform: bool = False  # the same in all the threads of a workgroup


@dataclass(frozen=True)
class Table:
    """The elements of an array that start with the indices `fixed`, and go on along axes of these `lengths`."""

    name: str
    dtype: DType
    grade: Grade
    fixed: tuple[str, ...] = ()
    lengths: tuple[str, ...] = ()
    is_uniform: bool = False


@dataclass(frozen=True)
class Accumulator:
    """A table that threads contend for. All apply one atomic, so that their order does not matter."""

    table: Table
    atomic: str  # such as "add" or "+="


@dataclass(frozen=True)
class Scope:
    variables: tuple[Variable, ...] = ()
    assignable: tuple[Variable, ...] = ()
    tables: tuple[Table, ...] = ()  # that no thread is writing
    owned: tuple[Table, ...] = ()  # that no other thread touches
    accumulators: tuple[Accumulator, ...] = ()
    jumps: tuple[Callable[[Scope], str], ...] = ()  # each writes a way out
    depth: int = 0  # how much deeper statements may nest
    is_converged: bool = False  # all the threads of a workgroup come here together
    is_uniform: bool = False  # expressions must be the same in all of them


@dataclass
class Plan:
    random: Random
    grid: tuple[int, ...]  # rounded up to whole workgroups
    workgroup: tuple[int, ...] | None
    is_elementwise: bool  # without loops, and mostly reading and writing at the thread's position
    deciding: Grade  # the worst grade of float that may decide an integer or a branch; no value has a better one
    default_float: DType
    palette: Sequence[DType]  # the types that it mostly uses
    statements_left: int
    arguments: dict[str, Any] = field(default_factory=dict)
    preamble: list[str] = field(default_factory=list)
    _numbers: itertools.count[int] = field(default_factory=itertools.count)

    @property
    def position(self) -> tuple[str, ...]:
        return ("i", "j", "k")[: len(self.grid)]

    @property
    def group_threads(self) -> int:
        return math.prod(self.workgroup or ())

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def weighted(self, weights: Mapping[T, float]) -> T:
        return self.random.choices(list(weights), list(weights.values()))[0]

    def dtype(self, among: Sequence[DType] = DTYPES) -> DType:
        favourites = [dtype for dtype in self.palette if dtype in among]
        return self.random.choice(favourites if favourites and self.chance(0.8) else among)

    def argument_type(self, among: Sequence[DType] = DTYPES) -> DType:
        """An f64 argument would change the default float."""
        return self.dtype([dtype for dtype in among if dtype is not f64 or self.default_float is f64])

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def define(self, stem: str, value: str) -> str:
        """Names a value at the top of the kernel."""
        name = self.name(stem)
        self.preamble.append(f"{name} = {value}")
        return name

    def shared(self, dtype: DType, shape: int | tuple[int, ...]) -> str:
        return self.define("shared", f"kp.shared({shape}, kp.{dtype})")

    def array(self, stem: str, dtype: DType, shape: tuple[int, ...], fill: Fill, grade: Grade | None = None) -> str:
        """Adds an array argument."""
        name, is_plain = self.name(stem), self.chance(0.9 if self.is_elementwise else 0.5)
        steps = tuple(1 if is_plain else self.pick(1, 1, -1, 2, -3) for _ in shape)
        is_transposed, margin = (False, 0) if is_plain else (self.chance(0.4), self.pick(0, 1, 3))
        seed = self.random.randrange(1000)
        self.arguments[name] = Data(dtype, shape, steps, is_transposed, margin, fill, seed, grade)
        return name
