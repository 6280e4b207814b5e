"""How far each kind of arithmetic may stray from the true result of one instruction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kernelpy.backends.device import Device
from kernelpy.errors import Location
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program
from kernelpy.ir.tiles import Dot
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DType, f32


@dataclass(frozen=True)
class Accuracy:
    is_ieee: bool = False  # `+ - * /`, `sqrt`, `fma` and casts give the interpreter's bits
    is_relaxed: bool = False  # flushes subnormals, forgets the sign of zero, and promises nothing near overflow
    approximates: bool = False  # uses the hardware's `exp`, `log` and `sin`
    rounds_constants: bool = False  # takes a constant to stand for any number that rounds to it
    function_ulps: float = 4
    short_sums: frozenset[Location | None] = frozenset()  # where tensor cores multiply fp8, and keep about 14 bits

    def of(self, instr: Instr) -> Accuracy:
        is_loose = instr.fast and self is not REAL
        return replace(WEBGPU, approximates=True, short_sums=self.short_sums) if is_loose else self

    def ulps(self, instr: Instr) -> float:
        """The error of an instruction whose result is a float, with room for a neighbour to be reordered."""
        if instr.op is ops.TF32:  # every device rounds alike, but a reference function does not round
            return 2**13 if self is REAL else 0
        if instr.op not in ROUNDED and instr.op.exact:
            return 0
        if instr.dtype.is_narrow_float:  # computed in f32, and rounded once
            return 1
        return self.function_ulps if not instr.op.exact else 3 if self.is_relaxed and instr.op in _ITERATIVE else 1


IEEE = Accuracy(is_ieee=True)
WEBGPU = Accuracy(is_relaxed=True, function_ulps=8)
REAL = Accuracy(rounds_constants=True)  # spans the interpreter's result and that of arithmetic with no rounding

_ITERATIVE = (ops.DIV, ops.SQRT)
ROUNDED = (ops.ADD, ops.SUB, ops.MUL, ops.FMA, ops.MOD, ops.FLOORDIV, ops.CAST, ops.TF32, *_ITERATIVE)


def promised_by(device: Device) -> Accuracy:
    return WEBGPU if device.family == "webgpu" else IEEE


def with_short_sums(accuracy: Accuracy, device: Device, program: Program) -> Accuracy:
    products = ((x.where, Dot.of(x.args).a.dtype) for x in instructions(program.body) if x.op is ops.TILE_DOT)
    places = frozenset(where for where, dtype in products if dtype.is_float and dtype.bits == 8)
    return (
        replace(accuracy, short_sums=places) if places and program.fast_math and device.family == "cuda" else accuracy
    )


class Precision(NamedTuple):
    epsilon: float  # the most that one ULP can be, as a fraction of the value
    least: float  # the smallest subnormal
    tiny: float  # anything smaller may be flushed
    huge: float  # a relaxed device promises nothing about anything larger


@cache
def precision(dtype: DType) -> Precision:
    tiny = float(np.finfo((f32 if dtype.is_narrow_float else dtype).dtype).tiny)
    info = ml_dtypes.finfo(dtype.dtype)  # type: ignore[no-untyped-call]
    return Precision(float(info.eps), float(info.smallest_subnormal), tiny, 1 / tiny)
