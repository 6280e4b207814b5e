"""Loads tiles from arrays, and writes them there."""

from __future__ import annotations

from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Value
from kernelpy.ir.tiles import Access, Side
from kernelpy.ir.types import DType, bool_, void
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.intrinsics.tiles.shapes import as_shape, as_tile
from kernelpy.lang.scalars import as_number, cast, convert, describe, tile_op, typed
from kernelpy.lang.slices import GATHER_HINT, Span
from kernelpy.lang.tracer import current, intrinsic


@intrinsic
def load(array: Any, origin: Any, shape: Any, fill: Any = 0, *, mask: Any = None) -> Any:
    """The tile of a matrix that starts at `origin`, or a row from a vector.

    An element is `fill`, and is not read, if it lies outside the array or its `mask` is false.
    """
    sides, outside = _sides(array, origin), array.storable(fill)
    if outside.shape:
        hint = "For a tile of them, write kp.where(mask, loaded, others)."
        raise CompileError(f"expected one number to fill the tile with, but this is {describe(fill)}", hint)
    return tile_op(ops.TILE_LOAD, _access(array, sides, shape, outside, mask), array.dtype, array.buffer)


@intrinsic
def store(array: Any, origin: Any, tile: Any, *, mask: Any = None) -> None:
    """Writes the elements of `tile` that fall inside the array and whose `mask` is true, converted as in any store."""
    _write(ops.TILE_STORE, array, origin, tile, mask)


@intrinsic
def atomic_add(array: Any, origin: Any, tile: Any, *, mask: Any = None) -> None:
    """As `store`, but adds each element to the array's in one step, so many threads may add to the same place."""
    if isinstance(array, ArrayView) and array.dtype is bool_:
        raise CompileError("kp.tile.atomic_add() does not take bool", "Use an array of integers.")
    _write(ops.TILE_ATOMIC_ADD, array, origin, tile, mask)


def _write(op: ops.Op, array: Any, origin: Any, tile: Any, mask: Any) -> None:
    access = _access(array, _sides(array, origin), as_tile(tile).shape, array.storable(tile), mask)
    array.handle.is_written = True
    tile_op(op, access, void, array.buffer)


def _access(array: ArrayView, sides: tuple[Side, ...], lengths: Any, value: Value, mask: Any) -> Access:
    shape = as_shape(lengths)
    if array.ndim == 1 and 1 not in shape:
        raise CompileError(f"{array.name} is a vector, so it has no tile of shape {shape}")
    is_on = convert(as_number(True if mask is None else mask), bool_)
    if any(length not in (1, whole) for length, whole in zip(is_on.shape, shape, strict=False)):
        hint = "Each of its lengths must be the tile's, or 1."
        raise CompileError(f"a mask of shape {is_on.shape} does not fit a tile of shape {shape}", hint)
    corner = tuple(_wrapped(pick.start) if isinstance(pick, Span) else pick for pick in array.picks)
    if any(index.shape for index in corner):
        raise CompileError(f"a tile of indices cannot pick the matrix or the vector of {array.name}", GATHER_HINT)
    is_column = array.ndim == 1 and shape[0] > 1
    return Access(*shape, is_column, value, is_on, sides, corner)


def _sides(array: Any, origin: Any) -> tuple[Side, ...]:
    if not isinstance(array, ArrayView) or array.ndim not in (1, 2):
        shown = f"an array with {array.ndim} axes" if isinstance(array, ArrayView) else describe(array)
        raise CompileError(f"expected a matrix or a vector, but this is {shown}", "Pick one of a batch, as in x[i].")
    given = origin if isinstance(origin, tuple) else (origin,)
    if len(given) != array.ndim:
        raise CompileError(f"the origin needs an index for each of the {array.ndim} axes of {array.name}")
    starts, position = list(map(typed, given)), current().default_int
    if any(start.shape for start in starts):
        raise CompileError("the origin of a tile is single integers, and not tiles", GATHER_HINT)
    if any(not start.dtype.is_integer for start in starts):
        raise CompileError("the origin of a tile is single integers", "Cast with int(...).")
    return tuple(
        Side(axis, _clamped(start, position), span.length, _wrapped(span.step))
        for (axis, span), start in zip(array.spans.items(), starts, strict=True)
    )


def _clamped(start: Value, position: DType) -> Value:
    """A tile at either limit of an index is outside every array, as is one beyond them."""
    b = current()
    if start.dtype.max > position.max:
        start = b.emit(ops.MAX, b.emit(ops.MIN, start, position.max), max(position.min, start.dtype.min))
    return b.cast(start, position)


def _wrapped(number: Any) -> Value:
    """A view's start or step does not fit an index only if no element depends on it."""
    return cast(number, current().default_int).value
