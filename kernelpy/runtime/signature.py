"""What a specialisation knows of a call, and the layout of the argument block that follows from it.

The block is a row of 8-byte slots: the grid, then each argument in turn. A scalar takes one slot. An
array takes its address, its shape, and its strides in elements. Constants and aliases take none.
A complex scalar is two floats, and a complex array is its floats, with one more axis.

    scale[1000](2.0, x), where x has the shape (10, 100)   ->   1000 | 2.0 | address, 10, 100, 100, 1
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelpy.ir.complex import ComplexParam
from kernelpy.ir.nodes import Buffer, Param, Program, Space, Value, const
from kernelpy.ir.types import ArrayType, DType, Layout, PythonType, fixed, i32, i64

USUAL_SIZE_LIMIT = 2**29  # it leaves room to prove that an index such as `2 * i + 1` does not overflow


@dataclass(frozen=True)
class Constant:
    key: Hashable
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Alias:
    """The same array as an earlier argument."""

    position: int


ArgumentType = ArrayType | DType | Constant | Alias


class Signature(NamedTuple):
    arguments: tuple[ArgumentType, ...]
    grid_rank: int
    workgroup: tuple[int, ...] | None
    size_limit: int
    default_float: DType
    is_for_gpu: bool = False

    @property
    def default_int(self) -> DType:
        return index_type(self.size_limit)


def size_limit(shapes: Iterable[Sequence[int]]) -> int:
    """The least of three bounds that no length and no size exceeds."""
    largest = max(max((math.prod(shape), *shape)) for shape in shapes)
    return next(limit for limit in (USUAL_SIZE_LIMIT, i32.max, i64.max) if largest <= limit)


def index_type(size_limit: int) -> DType:
    return i32 if size_limit <= i32.max else i64


def declare(name: str, signature: Signature, names: Sequence[str]) -> tuple[Program, dict[str, Any]]:
    """A program with an empty body, and what each parameter stands for in it."""
    slots = itertools.count()

    def sizes(stem: str, count: int) -> tuple[Value, ...]:
        return tuple(Param(signature.default_int, next(slots), True, name=f"{stem}{axis}") for axis in range(count))

    def array(name: str, type: ArrayType) -> Buffer:
        is_complex = type.dtype.is_complex
        rank = type.ndim + is_complex
        slot, shape = next(slots), sizes(f"{name}_shape", rank)
        offset = i64 if type.far else i32
        strides: list[Value] = [Param(offset, next(slots), name=f"{name}_stride{axis}") for axis in range(rank)]
        if is_complex:
            shape, strides[-1] = (*shape[:-1], const(signature.default_int, 2)), const(offset, 1)
        if type.ndim and type.layout >= Layout.ROWS:
            strides[type.ndim - 1] = const(offset, 1 + is_complex)
        return Buffer(type.dtype.real, name, Space.GLOBAL, shape, tuple(strides), type, slot, is_complex)

    def scalar(name: str, type: DType) -> Param:
        if not type.is_complex:
            return Param(fixed(type), next(slots), is_python=isinstance(type, PythonType), name=name)
        real, imag = scalar(f"{name}_re", type.real), scalar(f"{name}_im", type.real)
        imag.part = 1
        return ComplexParam(fixed(type), real.slot, name=name, parts=(real, imag))

    grid = sizes("grid", signature.grid_rank)
    arguments: dict[str, Any] = {}
    for parameter, type in zip(names, signature.arguments, strict=True):
        if isinstance(type, Alias):
            arguments[parameter] = arguments[names[type.position]]
        elif isinstance(type, Constant):
            arguments[parameter] = type.value
        elif isinstance(type, DType):
            arguments[parameter] = scalar(parameter, type)
        else:
            arguments[parameter] = array(parameter, type)
    arrays = tuple(dict.fromkeys(value for value in arguments.values() if isinstance(value, Buffer)))
    return Program(name, [], grid, signature.workgroup, arrays, next(slots), signature.size_limit), arguments
