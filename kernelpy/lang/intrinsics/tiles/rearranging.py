"""Indexes, slices, reshapes and joins tiles."""

from __future__ import annotations

import math
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Shape, broadcast, const
from kernelpy.ir.tiles import Gather
from kernelpy.lang.arrays import checked_index
from kernelpy.lang.intrinsics.tiles.shapes import as_axis, as_shape, as_tile, full, positions
from kernelpy.lang.iterables import items_of
from kernelpy.lang.scalars import Scalar, as_number, constant_int, convert, describe, tile_op, unify
from kernelpy.lang.tracer import current, intrinsic


def gather(tile: Scalar, rows: Scalar, columns: Scalar, fill: Scalar | None = None) -> Scalar:
    """`tile[rows, columns]`, or `fill` where that lies outside the tile. The indices have the type of `positions`."""
    dtype = tile.value.dtype if fill is None else unify([Scalar(tile.value), Scalar(fill.value)])[0]
    outside = const(dtype, 0) if fill is None else convert(fill, dtype)
    shape = as_shape(broadcast((1, 1), rows.shape, columns.shape, outside.shape))
    return tile_op(ops.TILE_GATHER, Gather(*shape, rows.value, columns.value, outside, convert(tile, dtype)), dtype)


def take(tile: Scalar, indices: Scalar, axis: int, fill: Scalar | None = None) -> Scalar:
    """As NumPy's `take_along_axis`."""
    others = positions(tile.shape[1 - axis], 1 - axis)
    return gather(tile, others, indices, fill) if axis else gather(tile, indices, others, fill)


def part(tile: Scalar, places: range, axis: int) -> Scalar:
    return tile if places == range(tile.shape[axis]) else take(tile, _positions_in(places, axis), axis)


def _positions_in(places: range, axis: int) -> Scalar:
    return positions(len(places), axis) * (places.step if len(places) > 1 else 1) + places.start


def broadcast_to(thing: Any, shape: Shape) -> Scalar:
    number = as_number(thing)
    if isinstance(number, Scalar) and number.shape == shape:
        return number
    if not (isinstance(number, Scalar) and number.shape):
        return as_tile(full(shape, number))
    if broadcast(number.shape, shape) != shape:
        raise CompileError(f"expected a tile of shape {shape}, but this is {describe(thing)}")
    rows, columns = (positions(length, axis) * (number.shape[axis] > 1) for axis, length in enumerate(shape))
    return gather(number, rows, columns)


def item(tile: Scalar, index: Any) -> Scalar:
    """`tile[index]`. It is refused wherever NumPy's result would not broadcast as this one does."""
    if not isinstance(index, tuple) or len(index) != 2 or any(each is None or each is Ellipsis for each in index):
        hint = "Write t[a:b, :] for some rows, and t[:, a:b] for some columns."
        raise CompileError(f"{describe(tile)} takes two indices: one for its rows, and one for its columns", hint)
    has_slice = any(isinstance(each, slice) for each in index)
    if has_slice and any(isinstance(each, Scalar) and each.shape for each in index):
        hint = "Write kp.tile.rows(m) or kp.tile.columns(n) in place of the slice, as in t[kp.tile.rows(m), picks]."
        raise CompileError("a tile of indices cannot stand beside a slice", hint)
    if has_slice and not isinstance(index[1], slice):
        hint = "For a column, write t[:, j : j + 1], or t[kp.tile.rows(m), j] if j is not known at compile time."
        raise CompileError("one column of a tile would be a row in NumPy", hint)
    return gather(tile, *(_indices(tile, each, axis) for axis, each in enumerate(index)))


def _indices(tile: Scalar, given: Any, axis: int) -> Scalar:
    length = tile.shape[axis]
    if not isinstance(given, slice):
        subject = f"axis {axis} of a tile of shape {tile.shape}"
        if isinstance(given, int) and not -length <= given < length:
            raise CompileError(f"index {given} is out of range for {subject}")
        return Scalar(checked_index(given, const(current().default_int, length), subject, ()))
    hint = "To start at a place that is known only at run time, write t[kp.tile.rows(m), j + kp.tile.columns(n)]."
    bounds = given.start, given.stop, given.step
    places = range(length)[slice(*(x if x is None else constant_int(x, "a slice of a tile", hint) for x in bounds))]
    if not places:
        raise CompileError(
            f"this slice of axis {axis} of {describe(tile)} is empty", "A tile has at least one element."
        )
    return _positions_in(places, axis)


@intrinsic
def reshape(tile: Any, *shape: Any) -> Any:
    """The same elements in C order. One length may be -1."""
    size, given = math.prod(as_tile(tile).shape), shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    lengths = tuple(constant_int(length, "the shape of a tile") for length in given)
    if lengths.count(-1) == 1 and 0 not in lengths and size % math.prod(lengths) == 0:
        lengths = tuple(size // -math.prod(lengths) if length == -1 else length for length in lengths)
    if math.prod(lengths) != size:
        raise CompileError(f"cannot reshape {describe(tile)} to {lengths}", f"It has {size} elements.")
    (height, width), old_width = as_shape(lengths), tile.shape[1]
    if width == old_width:
        return tile
    numbers = positions(height, 0) * width + positions(width, 1)
    return gather(tile, numbers // old_width, numbers % old_width)


@intrinsic
def concat(tiles: Any, axis: Any = 0) -> Any:
    """The tiles one below another, or with `axis=1` side by side, in the type to which they promote."""
    if not isinstance(tiles, tuple | list) or not tiles:
        raise CompileError(f"expected a tuple of tiles, but this is {describe(tiles)}", "Write concat((a, b), axis).")
    parts, axis = [as_tile(each) for each in items_of(tiles)], as_axis(axis)
    if len({each.shape[1 - axis] for each in parts}) > 1:
        shapes = " and ".join(str(each.shape) for each in parts)
        hint = f"They need equally many {'rows' if axis else 'columns'}."
        raise CompileError(f"cannot join tiles of shapes {shapes} along axis {axis}", hint)
    dtype, _ = unify([Scalar(each.value) for each in parts])
    return _joined([Scalar(convert(each, dtype)) for each in parts], axis)


def _joined(parts: list[Scalar], axis: int) -> Scalar:
    """By halves, so that each element moves a logarithmic number of times."""
    if not (half := len(parts) // 2):
        return parts[0]
    first, second = _joined(parts[:half], axis), _joined(parts[half:], axis)
    places = positions(first.shape[axis] + second.shape[axis], axis)
    return take(second, places - first.shape[axis], axis, fill=take(first, places, axis))
