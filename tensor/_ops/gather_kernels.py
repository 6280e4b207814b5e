"""The kernels of gather and scatter.

There is a thread for each gathered element, so a contiguous row is a vector load. The tensor keeps its own axes, so
users see the language's own error for an index that is out of range.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core.values import Shape

_GRID_AXES = 3


class GatherSpec(NamedTuple):
    """The indexed axes of a tensor are replaced by the axes `start:stop` of the result, which the indices have.

    For `x[:, i]`, where `x` is (4, 5) and `i` is (2, 3), the result is (4, 2, 3) and the axis map is `(1, 3, (0, ~0))`.
    An index array may also have all the axes of the result.
    """

    shape: Shape
    gathered_shape: Shape
    axis_map: tuple[int, int, Shape]  # start, stop, and for each axis either the result's axis or `~n` for index n

    @staticmethod
    @lru_cache(1024)
    def of(shape: Shape, axes: Shape, start: int, lengths: Shape) -> GatherSpec:
        kept, stop = [axis for axis in range(len(shape)) if axis not in axes], start + len(lengths)
        places = {axis: place if place < start else place + len(lengths) for place, axis in enumerate(kept)}
        sources = tuple(~axes.index(axis) if axis in axes else places[axis] for axis in range(len(shape)))
        others = [shape[axis] for axis in kept]
        return GatherSpec(shape, (*others[:start], *lengths, *others[start:]), (start, stop, sources))

    @property
    def lengths(self) -> Shape:
        return self.gathered_shape[self.axis_map[0] : self.axis_map[1]]

    @property
    def kept_shape(self) -> Shape:
        return self.gathered_shape[: self.axis_map[0]] + self.gathered_shape[self.axis_map[1] :]

    @property
    def indexed_shape(self) -> Shape:
        return tuple(length for length, source in zip(self.shape, self.axis_map[2], strict=True) if source < 0)

    @property
    def trailing_axes(self) -> int:
        return len(self.gathered_shape) - self.axis_map[1]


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


def unsigned(index: Any) -> Any:
    """A negative index becomes too large. Since it cannot count from the end, it needs no test, and accesses merge."""
    return index.dtype.unsigned(index)


def source_index(here: Any, axis_map: Any, indices: Any) -> Any:
    start, stop, sources = axis_map
    values = [index[here if index.ndim == len(here) else here[start:stop]] for index in indices]
    return tuple(here[source] if source >= 0 else values[~source] for source in sources)


@kp.kernel
def gather(gathered: Any, tensor: Any, axis_map: kp.Const, *indices: Any) -> None:
    here = position_in(gathered.shape)
    index = source_index(here, axis_map, indices)
    gathered[here] = tensor[index]


@kp.kernel
def scatter(gathered: Any, tensor: Any, axis_map: kp.Const, is_last: Any, *indices: Any) -> None:
    here = position_in(gathered.shape)
    if is_last[here[axis_map[0] : axis_map[1]]] if is_last.ndim else is_last:
        index = source_index(here, axis_map, indices)
        tensor[index] = gathered[here]


@kp.kernel
def add_atomically(gathered: Any, tensor: Any, axis_map: kp.Const, *indices: Any) -> None:
    here = position_in(gathered.shape)
    kp.atomic_add(tensor, source_index(here, axis_map, indices), tensor.dtype(gathered[here]))


@kp.kernel
def add_serially(gathered: Any, tensor: Any, axis_map: kp.Const, *indices: Any) -> None:
    """A thread has one position on the axes that are not indexed, so no two add to the same element."""
    start, stop, _ = axis_map
    own, lengths, count = position_in(gathered.shape[:start] + gathered.shape[stop:]), gathered.shape[start:stop], 1
    for length in lengths:
        count *= length
    for number in range(count):
        here = (*own[:start], *unravelled(number, lengths), *own[start:])
        element = source_index(here, axis_map, indices)
        tensor[element] = tensor[element] + tensor.dtype(gathered[here])  # `+=` would be atomic


def _is_in_range(index: Any, length: Any) -> Any:
    if index.dtype.kind == "u":
        return kp.u64(index) < kp.u64(length)
    return -length <= index < length


@kp.kernel
def mark_last_uses(indexed_axes: Any, has_failed: Any, *indices: Any) -> None:
    """Leaves each indexed position with the number, from 1, of its last use."""
    here = unravelled(kp.global_id(), indices[0].shape)
    for index, length in zip(indices, indexed_axes.shape):  # noqa: B905
        if not _is_in_range(index[here], length):
            has_failed[()] |= True
    kp.atomic_max(indexed_axes, tuple(index[here] for index in indices), indexed_axes.dtype(kp.global_id() + 1))


@kp.kernel
def find_last_uses(is_last: Any, indexed_axes: Any, has_failed: Any, *indices: Any) -> None:
    """There are none if an index is out of range. A GPU reports that late, and would write the other elements."""
    here = unravelled(kp.global_id(), is_last.shape)
    is_last[here] = not has_failed[()] and indexed_axes[tuple(index[here] for index in indices)] == kp.global_id() + 1
