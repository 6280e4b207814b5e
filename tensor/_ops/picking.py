"""The kernels that read and write the elements which index arrays pick.

A thread stands for a picked element, so a contiguous row is a vector load. The tensor keeps its own axes, and the
language's check of each index is the one that users see.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core.values import Shape

_GRID_AXES = 3


class Picking(NamedTuple):
    """The indexed axes of a tensor give way to the axes `start:stop` of what is picked.

    Each index array has the lengths of those, or else of all the picked axes.
    """

    shape: Shape
    picked_shape: Shape
    route: tuple[int, int, Shape]  # start, stop, and for each axis a picked one or the complement of an index array

    @staticmethod
    @lru_cache(1024)
    def of(shape: Shape, axes: Shape, start: int, lengths: Shape) -> Picking:
        kept, stop = [axis for axis in range(len(shape)) if axis not in axes], start + len(lengths)
        places = {axis: place if place < start else place + len(lengths) for place, axis in enumerate(kept)}
        sources = tuple(~axes.index(axis) if axis in axes else places[axis] for axis in range(len(shape)))
        others = [shape[axis] for axis in kept]
        return Picking(shape, (*others[:start], *lengths, *others[start:]), (start, stop, sources))

    @property
    def lengths(self) -> Shape:
        return self.picked_shape[self.route[0] : self.route[1]]

    @property
    def kept_shape(self) -> Shape:
        return self.picked_shape[: self.route[0]] + self.picked_shape[self.route[1] :]

    @property
    def indexed_shape(self) -> Shape:
        return tuple(length for length, source in zip(self.shape, self.route[2], strict=True) if source < 0)

    @property
    def trailing_axes(self) -> int:
        return len(self.picked_shape) - self.route[1]


def grid_over(shape: Shape) -> Shape:
    """A thread for each element, which `position_in` finds."""
    if len(shape) <= _GRID_AXES:
        return shape or (1,)
    return math.prod(shape[: 1 - _GRID_AXES]), *shape[1 - _GRID_AXES :]


def position_in(shape: Any) -> Any:
    if len(shape) <= _GRID_AXES:
        return tuple(kp.global_id(axis) for axis in range(len(shape)))
    return *unravelled(kp.global_id(0), shape[: 1 - _GRID_AXES]), kp.global_id(1), kp.global_id(2)


def unravelled(number: Any, shape: Any) -> Any:
    position: tuple[Any, ...] = ()
    for length in shape[:0:-1]:
        number, position = number // length, (number % length, *position)
    return (number, *position) if len(shape) else ()


def _located(here: Any, route: Any, indices: Any) -> Any:
    start, stop, sources = route
    picks = [index[here if index.ndim == len(here) else here[start:stop]] for index in indices]
    return tuple(here[source] if source >= 0 else picks[~source] for source in sources)


@kp.kernel
def gather(picked: Any, tensor: Any, route: kp.Const, *indices: Any) -> None:
    here = position_in(picked.shape)
    index = _located(here, route, indices)
    picked[here] = tensor[index]


@kp.kernel
def scatter(picked: Any, tensor: Any, route: kp.Const, wins: Any, *indices: Any) -> None:
    here = position_in(picked.shape)
    if wins[here[route[0] : route[1]]] if wins.ndim else wins:
        index = _located(here, route, indices)
        tensor[index] = picked[here]


@kp.kernel
def add_atomically(picked: Any, tensor: Any, route: kp.Const, *indices: Any) -> None:
    here = position_in(picked.shape)
    kp.atomic_add(tensor, _located(here, route, indices), tensor.dtype(picked[here]))


@kp.kernel
def add_in_order(picked: Any, tensor: Any, route: kp.Const, *indices: Any) -> None:
    """A thread has one position on the axes that are not indexed, so no two add to the same element."""
    start, stop, _ = route
    own, lengths, count = position_in(picked.shape[:start] + picked.shape[stop:]), picked.shape[start:stop], 1
    for length in lengths:
        count *= length
    for number in range(count):
        here = (*own[:start], *unravelled(number, lengths), *own[start:])
        element = _located(here, route, indices)
        tensor[element] = tensor[element] + tensor.dtype(picked[here])  # `+=` would be atomic


@kp.kernel
def claim(indexed_axes: Any, *indices: Any) -> None:
    """Leaves each indexed position with the number, from 1, of its last use."""
    here = unravelled(kp.global_id(), indices[0].shape)
    kp.atomic_max(indexed_axes, tuple(index[here] for index in indices), indexed_axes.dtype(kp.global_id() + 1))


@kp.kernel
def judge_claims(wins: Any, indexed_axes: Any, *indices: Any) -> None:
    here = unravelled(kp.global_id(), wins.shape)
    wins[here] = indexed_axes[tuple(index[here] for index in indices)] == kp.global_id() + 1
