"""The grid and the arguments of an array program."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple, TypeVar

from kernelpy.ir.types import DTYPES, DType, f32, f64, i8, i16, i32, u8, u16
from kernelpy.testing.programs.program import Data, Fill, Grade

T = TypeVar("T")

PIXELS = (u8, u8, u8, i8, u16, i16)
CHANNELS = ((2,), (3,), (3,), (3,), (4,), (5,), (9,), (2, 2), (3, 3))


class Span(NamedTuple):
    """An integer expression, with the least and the greatest value that it may have."""

    text: str
    low: int
    high: int


class Axis(NamedTuple):
    position: Span  # which is in range
    length: str
    size: int  # the value of `length`


@dataclass
class Plan:
    random: Random
    layout: str  # "C", "Fortran" or "mixed"
    axes: tuple[Axis, ...] = ()
    steps: int = 1  # about how many iterations a thread has time for in each piece
    arguments: dict[str, Any] = field(default_factory=dict)
    preamble: list[str] = field(default_factory=list)
    _numbers: itertools.count[int] = field(default_factory=itertools.count)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def define(self, stem: str, value: object) -> str:
        """Names a value at the top of the kernel."""
        name = self.name(stem)
        self.preamble.append(f"{name} = {value}")
        return name

    def dtype(self) -> DType:
        return self.pick(*self.pick(PIXELS, (f32, f32, f32, f64, i32), (f32, i32), DTYPES))

    def position(self) -> str:
        return self.pick(*self.axes).position.text

    def integer(self, stem: str, *values: int) -> Span:
        """Adds an `int` argument."""
        name, value = self.name(stem), self.pick(*values)
        self.arguments[name] = value
        return Span(name, value, value)

    def length(self, size: int, *shapes: str) -> str:
        """One of the ways to know a length. A literal 0 would be refused as a divisor."""
        way = self.pick("argument", *["shape"] * 3 * bool(shapes), *["literal"] * (1 + (size < 10)) * bool(size))
        if way == "argument":
            return self.integer("n", size).text
        return self.define("n", self.pick(*shapes)) if way == "shape" else str(size)

    def array(self, stem: str, dtype: DType, shape: tuple[int, ...], fill: Fill | None = None) -> str:
        """Adds an array argument."""
        name, layout = self.name(stem), self.layout
        if layout == "mixed":
            layout = "C" if fill is Fill.ASCENDING else self.pick("C", "Fortran", "padded", "sliced", "sliced")
        is_sliced = layout == "sliced"
        steps = tuple(self.pick(1, 1, 1, -1, -1, 2, 3, -2) if is_sliced else 1 for _ in shape)
        is_transposed = layout == "Fortran" or (is_sliced and self.chance(0.25))
        margin = self.pick(0, 0, 1, 3) if is_sliced else 0
        # A NaN would hide the rest of a long sum, so floats seldom have edge cases.
        fill = fill or self.pick(*[Fill.VARIED] * 4, Fill.EDGE_CASES, *[Fill.EXTREMES, Fill.SMALL] * dtype.is_integer)
        grade = Grade.PORTABLE if stem in ("out", "table") else None
        seed = self.random.randrange(1000)
        if fill is not Fill.ASCENDING and self.chance(0.12):
            slices, shape = zip(*map(self._slice, shape), strict=True)
            self.preamble.append(f"{name} = {name}[{', '.join(slices)}]")
        self.arguments[name] = Data(dtype, shape, steps, is_transposed, margin, fill, seed, grade, layout != "padded")
        return name

    def _slice(self, count: int) -> tuple[str, int]:
        """A slice that keeps so many elements, and the length of the axis that it takes them from."""
        step, before, after = self.pick(1, 1, 1, 2, -1, -3), self.pick(0, 1, 2), self.pick(0, 0, 1)
        length = before + max(0, (count - 1) * abs(step) + 1) + after
        first, last = self.pick(before, before - length), self.pick(-after or length + 7, length - after)
        bounds = (first, last) if step > 0 else (last - 1, first - 1 if before else -length - 1)
        known = (self.integer("k", number).text if self.chance(0.3) else str(number) for number in (*bounds, step))
        return (":".join(known), length) if count else (":0", length)
