"""Lets a kernel treat the state of a reduction alike, whether it is a number or a pair of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.operands import Place, Shape
from kernelpy.lib.reducers import Function


class Pair(NamedTuple):
    """Two numbers; or two arrays, which hold a pair at each index."""

    first: Any
    second: Any


def empty(place: Place, shape: Shape, dtype: kp.DType, second: kp.DType | None) -> Any:
    first = place.empty(shape, dtype)
    return first if second is None else Pair(first, place.empty(shape, second))


def first(arrays: Any) -> Any:
    return arrays.first if isinstance(arrays, Pair) else arrays


# The rest runs in kernels.


def each(function: Function, *states: Any) -> Any:
    """`function` of numbers, or of the matching members of pairs."""
    if isinstance(states[0], Pair):
        return Pair(*(function(*parts) for parts in zip(*states, strict=True)))
    return function(*states)


def load(arrays: Any, index: Any) -> Any:
    return each(lambda array: array[index], arrays)


def store(arrays: Any, index: Any, state: Any) -> None:
    def write(array: Any, value: Any) -> None:
        array[index] = value

    each(write, arrays, state)


def where(condition: Any, a: Any, b: Any) -> Any:
    return each(lambda x, y: kp.where(condition, x, y), a, b)


def shuffle(state: Any, lane: Any) -> Any:
    return each(lambda part: kp.subgroup_shuffle(part, lane), state)
