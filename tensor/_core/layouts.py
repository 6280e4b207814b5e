"""The layout of a view: its shape, and its strides and offset in elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core.orders import Order
from tensor._core.values import Shape


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(array: kp.Array) -> Layout:
        itemsize = array.dtype.itemsize
        return Layout(array.shape, tuple([stride // itemsize for stride in array.strides]), array.offset // itemsize)

    @staticmethod
    @lru_cache(1024)
    def contiguous(shape: Shape, order: Order = ()) -> Layout:
        axes = order or range(len(shape))
        inner = [axes[axes.index(axis) + 1 :] for axis in range(len(shape))]
        return Layout(shape, tuple(math.prod(shape[axis] for axis in each) for each in inner))

    def view_of(self, array: kp.Array) -> kp.Array:
        """This view of the allocation that `array` lies in."""
        itemsize = array.dtype.itemsize
        offset = 0 if 0 in self.shape else self.offset * itemsize - array.offset
        return array.as_strided(self.shape, tuple([stride * itemsize for stride in self.strides]), offset)

    def span(self) -> tuple[int, int]:
        """The lowest position of any element, and the one after the highest."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(n for n in reaches if n < 0), self.offset + sum(n for n in reaches if n > 0) + 1

    def repeated_axes(self) -> Shape:
        return tuple(axis for axis, stride in enumerate(self.strides) if stride == 0 and self.shape[axis] > 1)

    def broadcast(self, shape: Shape) -> Layout:
        own = [0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return Layout(shape, (*[0] * (len(shape) - len(own)), *own), self.offset)

    def indexed(self, key: Sequence[Any]) -> Layout:
        """`key` has an integer or a slice for each axis, and None for each new one."""
        shape, strides, offset, axis = [], [], self.offset, 0
        for item in key:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            length, stride = self.shape[axis], self.strides[axis]
            if isinstance(item, slice):
                selected = range(length)[item]
                shape.append(len(selected))
                strides.append(stride * selected.step if len(selected) > 1 else stride)
                offset += stride * selected.start
            elif -length <= item < length:
                offset += stride * (item % length)
            else:
                raise IndexError(f"index {item} is out of range for axis {axis} of a tensor of shape {self.shape}")
            axis += 1
        return Layout(tuple(shape), tuple(strides), offset)


def as_floats(array: kp.Array) -> kp.Array:
    """A view of complex numbers with a new last axis for their two parts. Any other array is returned as it is."""
    return kp.view_as_real(array) if array.dtype.is_complex else array


def is_contiguous(array: kp.Array) -> bool:
    rows = zip(array.shape, array.strides, Layout.contiguous(array.shape).strides, strict=True)
    return all(length <= 1 or stride == dense * array.dtype.itemsize for length, stride, dense in rows)


@lru_cache(4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    lengths = [{*column} - {1} for column in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(choices) > 1 for choices in lengths):
        raise ValueError(f"cannot broadcast the shapes {' and '.join(map(str, shapes))} together")
    return tuple(choices.pop() if choices else 1 for choices in lengths)


def can_broadcast(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def as_shape(shape: Any) -> Shape:
    """From an integer, or a sequence of them."""
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if any(length < 0 for length in lengths):
        raise ValueError(f"a tensor cannot have the shape {lengths}")
    return lengths
