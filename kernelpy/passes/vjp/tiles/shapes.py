"""Gives a gradient the shape of its value. That of a single number is a tile of one element."""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Instr, Program, Shape, Value, const
from kernelpy.ir.ops import Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Fill, Operands, Reduction, Transpose
from kernelpy.ir.types import DType, f32


def tile_op(b: Builder, op: Op, operands: Operands, dtype: DType) -> Value:
    return b.instruction(op, operands.args(), dtype)


def zeros(b: Builder, dtype: DType, shape: Shape) -> Value:
    """They are -0, since adding that changes nothing, and so can be left out."""
    return tile_op(b, ops.TILE_FILL, Fill.shaped(shape or (1, 1), const(dtype, -0.0)), dtype)


def positions(b: Builder, dtype: DType, shape: Shape, axis: int) -> Value:
    """Each element's index along an axis, as a row or a column."""
    return tile_op(b, ops.TILE_INDEX, Operands.shaped((1, shape[1]) if axis else (shape[0], 1)), dtype)


def spread(b: Builder, value: Value, shape: Shape) -> Value:
    return value if value.shape == (shape or (1, 1)) else b.emit(ops.ADD, value, zeros(b, value.dtype, shape))


def reduced(b: Builder, op: Op, tile: Value, shape: Shape) -> Value:
    """Combines the elements along each axis on which `shape` is shorter."""
    for axis, length in reversed(list(enumerate(shape or (1, 1)))):
        if length < tile.shape[axis]:
            result = (tile.shape[0], 1) if axis else (1, tile.shape[1])
            with b.fast_math(op is ops.TILE_SUM):
                tile = tile_op(b, op, Reduction.shaped(result, *tile.shape, tile), tile.dtype)
    return tile


def transposed(b: Builder, tile: Value) -> Value:
    return transpose_of(tile) or tile_op(b, ops.TILE_TRANSPOSE, Transpose.shaped(tile.shape[::-1], tile), tile.dtype)


def transpose_of(value: Value) -> Value | None:
    """`x`, if the value is `x.T`."""
    return Transpose.of(value.args).tile if isinstance(value, Instr) and value.op is ops.TILE_TRANSPOSE else None


def drop_spreading(program: Program) -> Program:
    """Leaves out the additions of `zeros` where broadcasting does their work, and a widening that is undone."""
    return _DropSpreading(program).run()


class _DropSpreading(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.smaller: dict[Value, Value] = {}  # each broadcasts to its key

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.evaluate is None or not instr.shape:
            return super().instr(instr, args)
        is_rounding = instr.op is ops.CAST and args[0].dtype is f32 and instr.dtype.is_narrow_float
        if is_rounding and (narrow := cast_from(args[0], instr.dtype)):
            return narrow
        least = tuple(self.smaller.get(arg, arg) for arg in args)
        terms = [arg for arg in least if not _is_zeros(arg)] if instr.op is ops.ADD else least
        small = terms[0] if len(terms) == 1 < len(least) else super().instr(instr, least)
        if small.shape == instr.shape:
            return small
        self.smaller[whole := super().instr(instr, args)] = small
        return whole


def cast_from(value: Value, dtype: DType) -> Value | None:
    """`x`, if the value is a cast of an `x` of this type."""
    source = value.args[0] if isinstance(value, Instr) and value.op is ops.CAST else None
    return source if source and source.dtype is dtype else None


def _is_zeros(value: Value) -> bool:
    fill = Fill.of(value.args).value if isinstance(value, Instr) and value.op is ops.TILE_FILL else None
    return isinstance(fill, Const) and fill.value == 0 and math.copysign(1, fill.value) < 0
