"""The matrix instructions of each architecture."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache

from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.ir.nodes import MatrixInstruction
from kernelpy.ir.types import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, i32, u8

PTX_TYPES = {f16: "f16", bf16: "bf16", f32: "tf32", f64: "f64", i8: "s8", u8: "u8", f8e4m3: "e4m3", f8e5m2: "e5m2"}

_BYTES = list(itertools.product((i8, u8), repeat=2))
_FP8 = [(f8e4m3, f8e4m3), (f8e5m2, f8e5m2)]
_HALVES = [(f16, f16), (bf16, bf16)]
_FP8_TERMS = 128  # sums of fp8 products keep about 14 bits, so longer ones are continued in f32

# The best come first. A factor of f32 is TF32.
_TABLE: list[tuple[int, Sequence[tuple[DType, ...]], DType, int, int, bool]] = [
    # least capability, factors, total, rows, depth, whether it is wgmma
    (90, _HALVES, f32, 64, 16, True),
    (90, _FP8, f32, 64, 32, True),
    (90, _BYTES, i32, 64, 32, True),
    (90, [(f32, f32)], f32, 64, 8, True),
    (90, [(f64, f64)], f64, 16, 8, False),
    (89, _FP8, f32, 16, 32, False),
    (80, _HALVES, f32, 16, 16, False),
    (80, _BYTES, i32, 16, 32, False),
    (80, [(f32, f32)], f32, 16, 8, False),
    (80, [(f64, f64)], f64, 8, 4, False),
    (75, [(f16, f16)], f32, 16, 8, False),
    (75, _BYTES, i32, 8, 16, False),
]


@cache
def instructions_of(architecture: Architecture) -> list[MatrixInstruction]:
    return [
        MatrixInstruction(a, b, total, rows, depth, is_wgmma, _FP8_TERMS if factors is _FP8 else None)
        for capability, factors, total, rows, depth, is_wgmma in _TABLE
        if (architecture.is_hopper if is_wgmma else architecture.capability >= capability)
        for a, b in factors
    ]


def depth_unit(dtype: DType) -> int:
    """Every instruction's depth divides this, and a product is padded to a multiple of it."""
    return max(32 // dtype.itemsize, 8)


def is_wgmma_of_tf32(instruction: MatrixInstruction) -> bool:
    """It would cut the low bits off its factors, so they are rounded on their way to shared memory."""
    return instruction.is_asynchronous and instruction.a is f32


def can_transpose(instruction: MatrixInstruction) -> bool:
    """Whether a factor's rows in shared memory may run across the depth."""
    return instruction.a.is_half if instruction.is_asynchronous else instruction.a.itemsize > 1


def can_be_held(instruction: MatrixInstruction) -> bool:
    """Whether a left factor may stay in registers, where a thread holds columns in pairs."""
    return instruction.a.itemsize > 1 and not is_wgmma_of_tf32(instruction)
