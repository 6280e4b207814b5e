"""The derivative of a matrix product, which is two more: `g @ b.T` and `a.T @ g`."""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Instr, Value, const
from kernelpy.ir.tiles import Access, Dot
from kernelpy.ir.types import DType, bf16, bool_, f16, f32, i32
from kernelpy.passes.vjp.tiles.shapes import cast_from, reduced, tile_op, transpose_of, transposed

_KEEP_FINITE = ops.CAST, ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.SELECT, ops.TILE_TRANSPOSE, ops.TILE_FILL


def product(b: Builder, left: Value, right: Value, dtype: DType, is_tf32: bool) -> Value:
    dot = Dot(left.shape[0], right.shape[1], left.shape[1], left, right, const(dtype, 0), is_tf32)
    with b.fast_math(True):
        return tile_op(b, ops.TILE_DOT, dot, dtype)


def flipped(b: Builder, bare: Instr) -> Value:
    """The transpose of a product that has no addend."""
    dot = Dot.of(bare.args)
    return product(b, transposed(b, dot.b), transposed(b, dot.a), bare.dtype, dot.is_tf32)


def pull_back_factor(
    b: Builder, dot: Dot, gradient: Value, *, is_left: bool, is_other_invariant: bool, fast_math: bool
) -> Value:
    """The gradient of the left or the right factor.

    As elsewhere, 0 times anything is 0: a row that lies beyond an array's edge often holds 0 / 0. That takes a
    reduction, which is of the other factor if it can then be left outside a loop.
    """
    other, line = (dot.b, (1, dot.columns)) if is_left else (dot.a, (dot.rows, 1))
    if _may_not_be_finite(other) and is_other_invariant:
        is_finite = b.emit(ops.LT, b.emit(ops.ABS, b.cast(other, gradient.dtype)), math.inf)
        is_sound = b.cast(reduced(b, ops.TILE_MIN, b.cast(is_finite, i32), line), bool_)
        gradient = b.emit(ops.SELECT, b.emit(ops.OR, is_sound, b.emit(ops.EQ, gradient, 0)), gradient, math.nan)
        other = b.emit(ops.SELECT, is_sound, other, 0)
    elif _may_not_be_finite(other):
        largest = reduced(b, ops.TILE_MAX, b.emit(ops.ABS, gradient), line)
        # Before any rounding, which a GPU does to two elements at once.
        other = b.cast(b.emit(ops.SELECT, b.emit(ops.EQ, largest, 0), 0, cast_from(other, f32) or other), other.dtype)
    dtype = _factor_type(other.dtype, gradient, fast_math)
    own, other = b.cast(gradient, dtype), transposed(b, _cast(b, other, dtype))
    is_tf32 = dot.is_tf32 or (dtype is f32 and dot.a.dtype is f16)
    return product(b, *((own, other) if is_left else (other, own)), gradient.dtype, is_tf32)


def _cast(b: Builder, tile: Value, dtype: DType) -> Value:
    """Before any transpose, so that the next one undoes it."""
    inner = transpose_of(tile)
    return transposed(b, b.cast(inner, dtype)) if inner and tile.dtype is not dtype else b.cast(tile, dtype)


def _factor_type(forward: DType, gradient: Value, fast_math: bool) -> DType:
    """It has the digits of the forward product, and enough range for a gradient."""
    if forward is not f16:
        return bf16 if forward.is_narrow_float else forward
    return f16 if fast_math or cast_from(gradient, f16) else f32


def _may_not_be_finite(factor: Value) -> bool:
    """Even though the arrays and the arguments are, and nothing overflows."""
    pending, seen = [factor], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Const) and not math.isfinite(value.value):
            return True
        if not isinstance(value, Instr) or not value.dtype.is_float or value.op is ops.LOAD or value in seen:
            continue
        if value.op is not ops.TILE_LOAD and value.op not in _KEEP_FINITE:
            return True
        seen.add(value)
        pending += [Access.of(value.args).value] if value.op is ops.TILE_LOAD else value.args
    return False
