"""Gives a gradient the shape of its value. That of a single number is a tile of one element."""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Instr, Program, Shape, Value, broadcast, const
from kernelpy.ir.ops import Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Fill, Operands, Reduction, Transpose
from kernelpy.ir.types import DType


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


def drop_zeros(program: Program) -> Program:
    """Leaves out the additions of `zeros`, wherever broadcasting does their work."""
    return _DropZeros(program).run()


class _DropZeros(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.evaluate is None or not instr.shape:
            return super().instr(instr, args)
        for at, arg in enumerate(args):
            smaller = (*args[:at], _without_zeros(arg), *args[at + 1 :])
            args = smaller if broadcast(*(each.shape for each in smaller)) == instr.shape else args
        result = super().instr(instr, args)
        return bare if (bare := _without_zeros(result)).shape == result.shape else result


def _without_zeros(value: Value) -> Value:
    if isinstance(value, Instr) and value.op is ops.ADD:
        for term, other in (value.args, value.args[::-1]):
            fill = Fill.of(other.args).value if isinstance(other, Instr) and other.op is ops.TILE_FILL else None
            if isinstance(fill, Const) and fill.value == 0 and math.copysign(1, fill.value) < 0:
                return term
    return value
