"""Views an array of any rank and layout as rows along some of its axes, without a copy where possible.

The view has the shape `(outer, length)` or `(outer, length, inner)`, and a row always runs along its axis 1.
For a contiguous `(2, 3, 4, 5)`, the axes `(2, 3)` give `(6, 20)`, and the axis 1 gives `(2, 3, 20)`.
"""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.operands import Operand, Place, Shape, contiguous_strides
from kernelpy.lib.schedules import vector_width

Axes = int | tuple[int, ...] | None
Order = tuple[int, ...]  # of axes


def hashable(axis: Axes) -> Axes:
    """For a cache, which cannot hash a list and takes (0.0,) for (0,)."""
    if axis is None or type(axis) is int:
        return axis
    return tuple(map(operator.index, axis)) if isinstance(axis, tuple) else operator.index(axis)


class RowLayout(NamedTuple):
    """A result is laid out as its operand is, so that a kernel walks both in the order of memory."""

    axes: Order  # those that a row runs along
    order: Order  # all the axes, from the outermost in memory; or none, if that is their order
    needs_copy: bool
    shape: Shape  # (outer, length), or (outer, length, inner)
    parts: tuple[Order, ...]  # the axes in each of those
    width: int  # see `vector_width`

    @staticmethod
    @lru_cache(1024)
    def of(shape: Shape, strides: Shape, itemsize: int, given: Axes, in_c_order: bool = False) -> RowLayout:
        axes = tuple(range(len(shape))) if given is None else normalize_axis_tuple(given, len(shape))
        long = [axis for axis, n in enumerate(shape) if n != 1]
        if not in_c_order:
            long.sort(key=lambda axis: -abs(strides[axis] or math.inf))
        along = [axis for axis in long if axis in axes]
        first = long.index(along[0]) if along else 0
        parts = [long[:first], along, long[first + len(along) :]]
        needs_copy = [*chain(*parts)] != long or not all(_are_one_axis(part, shape, strides) for part in parts)
        if needs_copy:
            parts = [[axis for axis in long if axis not in axes], along, []]
        parts = parts if parts[2] else parts[:2]
        placed = chain(*parts)
        order = tuple(axis if n == 1 else next(placed) for axis, n in enumerate(shape))
        lengths = tuple(math.prod(shape[axis] for axis in part) for part in parts)
        steps = tuple(strides[part[-1]] if part else 0 for part in parts)
        width = vector_width(lengths, contiguous_strides(lengths, itemsize) if needs_copy else steps, itemsize)
        return RowLayout(axes, _unless_sorted(order), needs_copy, lengths, tuple(map(tuple, parts)), width)

    def view(self, place: Place, x: Operand) -> Operand:
        ordered = x.transpose(self.order) if self.order else x
        return _reshaped(contiguous_copy(place, ordered) if self.needs_copy else ordered, self.shape)

    def result_layout(self, shape: Shape, reduced: Order = (), keepdims: bool = True) -> ResultLayout:
        return _result_layout(shape, self.order or tuple(range(len(shape))), reduced, keepdims)


class ResultLayout(NamedTuple):
    """Undoes the view, for a result."""

    shape: Shape  # in the order of memory
    order: Order  # puts its axes back; none if they are in place

    def restore(self, result: Operand) -> Operand:
        result = _reshaped(result, self.shape)
        return result.transpose(self.order) if self.order else result


def with_length(shape: Shape, length: int) -> Shape:
    return shape[0], length, *shape[2:]


def flattened(place: Place, x: Operand) -> Operand:
    """The elements in C order, which are copied only if no one stride reaches them all."""
    is_strided = x.size == 0 or _are_one_axis([axis for axis, n in enumerate(x.shape) if n > 1], x.shape, x.strides)
    return _reshaped(x if is_strided else contiguous_copy(place, x), (x.size,))


def _reshaped(x: Operand, shape: Shape) -> Operand:
    return x if x.shape == shape else x.reshape(shape)


def _unless_sorted(order: Order) -> Order:
    return () if order == tuple(range(len(order))) else order


def _are_one_axis(axes: list[int], shape: Shape, strides: Shape) -> bool:
    return all(strides[outer] == strides[inner] * shape[inner] for outer, inner in pairwise(axes))


@lru_cache(1024)
def _result_layout(shape: Shape, order: Order, reduced: Order, keepdims: bool) -> ResultLayout:
    kept = [axis for axis in order if keepdims or axis not in reduced]
    inverse = tuple(map(kept.index, sorted(kept)))
    return ResultLayout(tuple(1 if axis in reduced else shape[axis] for axis in kept), _unless_sorted(inverse))
