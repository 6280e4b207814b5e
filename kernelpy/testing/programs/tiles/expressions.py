"""Writes tiles of a given shape and type. One of a narrow type stays within `TINY`, and one of 32 bits may grow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple, TypeVar

from kernelpy.ir.types import DType, bf16, f8e4m3, f8e5m2, f16, f32, i8, i16, i32, u8
from kernelpy.testing.programs.program import TINY
from kernelpy.testing.programs.reducible import optional

T = TypeVar("T")
Shape = tuple[int, int]

KINDS = 3  # of thread: those whose numbers are equal modulo this take the same paths
WIDE = (f32, i32)
_MOST_ELEMENTS = 2304
_ANY_LENGTHS = (2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 20, 24, 32, 33, 40, 70)
_TENSOR_LENGTHS = ((16, 32), (16, 32, 8), (16, 32, 48), (16, 32, 64), (16, 32, 72), (16, 80), (16, 128), (16, 144))
_NARROW = (f16, bf16, i8, i8, u8, i16, f8e4m3, f8e5m2)
_FOR_TENSOR_CORES = (f16, bf16, f16, bf16, i8, u8, f8e4m3, f8e5m2)
# All are associative, and only the first commutes. The last is a sum that starts again wherever its flag is set.
_OF_TILES = ("kp.max", "lambda a, b: kp.where(b != 0, b, a)", "lambda a, b: a")
_OF_PAIRS = "lambda a, b: (kp.where(b[1], b[0], a[0] + b[0]), a[1] | b[1])"


class Variable(NamedTuple):
    name: str
    shape: Shape
    dtype: DType


class Expressions:
    def __init__(self, random: Random, *, for_tensor_cores: bool) -> None:
        self.random, self.for_tensor_cores = random, for_tensor_cores
        self.lengths: Sequence[int]
        if for_tensor_cores:
            self.lengths, self.narrow = self.pick(*_TENSOR_LENGTHS), self.pick(*_FOR_TENSOR_CORES)
        else:
            self.lengths = (self.pick(*_ANY_LENGTHS[:-1]), *random.sample(_ANY_LENGTHS, random.randint(0, 2)))
            self.narrow = self.pick(*_NARROW)
        self.dtypes = (*WIDE, self.narrow)
        self.variables: list[Variable] = []
        self.counters: list[str] = []

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def one_of(self, **weights: float) -> Any:
        """One of the methods that are named."""
        return getattr(self, *self.random.choices(list(weights), list(weights.values())))

    # Single numbers, and views of arrays

    def varying(self) -> str:
        return self.pick("kind", *self.counters)

    def start(self) -> str:
        step = 8 if self.for_tensor_cores and self.chance(0.7) else 1
        fixed = self.pick(0, 0, 0, step, -step, step * self.random.randint(-5, 5))
        return f"{step * self.pick(1, -1, 2)} * {self.varying()} + {fixed}" if self.chance(0.4) else str(fixed)

    def number(self, dtype: DType) -> str:
        return self.pick("0", "1", "2" if dtype.kind == "u" else "-3", "kind")

    def length(self, *beside: int) -> int:
        fitting = [n for n in self.lengths if n * max(beside, default=1) <= _MOST_ELEMENTS]
        return self.pick(*fitting) if self.chance(0.9) and fitting else 1

    def shape(self) -> Shape:
        height = self.length()
        return height, self.length(height)

    def slice(self) -> str:
        step = self.pick("", "", "", "2", "-1", "-3", f"{self.varying()} + 1", f"2 * {self.varying()} - 1")
        bounds = self.pick("", "1", "3", self.varying()), self.pick("", "", "-2", "9", "500", f"11 - {self.varying()}")
        return ":".join([*(bounds[::-1] if step.startswith("-") else bounds), step])

    def place(self, array: str, axes: int) -> str:
        """The array, or a slice of it, and an origin."""
        origin = self.start() if axes == 1 else f"({self.start()}, {self.start()})"
        slices = optional(f"[{', '.join(self.slice() for _ in range(axes))}]", "") * self.chance(0.2)
        return f"{array}{slices}, {origin}"

    def mask(self, shape: Shape) -> str:
        rows, columns, varying = f"kp.tile.rows({shape[0]})", f"kp.tile.columns({shape[1]})", self.varying()
        masks = f"{columns} <= {rows} + {varying}", f"{rows} % 3 == 1", f"{columns} > {varying}", f"{varying} != 1"
        return self.pick(*masks) if self.chance(0.8) else f"{self.tile(shape, self.pick(*self.dtypes), 0)} > 0"

    def maybe_mask(self, shape: Shape) -> str:
        return optional(f", mask={self.mask(shape)}", "") if self.chance(0.15) else ""

    # Tiles

    def tile(self, shape: Shape, dtype: DType, depth: int) -> str:
        if self.chance(0.3 if depth else 0.7):
            names = [name for name, *kind in self.variables if kind == [shape, dtype]]
            names += [f"{name}.T" for name, *kind in self.variables if kind == [shape[::-1], dtype]]
            if names:
                return self.pick(*names)
        if not depth:
            text = self.one_of(load=8, reload=2, constant=1, borrowed=4)(shape, dtype)
        elif self.chance(0.25):
            move = self.one_of(looked_up=0.3, sliced=1, joined=1, reshaped=0.7, indexed=0.5, scanned=1, sorted=0.7)
            text = move(shape, dtype, depth - 1)
        else:
            reduces = 6 * (1 in shape)
            step = self.one_of(arithmetic=3, chosen=2, spread=1, cast=1, transposed=1, product=5, reduction=reduces)
            text = step(shape, dtype, depth - 1)
        return optional(text, f"kp.tile.full({shape}, 1, kp.{dtype})")

    def load(self, shape: Shape, dtype: DType) -> str:
        if 1 in shape and dtype is f32 and self.chance(0.5):
            return self.window(self.pick("vector", "line[me]", "x_f32[1, :, 0]"), 1, shape, dtype)
        picks = self.pick("0", "-1", "kind % 2", *["0", "1", ":, 0", ":, :, -1"] * (not self.for_tensor_cores))
        return self.window(f"x_{dtype}[{picks}]", 2, shape, dtype)

    def gathered(self, shape: Shape, dtype: DType) -> str:
        """Rows in another order. Their columns may be runs, or wrap round."""
        array, turn, (height, width) = f"x_{dtype}[1]", *self.pick(("", shape), ("", shape), (".T", shape[::-1]))
        rows = f"(kp.tile.rows({height}) * 3 + {self.varying()}) % len({array})"
        return f"{array}[{rows}, (kp.tile.columns({width}) + {self.start()}) % {array}.shape[1]]{turn}"

    def reload(self, shape: Shape, dtype: DType) -> str:
        return self.window(f"kept_{dtype}[me]", 2, shape, dtype)

    def window(self, array: str, axes: int, shape: Shape, dtype: DType) -> str:
        turn, lengths = (".T", shape[::-1]) if self.chance(0.3) else ("", shape)
        fill = self.number(dtype) if self.chance(0.4) else 0
        return f"kp.tile.load({self.place(array, axes)}, {lengths}, {fill}{self.maybe_mask(lengths)}){turn}"

    def constant(self, shape: Shape, dtype: DType) -> str:
        return f"kp.tile.full({shape}, {self.number(dtype)}, kp.{dtype})"

    def borrowed(self, shape: Shape, dtype: DType) -> str:
        """Whatever variable can be reduced and broadcast to the shape."""
        if not self.variables:
            return self.load(shape, dtype)
        text, lengths, source = self.pick(*self.variables)
        for axis in (0, 1):
            if lengths[axis] not in (1, shape[axis]):
                text = f"kp.tile.{self.pick('min', 'max')}({text}, {axis})"
        text = converted(text, source, dtype)
        return text if lengths == shape else _fitted(f"({text} - {self.load(shape, dtype)})", dtype)

    def operands(self, shape: Shape, dtype: DType, depth: int) -> list[str]:
        """Two, of which one may be broadcast."""
        other = self.pick(shape, shape, (shape[0], 1), (1, shape[1]))
        return self.random.sample([self.tile(shape, dtype, depth), self.tile(other, dtype, depth)], 2)

    def arithmetic(self, shape: Shape, dtype: DType, depth: int) -> str:
        (a, b), operator = self.operands(shape, dtype, depth), self.pick("+", "+", "-", "*", "min", "max")
        if operator.isalpha() or (operator == "*" and dtype is f8e5m2):  # which cannot hold 9
            return f"kp.{operator.replace('*', 'max')}({a}, {b})"
        return _fitted(f"({a} {operator} {b})", dtype)

    def chosen(self, shape: Shape, dtype: DType, depth: int) -> str:
        return f"kp.where({self.mask(shape)}, {', '.join(self.operands(shape, dtype, depth))})"

    def spread(self, shape: Shape, dtype: DType, depth: int) -> str:
        """A row or a column that is broadcast by a tile whose elements make no difference."""
        line, idle = self.tile(self.pick((shape[0], 1), (1, shape[1])), dtype, depth), self.tile(shape, dtype, 0)
        return self.pick(f"({line} + {idle} * 0)", f"kp.where(kind < {KINDS}, {line}, {idle})")

    def cast(self, shape: Shape, dtype: DType, depth: int) -> str:
        source = self.pick(*(other for other in self.dtypes if other is not dtype))
        return converted(self.tile(shape, source, depth), source, dtype)

    def transposed(self, shape: Shape, dtype: DType, depth: int) -> str:
        return f"{self.tile(shape[::-1], dtype, depth)}.T"

    def product(self, shape: Shape, dtype: DType, depth: int) -> str:
        inner = self.length(*shape)
        factor = self.narrow if self.chance(0.9 if self.for_tensor_cores else 0.4) else self.pick(*WIDE)
        sides = ((shape[0], inner), 0.4), ((inner, shape[1]), 0.8 if self.for_tensor_cores else 0.4)
        left, right = (
            self.one_of(load=5, gathered=1)(lengths, factor)
            if self.chance(plain)
            else self.tile(lengths, factor, depth)
            for lengths, plain in sides
        )
        return converted(f"({left} @ {right})", total_of(factor), dtype)

    # Tiles whose elements change places

    def looked_up(self, shape: Shape, dtype: DType, depth: int) -> str:
        return converted(f"vector[{self.tile(shape, i32, depth)} % len(vector)]", f32, dtype)

    def sliced(self, shape: Shape, dtype: DType, depth: int) -> str:
        whole, slices = [], []
        for length in shape:
            first, step = self.pick(0, 0, 1, 3, 16), self.pick(1, 1, 1, -1, *[2, -2, 3] * (length <= 33))
            whole.append(first + (length - 1) * abs(step) + 1 + self.pick(0, 0, 5))
            places = range(first, whole[-1], abs(step))[:length][:: 1 if step > 0 else -1]
            slices.append(f"{places.start}:{places.stop if places.stop >= 0 else ''}:{places.step}")
        return f"{self.tile((whole[0], whole[1]), dtype, depth)}[{', '.join(slices)}]"

    def joined(self, shape: Shape, dtype: DType, depth: int) -> str:
        axis = self.pick(0, 1)
        cuts = {self.pick(shape[axis] // 2, self.random.randrange(shape[axis])) for _ in range(self.pick(1, 1, 2))}
        ends = sorted({0, shape[axis], *cuts})
        parts = [self.tile(_with(shape, axis, b - a), dtype, depth) for a, b in itertools.pairwise(ends)]
        return f"kp.tile.concat([{', '.join(parts)}], {axis})"

    def reshaped(self, shape: Shape, dtype: DType, depth: int) -> str:
        size = math.prod(shape)
        height = self.pick(*(n for n in range(1, size + 1) if size % n == 0 and max(n, size // n) <= max(*shape, 256)))
        return f"{self.tile((height, size // height), dtype, depth)}.reshape({shape[0]}, {self.pick(shape[1], -1)})"

    def indexed(self, shape: Shape, dtype: DType, depth: int) -> str:
        """By indices that are known only at run time, along one axis."""
        axis, length = self.pick(0, 1), self.length(*shape)
        indices = [f"kp.tile.rows({shape[0]})", f"kp.tile.columns({shape[1]})"]
        picks = self.pick(self.tile(shape, i32, 0), f"({indices[axis]} + {self.varying()})")
        indices[axis] = f"{picks} % {2 * length} - {length}"
        return f"{self.tile(_with(shape, axis, length), dtype, depth)}[{', '.join(indices)}]"

    def reduction(self, shape: Shape, dtype: DType, depth: int) -> str:
        axis = self.pick(*(axis for axis in (0, 1) if shape[axis] == 1))
        whole = _with(shape, axis, self.length(*shape))
        name = self.pick("sum", "sum", "min", "max", "argmin", "argmax", "reduce")
        if name == "reduce":
            return self.by_function(name, whole, dtype, depth, axis)
        text = f"kp.tile.{name}({self.tile(whole, dtype, depth)}, {axis})"
        if name.startswith("arg"):
            return converted(f"{text}.astype(kp.i32)", i32, dtype)
        return _total(text, dtype) if name == "sum" else text

    def scanned(self, shape: Shape, dtype: DType, depth: int) -> str:
        axis, name = self.pick(0, 1), self.pick("cumsum", "cumprod", "scan", "scan")
        if name == "scan":
            return self.by_function(name, shape, dtype, depth, axis)
        operand = self.tile(shape, dtype, depth)
        if name == "cumprod":
            return converted(f"kp.tile.cumprod(kp.where({operand} > 0, 1, -1).astype(kp.f32), {axis})", f32, dtype)
        return _total(f"kp.tile.cumsum({operand}, {axis})", dtype)

    def by_function(self, name: str, shape: Shape, dtype: DType, depth: int, axis: int) -> str:
        if dtype in WIDE and self.chance(0.5):
            flags = f"{self.tile(self.pick(shape, (1, shape[1])), i32, 0)} > 1"
            return f"kp.tile.{name}({_OF_PAIRS}, ({self.tile(shape, dtype, depth)}, {flags}), {axis})[0]"
        return f"kp.tile.{name}({self.pick(*_OF_TILES)}, {self.tile(shape, dtype, depth)}, {axis})"

    def sorted(self, shape: Shape, dtype: DType, depth: int) -> str:
        axis, is_reversed, gives_indices = self.pick(0, 1), self.chance(0.5), self.chance(0.5)
        if self.chance(0.5):
            operand = self.tile(shape, dtype, depth)
            text = f"kp.tile.{'arg' * gives_indices}sort({operand}, {axis}, descending={is_reversed})"
        else:
            operand = self.tile(_with(shape, axis, shape[axis] + self.pick(0, 1, 5, 16, 37)), dtype, depth)
            text = f"kp.tile.topk({operand}, {shape[axis]}, {axis}, largest={is_reversed})[{gives_indices:d}]"
        return converted(f"{text}.astype(kp.i32)", i32, dtype) if gives_indices else text


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (shape[0], length) if axis else (length, shape[1])


def total_of(dtype: DType) -> DType:
    return f32 if dtype.is_float else i32


def _total(text: str, dtype: DType) -> str:
    """A sum of `dtype`, back in that type."""
    return converted(text, total_of(dtype), dtype)


def converted(text: str, source: DType, dtype: DType) -> str:
    if source is dtype:
        return text
    return f"{text}.astype(kp.{dtype})" if dtype in WIDE else _fitted(text, dtype)


def _fitted(text: str, dtype: DType) -> str:
    """Back within `TINY`, if the type is narrow. Narrow floats come from f32, as they do in real kernels."""
    if dtype in WIDE:
        return text
    low_bits = f"({text}.astype(kp.i32) & {TINY - 1 if dtype.kind == 'u' else 2 * TINY - 1})"
    return f"({low_bits} - {TINY * (dtype.kind != 'u')}).astype(kp.{total_of(dtype)}).astype(kp.{dtype})"
