"""Checks the shapes and axes that the functions on tiles are given, and makes the tiles that follow from a shape."""

from __future__ import annotations

import math
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Shape
from kernelpy.ir.tiles import Fill, Operands
from kernelpy.ir.types import as_dtype
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.scalars import Scalar, as_python, cast, constant_int, describe, tile_op, value_of
from kernelpy.lang.slices import GATHER_HINT
from kernelpy.lang.tracer import current, intrinsic


@intrinsic
def full(shape: Any, value: Any, dtype: Any = None) -> Any:
    """A tile with `value` in every element."""
    number = value_of(value) if dtype is None else cast(value, as_dtype(dtype)).value
    if number.shape:
        raise CompileError(f"expected one number to fill the tile with, but this is {describe(value)}")
    return tile_op(ops.TILE_FILL, Fill(*as_shape(shape), number), number.dtype)


@intrinsic
def zeros(shape: Any, dtype: Any = None) -> Any:
    """A tile of zeros, of the default float unless `dtype` is given."""
    return full(shape, 0, dtype or current().default_float)


@intrinsic
def rows(count: Any) -> Any:
    """The numbers of `count` rows, as a tile of one column."""
    return as_python(positions(count, 0).value)


@intrinsic
def columns(count: Any) -> Any:
    """The numbers of `count` columns, as a tile of one row."""
    return as_python(positions(count, 1).value)


def positions(count: Any, axis: int) -> Scalar:
    """0, 1, 2 and so on along an axis, in the type of an array's indices."""
    return tile_op(ops.TILE_INDEX, Operands(*as_shape((1, count) if axis else (count, 1))), current().default_int)


def as_tile(thing: Any) -> Scalar:
    if not (isinstance(thing, Scalar) and thing.shape):
        is_gathered = isinstance(thing, ArrayView) and any(getattr(pick, "shape", ()) for pick in thing.picks)
        hint = GATHER_HINT if is_gathered else "Make one with kp.tile.load or zeros."
        raise CompileError(f"expected a tile, but this is {describe(thing)}", hint)
    return thing


def as_shape(given: Any) -> tuple[int, int]:
    lengths = given if isinstance(given, tuple) else (given,)
    shape: Shape = tuple(constant_int(length, "the shape of a tile") for length in lengths)
    if len(shape) not in (1, 2) or any(length < 1 for length in shape):
        raise CompileError(f"a tile cannot have the shape {shape}", "Give it rows and columns, at least one of each.")
    limits.TILE_ELEMENTS.check(math.prod(shape))
    return (1, *shape)[-2], shape[-1]


def as_axis(given: Any) -> int:
    hint = "Axis 1 runs along each row, and axis 0 down each column."
    if given is None:
        raise CompileError("this function on tiles needs one axis", hint)
    if not -2 <= (axis := constant_int(given, "the axis")) < 2:
        raise CompileError(f"a tile has no axis {axis}", hint)
    return axis % 2
