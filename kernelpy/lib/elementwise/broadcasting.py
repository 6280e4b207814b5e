"""How a kernel finds each operand's element, for a position in the shape that they all broadcast to.

Axes are merged wherever every operand allows, and then put in *groups*, one for each axis of the grid. Suppose that
two axes `(4, 3)` form one group, whose grid index is `i`. A contiguous operand is then read as `x[i]`, one of the
shape `(3,)` as `x[i % 3]`, and one that is constant as `x[()]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.operands import Operand, Place, Shape
from kernelpy.lib.schedules import unsigned

View = Callable[[Any], Operand]
Subscripts = tuple[tuple[int, int], ...]  # each is a group, and 0 for its grid index or `n` for its nth axis

ArrayDescriptor = tuple[Shape, Shape, Any, str | None]  # shape, strides, dtype, and device or None for NumPy
Descriptor = ArrayDescriptor | type  # all that a plan knows of an operand; for a scalar, its type


def describe(operand: Any) -> Descriptor:
    if type(operand) is kp.Array:
        return operand.shape, operand.strides, operand.dtype.name, operand.device.name
    if isinstance(operand, np.ndarray):
        return operand.shape, operand.strides, operand.dtype, None
    return type(operand)


def types(descriptors: Sequence[Descriptor]) -> Hashable:
    """A key for a cache of kernels, since a kernel that sees only one signature launches faster."""
    return tuple(descriptor if isinstance(descriptor, type) else descriptor[2:] for descriptor in descriptors)


def place_of(device: str | kp.Device | None, descriptors: Sequence[Descriptor]) -> Place:
    """Without any array, a `kp.Device` asks for a `kp.Array`."""
    for x in descriptors:
        if isinstance(x, type) and not issubclass(x, int | float | complex | np.generic):
            raise TypeError(f"an operand must be a NumPy array, a kp.Array or a number, not a {x.__name__}")
    homes = [descriptor[3] for descriptor in descriptors if isinstance(descriptor, tuple)]
    place = Place.among(device, [kp.device(home) for home in homes if home])
    return place._replace(returns_numpy=False) if isinstance(device, kp.Device) and not homes else place


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # of each operand; 0 where it is constant

    def continues(self, outer: Axis) -> bool:
        return outer.strides == tuple(stride * self.length for stride in self.strides)


def axes_of(shape: Shape, descriptors: Sequence[Descriptor]) -> list[Axis]:
    columns = [broadcast_strides(*x[:2], shape) if isinstance(x, tuple) else (0,) * len(shape) for x in descriptors]
    return [Axis(length, tuple(column[axis] for column in columns)) for axis, length in enumerate(shape)]


@lru_cache(1024)
def broadcast_strides(own: Shape, strides: Shape, shape: Shape) -> Shape:
    missing = len(shape) - len(own)
    if missing < 0 or any(n not in (1, wanted) for n, wanted in zip(own, shape[missing:], strict=True)):
        raise ValueError(f"an operand of shape {own} does not broadcast to the shape {shape}")
    return *[0] * missing, *(0 if n == 1 else stride for n, stride in zip(own, strides, strict=True))


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """As few axes as walk the same elements in the same order."""
    result: list[Axis] = []
    for axis in axes:
        if result and axis.length != 1 and axis.continues(result[-1]):
            result[-1] = Axis(result[-1].length * axis.length, axis.strides)
        elif axis.length != 1:
            result.append(axis)
    return result


def merged_axes(shape: Shape, strides: Shape) -> list[Axis]:
    return merged(Axis(length, (stride,)) for length, stride in zip(shape, strides, strict=True))


class Indexing(NamedTuple):
    """What a kernel is compiled for. Its arguments are the operands, and then the divisors."""

    divisions: tuple[int, ...]  # in each group
    subscripts: tuple[Subscripts | None, ...]  # for each operand; None for a scalar


def indices(indexing: Indexing, position: Any, arguments: Any) -> tuple[Any, ...]:
    """In a kernel: each operand's index, or None for a scalar."""
    divisions, subscripts = indexing
    divisors = arguments[len(subscripts) :]
    numbers: tuple[Any, ...] = ()
    for number, count in zip(position, divisions, strict=True):
        rest, inner = unsigned(number), ()
        for divisor in reversed(divisors[:count]):
            rest, inner = rest // rest.dtype(divisor), (rest % rest.dtype(divisor), *inner)  # type: ignore[assignment]
        numbers, divisors = (*numbers, (number, rest, *inner)), divisors[count:]
    return tuple(None if own is None else tuple(numbers[group][part] for group, part in own) for own in subscripts)


def elements(operands: Any, index_tuples: Any) -> tuple[Any, ...]:
    """In a kernel: what the operands hold at those indices."""
    return tuple(x if index is None else x[index] for x, index in zip(operands, index_tuples, strict=False))


class IterationSpace(NamedTuple):
    indexing: Indexing
    lengths: Shape  # of the groups
    divisors: Shape
    views: tuple[tuple[int, View], ...]  # for each operand that needs one: its position, and what makes it

    @staticmethod
    def of(groups: Sequence[Sequence[Axis]], descriptors: Sequence[Descriptor], upload: Place | None) -> IterationSpace:
        """NumPy arrays are moved to `upload`, so that a launch need not wait to copy them."""
        subscripts: list[Subscripts | None] = []
        views = []
        for position, descriptor in enumerate(descriptors):
            if isinstance(descriptor, type):
                subscripts.append(None)
                continue
            own = [found for number, group in enumerate(groups) for found in _operand_axes(number, group, position)]
            subscripts.append(tuple(subscript for subscript, _, _ in own))
            view = _view(descriptor, tuple(length for _, length, _ in own), tuple(stride for _, _, stride in own))
            if upload and not upload.capabilities.host_memory and not descriptor[3]:
                view = partial(_uploaded, upload, view)
            if view:
                views.append((position, view))
        return IterationSpace(
            Indexing(tuple(len(group[1:]) for group in groups), tuple(subscripts)),
            tuple(math.prod(axis.length for axis in group) for group in groups),
            tuple(axis.length for group in groups for axis in group[1:]),
            tuple(views),
        )

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        """An array that is given twice is viewed once, which keeps a launch on its fast path."""
        arguments, seen = [*operands, *self.divisors], {}
        for position, view in self.views:
            key = id(operands[position])
            if key not in seen:
                seen[key] = view(operands[position])
            arguments[position] = seen[key]
        return arguments


def _operand_axes(number: int, group: Sequence[Axis], operand: int) -> list[tuple[tuple[int, int], int, int]]:
    """The subscript, length and stride of each axis that an operand has in this group."""
    own = [(length, strides[operand]) for length, strides in group]
    if own and own[-1][1] and all(outer == length * stride for (_, outer), (length, stride) in pairwise(own)):
        return [((number, 0), math.prod(length for length, _ in own), own[-1][1])]
    return [((number, axis), length, stride) for axis, (length, stride) in enumerate(own, 1) if stride]


def _view(descriptor: ArrayDescriptor, shape: Shape, strides: Shape) -> View | None:
    if merged_axes(*descriptor[:2]) == merged_axes(shape, strides):
        return None if shape == descriptor[0] else methodcaller("reshape", shape)
    if descriptor[3]:
        return methodcaller("as_strided", shape, strides)
    return partial(_numpy_view, shape, strides)


def _numpy_view(shape: Shape, strides: Shape, x: Any) -> Operand:
    """It keeps a subclass, so that a launch still refuses a masked array."""
    return np.lib.stride_tricks.as_strided(x, shape, strides, subok=True)


def _uploaded(place: Place, view: View | None, x: Any) -> Operand:
    return place.to_device(view(x) if view else x)
