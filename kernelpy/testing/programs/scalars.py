"""Typed numbers and arrays for CPython to run a kernel on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import reduce
from typing import Any

from numpy.typing import NDArray

from kernelpy.ir.types import DType, as_dtype, bool_, i32
from kernelpy.testing.programs.arithmetic import ON_BITS, ON_FLOATS, ON_NUMBERS, converted
from kernelpy.testing.programs.promotion import promoted, with_literal

default_float: ContextVar[DType] = ContextVar("default_float")

OPERATIONS = ON_BITS | ON_NUMBERS | ON_FLOATS


class Scalar:
    __slots__ = ("dtype", "number")

    def __init__(self, dtype: DType, source: Any) -> None:
        self.dtype = dtype
        self.number = converted(_number(source), dtype)

    def __bool__(self) -> bool:
        return bool(self.number)

    def __index__(self) -> int:
        return operator.index(self.number)


def _number(operand: Any) -> Any:
    return operand.number if isinstance(operand, Scalar) else operand


def _promote(a: DType, b: DType) -> DType:
    dtype = promoted(a, b)
    if dtype is None:
        raise TypeError(f"{a} and {b} have no common type")
    return dtype


def common_type(*operands: Any) -> DType:
    dtype = reduce(_promote, [operand.dtype for operand in operands if isinstance(operand, Scalar)])
    for operand in operands:
        if not isinstance(operand, Scalar):
            dtype = with_literal(dtype, operand, default_float.get())
    return dtype


def _numbers(operands: tuple[Any, ...], dtype: DType) -> list[Any]:
    return [x.number if isinstance(x, Scalar) and x.dtype is dtype else converted(_number(x), dtype) for x in operands]


def operation(name: str) -> Callable[..., Scalar]:
    def apply(*operands: Any) -> Scalar:
        dtype = common_type(*operands)
        if name in ON_FLOATS and not dtype.is_float:
            dtype = default_float.get()
        elif name in ON_NUMBERS and dtype is bool_:
            dtype = i32
        return Scalar(dtype, OPERATIONS[name](dtype, *_numbers(operands, dtype)))

    return apply


def _comparison(name: str) -> Callable[..., Scalar]:
    return lambda *operands: Scalar(bool_, getattr(operator, name)(*_numbers(operands, common_type(*operands))))


def _reflected(apply: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return lambda right, left: apply(left, right)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Scalar, f"__{_name}__", operation(_name))
    setattr(Scalar, f"__r{_name}__", _reflected(operation(_name)))
for _name in ("neg", "pos", "invert"):
    setattr(Scalar, f"__{_name}__", operation(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Scalar, f"__{_name}__", _comparison(_name))


class Array:
    """A NumPy array whose elements and lengths are `Scalar`s."""

    def __init__(self, elements: NDArray[Any]) -> None:
        self.elements = elements
        self.dtype = as_dtype(elements.dtype)

    @property
    def shape(self) -> tuple[Scalar, ...]:
        return tuple(Scalar(i32, length) for length in self.elements.shape)

    def __getitem__(self, index: Any) -> Any:
        found = self.elements[_indices(index)]
        return Array(found) if found.ndim else Scalar(self.dtype, found.item())

    def __setitem__(self, index: Any, value: Any) -> None:
        self.elements[_indices(index)] = Scalar(self.dtype, value).number

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self.elements)))


def _indices(index: Any) -> tuple[int | slice, ...]:
    items = index if isinstance(index, tuple) else (index,)
    return tuple(item if isinstance(item, slice) else operator.index(item) for item in items)
