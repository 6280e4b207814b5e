"""Matrix products, and the reductions whose order is the device's to choose."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import const
from kernelpy.ir.ops import Op
from kernelpy.ir.tiles import Dot, Reduction
from kernelpy.ir.types import DType, f32, fixed, i32
from kernelpy.lang.intrinsics.tiles.shapes import as_axis, as_shape, as_tile, positions
from kernelpy.lang.promotion import promote
from kernelpy.lang.scalars import Scalar, apply, as_python, cast, constant_int, convert, describe, pair, select, tile_op
from kernelpy.lang.tracer import current, intrinsic


@intrinsic
def dot(a: Any, b: Any, tf32: Any = False) -> Any:
    """`a @ b`. Narrow types accumulate in f32 or i32. `tf32` first rounds f32 operands to 11 bits, for tensor cores."""
    (height, k), (other_k, width) = as_tile(a).shape, as_tile(b).shape
    if k != other_k:
        raise CompileError(f"cannot multiply {describe(a)} by {describe(b)}", "The inner lengths must be equal.")
    if a.dtype.is_complex or b.dtype.is_complex:
        return _complex_dot(a, b, tf32)
    dtype = promote(a.dtype, b.dtype)
    if dtype.is_narrow_float and any(x.dtype.is_integer and x.dtype.bits > 8 for x in (a, b)):
        dtype = f32  # or the integers would be rounded
    total, rounds = fixed(accumulator(dtype)), constant_int(tf32, "tf32") != 0
    if rounds and dtype is not f32:
        raise CompileError(f"tf32 is for products of f32, but this is one of {dtype}", "Leave it out, or cast both.")
    # Narrow integers keep their own types, of which hardware multiplies several at once.
    is_narrow = not dtype.is_float and all(operand.dtype.bits < 32 for operand in (a, b))
    total = i32 if is_narrow else total  # even in a launch whose indices have 64 bits
    left, right = (x.value if is_narrow else convert(x, dtype if dtype.is_float else total) for x in (a, b))
    with _reassociating():
        return tile_op(ops.TILE_DOT, Dot(*as_shape((height, width)), k, left, right, const(total, 0), rounds), total)


def _complex_dot(a: Scalar, b: Scalar, tf32: Any) -> Scalar:
    if not (a.dtype.is_complex and b.dtype.is_complex):
        return pair(*(dot(*x, tf32) for x in ((a.real, b.real), (a.imag, b) if a.dtype.is_complex else (a, b.imag))))
    real = dot(a.real, b.real, tf32) + dot(-a.imag, b.imag, tf32)  # a sum fuses into the product
    return pair(real, dot(a.real, b.imag, tf32) + dot(a.imag, b.real, tf32))


@intrinsic
def sum(tile: Any, axis: Any) -> Any:
    """The sums along an axis, which keeps a length of 1. Narrow types are summed in 32 bits."""
    with _reassociating():
        return _reduce(ops.TILE_SUM, tile, axis)


@intrinsic
def min(tile: Any, axis: Any) -> Any:
    """The least elements along an axis, which keeps a length of 1."""
    return cast(_reduce(ops.TILE_MIN, tile, axis), tile.value.dtype)


@intrinsic
def max(tile: Any, axis: Any) -> Any:
    """The greatest elements along an axis, which keeps a length of 1."""
    return cast(_reduce(ops.TILE_MAX, tile, axis), tile.value.dtype)


@intrinsic
def argmin(tile: Any, axis: Any) -> Any:
    """Where the least element first stands along an axis, which keeps a length of 1. NaN wins."""
    return _first_place(tile, min(tile, axis), as_axis(axis))


@intrinsic
def argmax(tile: Any, axis: Any) -> Any:
    """Where the greatest element first stands along an axis, which keeps a length of 1. NaN wins."""
    return _first_place(tile, max(tile, axis), as_axis(axis))


def _first_place(tile: Scalar, best: Scalar, axis: int) -> Any:
    is_best, length = tile == best, tile.shape[axis]
    if tile.dtype.is_float:
        is_best |= apply(ops.ISNAN, tile)
    return min(select(is_best, as_python(positions(length, axis).value), length - 1), axis)


def _reduce(op: Op, tile: Any, axis: Any) -> Scalar:
    (height, width), dtype = as_tile(tile).shape, accumulator(tile.value.dtype)
    shape = (height, 1) if as_axis(axis) else (1, width)
    return tile_op(op, Reduction(*shape, height, width, convert(tile, dtype)), dtype)


def accumulator(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else current().python_type(current().default_int)


def _reassociating() -> AbstractContextManager[None]:
    return current().fast_math(True)
