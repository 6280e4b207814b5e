"""Memory orders. An *order* lists the axes from the outermost in memory, so that of channels-last is `(0, 2, 3, 1)`."""

from __future__ import annotations

from functools import lru_cache

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import Descriptor, contiguous, transposed
from tensor._core.values import Shape

Order = tuple[int, ...]  # empty for C order


@lru_cache(4096)
def order_of(x: Descriptor) -> Order:
    """Axes of length 1 stay where they are. A broadcast view has no order of its own, so it counts as C."""
    long = [axis for axis, length in enumerate(x.shape) if length != 1]
    by_stride = sorted(long, key=lambda axis: -abs(x.strides[axis]))
    if by_stride == long or not all(x.strides[axis] for axis in long):
        return ()
    return tuple(axis if length == 1 else by_stride.pop(0) for axis, length in enumerate(x.shape))


@lru_cache(4096)
def dense(shape: Shape, dtype: kp.DType, device: kp.Device, order: Order) -> Descriptor:
    """The descriptor of a new array in this order."""
    if not order:
        return contiguous(shape, dtype, device)
    return transposed(contiguous(_permuted(shape, order), dtype, device), _inverse(order))


def empty(shape: Shape, dtype: kp.DType, device: kp.Device, order: Order) -> kp.Array:
    if not order:
        return kp.empty(shape, dtype, device)
    return kp.empty(_permuted(shape, order), dtype, device).transpose(_inverse(order))


def copied(array: kp.Array, order: Order) -> kp.Array:
    order = order or tuple(range(array.ndim))
    return lib.transpose(array, order).transpose(_inverse(order))  # type: ignore[no-any-return]


def is_dense(x: Descriptor, order: Order) -> bool:
    """Whether its elements lie in this order, with no gaps."""
    return x.strides == dense(x.shape, x.dtype, x.device, order).strides


def _permuted(shape: Shape, order: Order) -> Shape:
    return tuple([shape[axis] for axis in order])


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))
