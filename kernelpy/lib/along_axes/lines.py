"""Sees an array of any rank and layout as lines along some of its axes, without a copy where possible."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.operands import Operand, Place, contiguous_strides
from kernelpy.lib.teams import run_length

Axes = int | tuple[int, ...] | None


def hashable(axis: Axes) -> Axes:
    """For a cache, which cannot hash a list and takes (0.0,) for (0,)."""
    if axis is None or type(axis) is int:
        return axis
    return tuple(map(operator.index, axis)) if isinstance(axis, tuple) else operator.index(axis)


class Lines(NamedTuple):
    """A result is laid out as its operand is, so that a kernel walks both in the order of memory."""

    axes: tuple[int, ...]  # those that a line runs along
    order: tuple[int, ...]  # all the axes, from the outermost in memory; or none, if that is their order
    needs_copy: bool
    shape: tuple[int, ...]  # (outer, length), or (outer, length, inner)
    parts: tuple[tuple[int, ...], ...]  # the axes in each of those
    run: int  # the elements in a GPU's widest access

    @staticmethod
    def of(x: Operand, axis: Axes) -> Lines:
        return Lines.plan(x.shape, x.strides, x.dtype.itemsize, hashable(axis))

    @staticmethod
    @lru_cache(1024)
    def plan(
        shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, given: Axes, in_c_order: bool = False
    ) -> Lines:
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
        run = run_length(lengths, contiguous_strides(lengths, itemsize) if needs_copy else steps, itemsize)
        return Lines(axes, _unless_sorted(order), needs_copy, lengths, tuple(map(tuple, parts)), run)

    def take(self, place: Place, x: Operand) -> Operand:
        ordered = x.transpose(self.order) if self.order else x
        return _reshaped(contiguous_copy(place, ordered) if self.needs_copy else ordered, self.shape)

    def restore(self, result: Operand, shape: tuple[int, ...]) -> Operand:
        """Undoes `take`, for a result with one element in place of each."""
        return self.restoring(shape).of(result)

    def restoring(self, shape: tuple[int, ...], reduced: tuple[int, ...] = (), keepdims: bool = True) -> Restoring:
        return _restoring(shape, self.order or tuple(range(len(shape))), reduced, keepdims)


class Restoring(NamedTuple):
    shape: tuple[int, ...]  # of a result, in memory
    order: tuple[int, ...]  # puts its axes back; none if they are in place

    def of(self, result: Operand) -> Operand:
        result = _reshaped(result, self.shape)
        return result.transpose(self.order) if self.order else result


def with_length(shape: tuple[int, ...], length: int) -> tuple[int, ...]:
    return shape[0], length, *shape[2:]


def flattened(place: Place, x: Operand) -> Operand:
    """In C order."""
    is_even = x.size == 0 or _are_one_axis([axis for axis, n in enumerate(x.shape) if n > 1], x.shape, x.strides)
    return _reshaped(x if is_even else contiguous_copy(place, x), (x.size,))


def _reshaped(x: Operand, shape: tuple[int, ...]) -> Operand:
    return x if x.shape == shape else x.reshape(shape)


def _unless_sorted(order: tuple[int, ...]) -> tuple[int, ...]:
    return () if order == tuple(range(len(order))) else order


def _are_one_axis(axes: list[int], shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(strides[outer] == strides[inner] * shape[inner] for outer, inner in pairwise(axes))


@lru_cache(1024)
def _restoring(shape: tuple[int, ...], order: tuple[int, ...], reduced: tuple[int, ...], keepdims: bool) -> Restoring:
    kept = [axis for axis in order if keepdims or axis not in reduced]
    inverse = tuple(map(kept.index, sorted(kept)))
    return Restoring(tuple(1 if axis in reduced else shape[axis] for axis in kept), _unless_sorted(inverse))
