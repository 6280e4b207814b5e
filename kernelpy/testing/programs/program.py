"""A generated program: source, launch and arguments, all of which can be printed as Python."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from kernelpy.ir.types import PACK_BYTES, DType, bool_

_AnyArray = TypeVar("_AnyArray", NDArray[Any], kp.Array)
_EDGE_CASE_SHARE = 0.12
TINY = 4  # every type holds the sum of two whole numbers up to this


class Grade(enum.IntEnum):
    """How reproducible a value is: on which devices it has the same bits, if all NaNs count as equal."""

    PORTABLE = 0  # everywhere, but that WebGPU may lose the sign of a zero
    IEEE = 1  # everywhere but on WebGPU
    LIBRARY = 2  # on cpu and cuda; and in the two oracles, which round the result in double precision
    BOUNDED = 3  # nowhere, as with a sum in any order

    def __repr__(self) -> str:
        return f"Grade.{self.name}"


class Fill(enum.Enum):
    TINY = enum.auto()  # whole numbers up to `TINY`, of either sign
    SMALL = enum.auto()  # whole numbers that any type adds exactly
    SMOOTH = enum.auto()  # floats near 1, and small integers
    VARIED = enum.auto()
    EDGE_CASES = enum.auto()  # with the ends of the type, zeros, infinities and NaN
    SUBNORMAL = enum.auto()  # with subnormals too
    EXTREMES = enum.auto()  # mostly the ends of an integer type, so that a sum of a few reaches the ends of its range
    ASCENDING = enum.auto()  # where each row of a sparse matrix starts

    def __repr__(self) -> str:
        return f"Fill.{self.name}"


@dataclass(frozen=True)
class Data:
    """An array argument: a view of a block of random numbers."""

    dtype: DType
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    is_transposed: bool
    margin: int  # elements before the view, along each axis
    fill: Fill
    seed: int
    grade: Grade | None  # of what the program writes in it, if anything
    is_packed: bool = False  # otherwise the last axis is padded

    def block(self) -> NDArray[Any]:
        lengths = [self.margin + length * abs(step) for length, step in zip(self.shape, self.steps, strict=True)]
        if not self.is_packed:
            lengths[-1] += -lengths[-1] % (PACK_BYTES // self.dtype.itemsize)  # aligned rows let a GPU merge threads
        shape = lengths[::-1] if self.is_transposed else lengths
        return _numbers(self.dtype, math.prod(shape), self.fill, np.random.RandomState(self.seed)).reshape(shape)

    def view(self, block: _AnyArray) -> _AnyArray:
        spans = [
            slice(self.margin, self.margin + n * abs(step)) for n, step in zip(self.shape, self.steps, strict=True)
        ]
        strides = [slice(None, None, step) for step in self.steps]
        return (block.T if self.is_transposed else block)[tuple(spans)][tuple(strides)]

    def __repr__(self) -> str:
        return f"Data(kp.{', '.join(repr(getattr(self, field.name)) for field in fields(self))})"


@dataclass(frozen=True)
class Program:
    source: str  # its last function, `generated`, is the kernel
    grid: tuple[int, ...]
    workgroup: tuple[int, ...] | None
    checked: bool
    arguments: Mapping[str, Any]  # `Data` and numbers
    is_smooth: bool = False  # so its gradient is what is checked
    fills_gpu: bool = False  # a GPU compiles it as it would a launch of millions of threads
    has_tiles: bool = False  # so NumPy is its oracle, and the sign of a zero may depend on the order of a sum
    has_rows: bool = False  # operations on whole ones, so NumPy is its oracle
    has_vectors: bool = False  # which work in plain Python, so that is its oracle

    @cached_property
    def kernel(self) -> kp.Kernel:
        return kp.kernel_from_source(self.source, workgroup=self.workgroup, checked=self.checked)

    @property
    def arrays(self) -> dict[str, Data]:
        return {name: argument for name, argument in self.arguments.items() if isinstance(argument, Data)}

    @property
    def is_complex(self) -> bool:
        return any(data.dtype.is_complex for data in self.arrays.values())

    def blocks(self) -> dict[str, NDArray[Any]]:
        return {name: data.block() for name, data in self.arrays.items()}

    def bound_to(self, blocks: Mapping[str, Any]) -> list[Any]:
        """The arguments of a launch that works on these blocks."""
        return [value.view(blocks[name]) if name in blocks else value for name, value in self.arguments.items()]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles its own kernel."""
        return Program, tuple(getattr(self, field.name) for field in fields(self))

    def __repr__(self) -> str:
        arguments = "".join(f"        {name}={value!r},\n" for name, value in self.arguments.items())
        launch = f"grid={self.grid}, workgroup={self.workgroup}, checked={self.checked}"
        launch += ", is_smooth=True" * self.is_smooth + ", fills_gpu=True" * self.fills_gpu
        launch += ", has_tiles=True" * self.has_tiles + ", has_rows=True" * self.has_rows
        launch += ", has_vectors=True" * self.has_vectors
        return (
            f'Program(\n    """\n{self.source.strip()}\n""",\n    {launch},\n    arguments=dict(\n{arguments}    ),\n)'
        )


def edge_case_numbers(dtype: DType) -> list[Any]:
    """The values of a number type at which operations are most often wrong, apart from subnormals."""
    if dtype.is_integer:
        halfway = 1 << dtype.bits // 2
        edges = [dtype.min, dtype.min + 1, dtype.max, dtype.max - 1, dtype.max // 2 + 1, halfway, halfway - 1]
        return [0, 1, dtype.bits - 1, dtype.bits, *edges, *[-1, -2] * (dtype.kind == "i")]
    edges = [0.0, 0.5, 1.5, 2.5, 128.0, 2.0**15, 2.0**31, 2.0**32, 2.0**63, dtype.max]
    return [
        math.nan,
        *[math.inf, -math.inf] * dtype.has_infinity,
        *(sign * x for x in edges if x <= dtype.max for sign in (1, -1)),
    ]


def _numbers(dtype: DType, count: int, fill: Fill, random: np.random.RandomState) -> NDArray[Any]:
    if dtype.is_complex:
        return np.asarray(dtype(*(_numbers(dtype.real, count, fill, random) for _ in range(2))))
    numbers: NDArray[Any] = random.randint(0, 2 if dtype is bool_ else 16, count).astype(dtype.dtype)
    if fill is Fill.TINY:
        return np.asarray(random.randint(-TINY * (dtype.kind != "u"), TINY + 1, count).astype(dtype.dtype))
    if fill is Fill.ASCENDING:
        return np.cumsum(random.choice([0, 0, 1, 2, 3, 5, 8, 9, 17, 35], count)).astype(dtype.dtype)
    if fill is Fill.SMOOTH and dtype.is_float:
        return np.asarray((random.uniform(0.25, 1.5, count) * random.choice([1, 1, -1], count)).astype(dtype.dtype))
    if fill in (Fill.SMALL, Fill.SMOOTH) or dtype is bool_:
        return numbers
    if dtype.is_float:
        sizes = random.uniform(0.25, 2, count) * random.choice([1, -1, 3, -3, 20, -0.2], count)
        numbers = sizes.astype(dtype.dtype)
    else:
        any_bits = np.frombuffer(random.bytes(count * dtype.itemsize), dtype.dtype)
        numbers = any_bits >> random.choice([0, 0, dtype.bits // 2, dtype.bits - 5], count).astype(dtype.dtype)
    if fill is Fill.EXTREMES and dtype.is_integer:
        ends = np.array([dtype.min, dtype.max], dtype.dtype)[random.randint(2, size=count)]
        return np.where(random.rand(count) < 0.8, ends, numbers)
    if fill is not Fill.VARIED:
        edge_cases = edge_case_numbers(dtype)
        if fill is Fill.SUBNORMAL and dtype.is_float:
            least_normal = float(ml_dtypes.finfo(dtype.dtype).tiny)  # type: ignore[no-untyped-call]
            edge_cases += [least_normal * factor for factor in (1, -1.5, 0.75, -0.25, 2**-7)]
        chosen = random.rand(count) < _EDGE_CASE_SHARE
        numbers[chosen] = np.array(edge_cases, dtype.dtype)[random.randint(len(edge_cases), size=chosen.sum())]
    return np.asarray(numbers)
