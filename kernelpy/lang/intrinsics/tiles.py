"""The functions of `kp.tile`."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Shape, Value, const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, as_dtype, bool_, f32, fixed, void
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.promotion import promote
from kernelpy.lang.scalars import Scalar, as_python, cast, constant_int, convert, describe, tile_op, typed, value_of
from kernelpy.lang.tracer import current, intrinsic


@intrinsic
def full(shape: Any, value: Any, dtype: Any = None) -> Any:
    """A tile with `value` in every element."""
    number = value_of(value) if dtype is None else cast(value, as_dtype(dtype)).value
    if number.shape:
        raise CompileError(f"expected one number to fill the tile with, but this is {describe(value)}")
    return tile_op(ops.TILE_FILL, _shape(shape), number.dtype, number)


@intrinsic
def zeros(shape: Any, dtype: Any = None) -> Any:
    """A tile of zeros, of the default float unless `dtype` is given."""
    return full(shape, 0, dtype or current().default_float)


@intrinsic
def rows(count: Any) -> Any:
    """The numbers of `count` rows, as a tile of one column."""
    return as_python(tile_op(ops.TILE_INDEX, _shape((count, 1)), current().default_int).value)


@intrinsic
def columns(count: Any) -> Any:
    """The numbers of `count` columns, as a tile of one row."""
    return as_python(tile_op(ops.TILE_INDEX, _shape((1, count)), current().default_int).value)


@intrinsic
def load(array: Any, origin: Any, shape: Any, fill: Any = 0) -> Any:
    """The tile of a matrix that starts at `origin`, or a row from a vector. Elements outside it are `fill`."""
    indices, shape = _origin(array, origin), _shape(shape)
    outside = array.storable(fill)
    if outside.shape:
        raise CompileError(f"expected one number to fill the tile with, but this is {describe(fill)}")
    return tile_op(ops.TILE_LOAD, shape, array.dtype, _is_column(array, shape), outside, *indices, target=array.buffer)


@intrinsic
def store(array: Any, origin: Any, tile: Any) -> None:
    """Writes the elements of `tile` that fall inside the array, converted as in any store."""
    indices, shape = _origin(array, origin), _tile(tile).shape
    array.handle.is_written = True
    tile_op(ops.TILE_STORE, shape, void, _is_column(array, shape), array.storable(tile), *indices, target=array.buffer)


@intrinsic
def dot(a: Any, b: Any, tf32: Any = False) -> Any:
    """`a @ b`. 16-bit floats accumulate in f32. `tf32` first rounds f32 operands to 11 bits, for tensor cores."""
    (height, k), (other_k, width) = _tile(a).shape, _tile(b).shape
    if k != other_k:
        raise CompileError(f"cannot multiply {describe(a)} by {describe(b)}", "The inner lengths must be equal.")
    dtype = promote(a.dtype, b.dtype)
    accumulator, rounds = fixed(_accumulator(dtype)), constant_int(tf32, "tf32") != 0
    if rounds and dtype is not f32:
        raise CompileError(f"tf32 is for products of f32, but this is one of {dtype}", "Leave it out, or cast both.")
    operands = [convert(operand, dtype if dtype.is_float else accumulator) for operand in (a, b)]
    with _reassociating():
        return tile_op(
            ops.TILE_DOT, _shape((height, width)), accumulator, k, *operands, const(accumulator, 0), int(rounds)
        )


@intrinsic
def sum(tile: Any, axis: Any) -> Any:
    """The sums along an axis, which keeps a length of 1. Narrow types are summed in 32 bits."""
    with _reassociating():
        return _reduce(ops.TILE_SUM, tile, axis, _accumulator(_tile(tile).value.dtype))


@intrinsic
def min(tile: Any, axis: Any) -> Any:
    """The least elements along an axis, which keeps a length of 1."""
    return _extremum(ops.TILE_MIN, tile, axis)


@intrinsic
def max(tile: Any, axis: Any) -> Any:
    """The greatest elements along an axis, which keeps a length of 1."""
    return _extremum(ops.TILE_MAX, tile, axis)


def _extremum(op: Op, tile: Any, axis: Any) -> Any:
    return cast(_reduce(op, tile, axis, _accumulator(_tile(tile).value.dtype)), tile.value.dtype)


def _reduce(op: Op, tile: Scalar, axis: Any, dtype: DType) -> Scalar:
    height, width = tile.shape
    axis = constant_int(axis, "the axis")
    if not -2 <= axis < 2:
        raise CompileError(f"a tile has no axis {axis}", "Axis 1 runs along each row, and axis 0 down each column.")
    return tile_op(op, (height, 1) if axis % 2 else (1, width), dtype, height, width, convert(tile, dtype))


def _accumulator(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else current().python_type(current().default_int)


def _reassociating() -> AbstractContextManager[None]:
    return current().fast_math(True)


def _tile(thing: Any) -> Scalar:
    if not (isinstance(thing, Scalar) and thing.shape):
        raise CompileError(f"expected a tile, but this is {describe(thing)}", "Make one with kp.tile.load or zeros.")
    return thing


def _shape(given: Any) -> Shape:
    lengths = given if isinstance(given, tuple) else (given,)
    shape = tuple(constant_int(length, "the shape of a tile") for length in lengths)
    if len(shape) not in (1, 2) or any(length < 1 for length in shape):
        raise CompileError(f"a tile cannot have the shape {shape}", "Give it rows and columns, at least one of each.")
    limits.TILE_ELEMENTS.check(math.prod(shape))
    return (1, *shape)[-2:]


def _origin(array: Any, origin: Any) -> tuple[Value, ...]:
    """An index for every axis of the buffer."""
    if not isinstance(array, ArrayView) or array.ndim not in (1, 2):
        shown = f"an array with {array.ndim} axes" if isinstance(array, ArrayView) else describe(array)
        raise CompileError(f"expected a matrix or a vector, but this is {shown}", "Pick one of a batch, as in x[i].")
    given = origin if isinstance(origin, tuple) else (origin,)
    if len(given) != array.ndim:
        raise CompileError(f"the origin needs an index for each of the {array.ndim} axes of {array.name}")
    indices, position = [*array.leading, *map(typed, given)], current().default_int
    if any(index.shape or not index.dtype.is_integer or index.dtype.max > position.max for index in indices):
        raise CompileError(f"the origin of a tile is single integers that fit {position}", "Cast with kp.i32(...).")
    return tuple(current().cast(index, position) for index in indices)


def _is_column(array: ArrayView, shape: Shape) -> Value:
    """Whether the tile is a column, which lies across the one row of a vector."""
    if array.ndim == 1 and 1 not in shape:
        raise CompileError(f"{array.name} is a vector, so it has no tile of shape {shape}")
    return const(bool_, array.ndim == 1 and shape[0] > 1)
