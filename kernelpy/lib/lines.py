"""Sees an array of any rank and layout as lines along some of its axes, without a copy where possible."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from kernelpy.lib.copying import contiguous_copy
from kernelpy.lib.operands import Operand, Place

Axes = int | tuple[int, ...] | None


class Lines(NamedTuple):
    """A result is laid out as its operand is, so that a kernel walks both in the order of memory."""

    axes: tuple[int, ...]  # those that a line runs along
    order: tuple[int, ...]  # all the axes, from the outermost in memory
    needs_copy: bool
    shape: tuple[int, ...]  # (outer, length), or (outer, length, inner)

    @staticmethod
    def of(x: Operand, axis: Axes) -> Lines:
        if axis is not None:  # before the cache, which cannot hash a list and takes (0.0,) for (0,)
            axis = tuple(map(operator.index, axis)) if isinstance(axis, tuple) else operator.index(axis)
        return _plan(x.shape, x.strides, axis)

    def take(self, place: Place, x: Operand) -> Operand:
        ordered = _permuted(x, self.order)
        return _reshaped(contiguous_copy(place, ordered) if self.needs_copy else ordered, self.shape)

    def restore(self, result: Operand, shape: tuple[int, ...]) -> Operand:
        """Undoes `take`, for a result with one element in place of each."""
        ordered_shape, inverse = _undoing(shape, self.order, (), True)
        return _permuted(_reshaped(result, ordered_shape), inverse)

    def restore_reduced(self, result: Operand, shape: tuple[int, ...], keepdims: bool) -> Operand:
        """Undoes `take`, for a result with one element in place of each line."""
        ordered_shape, inverse = _undoing(shape, self.order, self.axes, keepdims)
        return _permuted(_reshaped(result, ordered_shape), inverse)


def with_length(shape: tuple[int, ...], length: int) -> tuple[int, ...]:
    return shape[0], length, *shape[2:]


def flattened(place: Place, x: Operand) -> Operand:
    """In C order."""
    is_even = x.size == 0 or _are_one_axis([axis for axis, n in enumerate(x.shape) if n > 1], x.shape, x.strides)
    return _reshaped(x if is_even else contiguous_copy(place, x), (x.size,))


def _reshaped(x: Operand, shape: tuple[int, ...]) -> Operand:
    return x if x.shape == shape else x.reshape(shape)


def _permuted(x: Operand, order: tuple[int, ...]) -> Operand:
    return x if order == tuple(range(len(order))) else x.transpose(order)


@lru_cache(1024)
def _plan(shape: tuple[int, ...], strides: tuple[int, ...], given: Axes) -> Lines:
    axes = tuple(range(len(shape))) if given is None else normalize_axis_tuple(given, len(shape))
    long = sorted((axis for axis, n in enumerate(shape) if n != 1), key=lambda axis: -abs(strides[axis] or math.inf))
    along = [axis for axis in long if axis in axes]
    first = long.index(along[0]) if along else 0
    parts = long[:first], along, long[first + len(along) :]
    needs_copy = [*parts[0], *along, *parts[2]] != long or not all(_are_one_axis(p, shape, strides) for p in parts)
    if needs_copy:
        parts = [axis for axis in long if axis not in axes], along, []
    placed = (axis for part in parts for axis in part)
    order = tuple(axis if n == 1 else next(placed) for axis, n in enumerate(shape))
    outer, length, inner = (math.prod(shape[axis] for axis in part) for part in parts)
    return Lines(axes, order, needs_copy, (outer, length) if inner == 1 else (outer, length, inner))


def _are_one_axis(axes: list[int], shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(strides[outer] == strides[inner] * shape[inner] for outer, inner in pairwise(axes))


@lru_cache(1024)
def _undoing(
    shape: tuple[int, ...], order: tuple[int, ...], reduced: tuple[int, ...], keepdims: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A result's shape in memory, and the permutation that puts its axes back."""
    kept = [axis for axis in order if keepdims or axis not in reduced]
    return tuple(1 if axis in reduced else shape[axis] for axis in kept), tuple(map(kept.index, sorted(kept)))
