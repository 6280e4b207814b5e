"""Bit counts of any width, from those of 32 bits."""

from __future__ import annotations

from kernelpy.ir.types import u32
from kernelpy.lang.intrinsics import maths
from kernelpy.mathlib.primitives import Num


def popcount(x: Num) -> Num:
    high, low = _words(x)
    return x.dtype(maths.popcount(high) + maths.popcount(low))


def clz(x: Num) -> Num:
    high, low = _words(x)
    return x.dtype(maths.where(high == 0, maths.clz(low) + 32, maths.clz(high)) - (64 - x.dtype.bits))


def ctz(x: Num) -> Num:
    high, low = _words(x)
    return x.dtype(min(maths.where(low == 0, maths.ctz(high) + 32, maths.ctz(low)), x.dtype.bits))


def _words(x: Num) -> tuple[Num, Num]:
    bits = x.dtype.unsigned(x)
    return u32(bits >> 32 if x.dtype.bits == 64 else 0), u32(bits)
