"""Views that rearrange axes."""

from __future__ import annotations

import math
import operator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from kernelpy.interop.traces import reshaped
from tensor._core.layouts import Layout, as_shape, broadcast_shapes, can_broadcast
from tensor._core.oplog import logged, logged_view
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape, unchanged
from tensor._ops import mapping
from tensor._ops.views import view


@logged
def reshape(x: Tensor, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The elements in C order, with one length at most given as -1. It is a view if the strides allow."""
    require_tensors("reshape", x)
    before, after = x.shape, _resolved(shape, x.shape)
    if copy:
        x = mapping.copy(x)
    if after == before:
        return x
    try:
        reshaped(x._value.descriptor, after)  # before `x` is stored, since a copy can compute it instead
    except ValueError:
        if copy is False:
            raise ValueError(f"this tensor of shape {before} cannot take the shape {after} without a copy") from None
        return reshape(mapping.copy(x), after)
    return view(x, x._array().reshape(after), reshape, before)


def _resolved(given: Any, before: Shape) -> Shape:
    shape = tuple(map(operator.index, given)) if isinstance(given, tuple | list) else (operator.index(given),)
    size, known = math.prod(before), math.prod(shape)
    if known < 0 and shape.count(-1) == 1 and size % known == 0:
        shape, known = tuple([size // -known if length == -1 else length for length in shape]), size
    if known != size or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape a tensor of shape {before} to {given}")
    return shape


@logged_view
def permute_dims(x: Tensor, /, axes: tuple[int, ...]) -> Tensor:
    """A view with the axes in this order."""
    require_tensors("permute_dims", x)
    order = normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"the axes {axes} are not an order of those of a tensor of shape {x.shape}")
    array = x._array().transpose(order)
    return view(x, array, permute_dims, tuple(map(order.index, range(len(order)))))


@logged_view
def matrix_transpose(x: Tensor, /) -> Tensor:
    """A view with the last two axes swapped."""
    require_tensors("matrix_transpose", x)
    if (rank := x.ndim) < 2:
        raise ValueError(f"a tensor of shape {x.shape} has no matrices to transpose")
    return view(x, x._array().transpose((*range(rank - 2), rank - 1, rank - 2)), matrix_transpose)


@logged_view
def broadcast_to(x: Tensor, /, shape: tuple[int, ...]) -> Tensor:
    """A view that repeats the elements. It cannot be written."""
    require_tensors("broadcast_to", x)
    if (shape := as_shape(shape)) == x.shape:
        return x
    if not can_broadcast(x.shape, shape):
        raise ValueError(f"cannot broadcast a tensor of shape {x.shape} to {shape}")
    return view(x, Layout.of(x._array()).broadcast(shape).view_of(x._array()), unchanged)


def squeeze(x: Tensor, /, axis: int | tuple[int, ...]) -> Tensor:
    """A view without these axes, which have length 1."""
    require_tensors("squeeze", x)
    axes = normalize_axis_tuple(axis, x.ndim)
    if any(x.shape[each] != 1 for each in axes):
        raise ValueError(f"cannot squeeze axis {axis} of a tensor of shape {x.shape}, since its length is not 1")
    return reshape(x, [length for each, length in enumerate(x.shape) if each not in axes])


def expand_dims(x: Tensor, /, axis: int = 0) -> Tensor:
    """A view with a new axis of length 1, which is at this position in the result."""
    require_tensors("expand_dims", x)
    at = normalize_axis_index(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def moveaxis(x: Tensor, source: int | tuple[int, ...], destination: int | tuple[int, ...], /) -> Tensor:
    """A view with these axes at new positions, and the others in their order."""
    require_tensors("moveaxis", x)
    moved, places = normalize_axis_tuple(source, x.ndim), normalize_axis_tuple(destination, x.ndim)
    if len(moved) != len(places):
        raise ValueError(f"moveaxis needs a destination for each source, but got {destination} for {source}")
    others = (axis for axis in range(x.ndim) if axis not in moved)
    return permute_dims(x, tuple(moved[places.index(at)] if at in places else next(others) for at in range(x.ndim)))


def swapaxes(x: Tensor, /, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged, which is PyTorch's `transpose`."""
    require_tensors("swapaxes", x)
    one, other = normalize_axis_tuple((axis1, axis2), x.ndim, allow_duplicate=True)
    return permute_dims(x, tuple({one: other, other: one}.get(axis, axis) for axis in range(x.ndim)))


def flip(x: Tensor, /, *, axis: int | tuple[int, ...] | None = None) -> Tensor:
    """A view with the elements in reverse along these axes, or along all."""
    require_tensors("flip", x)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return _flipped(x, tuple(axes))


@logged_view
def _flipped(x: Tensor, axes: Shape) -> Tensor:
    key = tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))
    return view(x, x._array()[key], _flipped, axes)


def sliced(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    """Views of one shape."""
    if arrays:
        require_tensors("broadcast_arrays", *arrays)
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return [broadcast_to(x, shape) for x in arrays]
