"""What the kernels that pad and resize images share: they treat each axis by itself, in any order of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import kernelpy as kp
from tensor._core import orders
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored
from tensor._ops.gather_kernels import grid_over

Sum = Callable[[Callable[[Any], Any]], Any]  # takes a function of an index, and sums it over some indices


def launch(kernel: Any, x: Tensor, shape: Shape, axes: Shape, *arguments: Any) -> Tensor:
    """Runs `kernel(x, out, axes, *arguments)` for each element of a new `out`, with the axes in memory order."""
    order = orders.order_of(x._value.descriptor) or tuple(range(x.ndim))
    out = orders.empty(shape, x.dtype, x.device, order)
    source, target = x._array().transpose(order), out.transpose(order)
    kernel[grid_over(target.shape)](source, target, tuple(map(order.index, axes)), *arguments)
    return Tensor(stored(out))


def replaced(position: Any, axes: Shape, indices: Sequence[Any]) -> Any:
    return tuple(indices[axes.index(axis)] if axis in axes else own for axis, own in enumerate(position))


def nested_sum(x: Any, position: Any, axes: Shape, sums: Sequence[Sum], dtype: kp.DType) -> Any:
    """In a kernel, a sum of the elements of `x` that differ from `position` on these axes, by the `Sum` of each."""

    def element(*indices: Any) -> Any:
        return dtype(x[replaced(position, axes, indices)])

    summed = element
    for along in sums[::-1]:
        summed = _around(along, summed)
    return summed()


def _around(along: Sum, inner: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *outer: along(lambda index: inner(*outer, index))
