"""A function of each element of broadcast operands, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.elementwise import broadcasting
from kernelpy.lib.elementwise.broadcasting import Axis, Descriptor, Indexing, IterationSpace, describe
from kernelpy.lib.operands import DeviceOption, Place, Shape, as_dtype, borrowed, contiguous_strides
from kernelpy.lib.reducers import Function
from kernelpy.lib.schedules import VECTOR_BYTES

_GRID_AXES = 3
_CPU_SHORT_ROW = 6  # below this, gathers cost less than idle lanes
_MIN_TILED = 1 << 19  # elements of a matrix; fewer stay in a cache anyway
_TILE_HEIGHTS = range(256, 31, -1)
_TILE_WIDTHS = (32, *range(64, 15, -1))


def map(
    function: Callable[..., Any], *operands: Any, dtype: Any = None, out: Any = None, device: DeviceOption = None
) -> Any:
    """`function(*elements)` over the broadcast operands, converted to `dtype` in a new array, or written to `out`."""
    operands = borrowed(operands)
    target = out if out is None or type(out) is kp.Array else kp.borrow(out, written=True)
    output, inputs = None if out is None else describe(target), [describe(x) for x in operands]
    place, shape, dtype, space, kernel = _plan(function, dtype, device, kp.export_target(), output, *inputs)
    result: Any = place.empty(shape, dtype) if out is None else target
    if space is not None:
        if space.views or space.divisors:
            kernel[space.lengths](*space.arguments((result, *operands)), device=place.device)
        else:
            kernel[space.lengths](result, *operands, device=place.device)
    return place.to_caller(result) if out is None else out


class _Plan(NamedTuple):
    place: Place
    shape: Shape
    dtype: kp.DType
    space: IterationSpace | None = None  # none if there are no elements
    kernel: Any = None


@lru_cache(4096, typed=True)
def _plan(
    function: Function, dtype: Any, device: DeviceOption, target: object, out: Descriptor | None, *operands: Descriptor
) -> _Plan:
    """`target`, which is `kp.export_target()`, only keys the cache."""
    if isinstance(out, type):
        raise TypeError(f"out must be a NumPy array or a kp.Array, not a {out.__name__}")
    if out is None and dtype is None:
        raise TypeError("map needs the dtype of its result: give dtype= or out=")
    place = broadcasting.place_of(device, (out, *operands) if out else operands)
    # With a NumPy array to write, the launch makes the copies, since it must see any overlap.
    upload = None if out and not out[3] else place
    dtype = as_dtype(out[2] if out and dtype is None else dtype)
    if out is None:
        shape = np.broadcast_shapes(*(x[0] for x in operands if isinstance(x, tuple)))
        home = None if place.returns_numpy and place.capabilities.host_memory else place.device.name
        out = shape, contiguous_strides(shape, dtype.itemsize), dtype.name, home
    elif dtype is not as_dtype(out[2]):
        raise TypeError(f"dtype is {dtype}, but out holds {as_dtype(out[2])}")
    shape, descriptors = out[0], (out, *operands)
    axes = broadcasting.axes_of(shape, descriptors)
    if 0 in shape:
        return _Plan(place, shape, dtype)
    axes = broadcasting.merged(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
    if not axes:  # one element takes the kernel that many would
        axes = [Axis(1, tuple(int(isinstance(x, tuple) and x[0] == shape) for x in descriptors))]
    if not axes[-1].strides[0]:
        raise ValueError("out holds some elements more than once, as a broadcast array does; pass a copy")
    space = IterationSpace.of(_grouped(axes, dtype, place), descriptors, upload)
    return _Plan(place, shape, dtype, space, _kernel(function, space.indexing, broadcasting.types(descriptors)))


def _grouped(axes: list[Axis], dtype: kp.DType, place: Place) -> list[list[Axis]]:
    """A group for each axis of the grid."""
    if tiled := _in_tiles(axes):
        return tiled
    last = [axes.pop()]
    if place.capabilities.vector_bits:  # the lanes run along the last axis of the grid
        length = last[0].length
        while axes and length < _CPU_SHORT_ROW:
            last.insert(0, axes.pop())
            length *= last[0].length
    elif last[0].length * dtype.itemsize % VECTOR_BYTES:  # rows would start within a vector, but the whole does not
        return [[*axes, *last]]
    leading = max(1, len(axes) + 2 - _GRID_AXES)
    return [group for group in (axes[:leading], axes[leading:], last) if group]


def _in_tiles(axes: list[Axis]) -> list[list[Axis]] | None:
    """Where an operand is transposed, a tiled loop order, which uses all of each cache line before it is evicted."""
    *outer, last = axes
    across = [
        axis for axis in outer if any(0 < abs(a) < abs(b) for a, b in zip(axis.strides, last.strides, strict=True))
    ]
    if not across or across[-1].length * last.length < _MIN_TILED:
        return None
    outer.remove(across[-1])
    (bands, rows), (strips, columns) = _split(across[-1], _TILE_HEIGHTS), _split(last, _TILE_WIDTHS)
    return [[*outer, *bands, *strips], [rows], [columns]] if strips else None


def _split(axis: Axis, lengths: Iterable[int]) -> tuple[list[Axis], Axis]:
    """Splits an axis into an outer and an inner one, by the first length that divides it, if any does."""
    for length in lengths:
        if axis.length % length == 0 and axis.length > length:
            parts = Axis(axis.length // length, tuple(stride * length for stride in axis.strides))
            return [parts], Axis(length, axis.strides)
    return [], axis


@lru_cache(1024)
def _kernel(function: Function, indexing: Indexing, types: Hashable) -> kp.Kernel:
    rank = len(indexing.divisions)

    def map(out: Any, *operands: Any) -> None:
        position = tuple(kp.global_id(axis) for axis in range(rank))
        index, *others = broadcasting.indices(indexing, position, (out, *operands))
        out[index] = out.dtype(function(*broadcasting.elements(operands, others)))

    return kp.kernel(map)
