"""The ops that only the library may call, because they are partial or exist for one driver's sake."""

from __future__ import annotations

from typing import Any

from kernelpy.ir import ops
from kernelpy.ir.types import DType
from kernelpy.lang.scalars import Scalar, apply
from kernelpy.lang.tracer import current, intrinsic

Num = Any  # a run-time number, or a literal


@intrinsic
def quot(a: Num, b: Num) -> Num:
    """`a / b` rounded towards zero. `b` must not be 0 or -1."""
    return apply(ops.QUOT, a, b)


@intrinsic
def div_moderate(a: Num, b: Num) -> Num:
    """`a / b`, where no step of Newton's method can overflow or underflow. CUDA then spares a test and a branch."""
    return apply(ops.DIV_MODERATE, a, b)


@intrinsic
def shl_wrapping(x: Num, count: Num) -> Num:
    """`x << (count % width)`."""
    return apply(ops.SHL_WRAPPING, x, count)


@intrinsic
def shr_wrapping(x: Num, count: Num) -> Num:
    """`x >> (count % width)`."""
    return apply(ops.SHR_WRAPPING, x, count)


@intrinsic
def to_integer(x: Num, dtype: DType) -> Num:
    """`x` truncated to an integer of 32 or 64 bits; any value if it does not fit."""
    return Scalar(current().emit(ops.TO_INTEGER, x.value, dtype=dtype))


@intrinsic
def fence(x: Num) -> Num:
    """`x`, rounded here and now: a WebGPU driver cannot fuse or reorder across it. It is free elsewhere."""
    return apply(ops.FENCE, x)


@intrinsic
def fma_exact(a: Num, b: Num, c: Num) -> Num:
    """`a * b + c` where the unrounded product matters. A WebGPU driver may round the product in `fma`."""
    return apply(ops.FMA_EXACT, a, b, c)
