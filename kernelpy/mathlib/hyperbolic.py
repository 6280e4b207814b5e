"""The hyperbolic functions and their inverses, arranged so that nothing cancels or overflows early."""

from __future__ import annotations

import math

from kernelpy.ir.types import f32, f64
from kernelpy.lang.intrinsics.maths import fma, where
from kernelpy.mathlib.exponential import LN2, moderate_expm1, scaled_exp
from kernelpy.mathlib.floats import FRACTION_BITS
from kernelpy.mathlib.logarithm import log1p
from kernelpy.mathlib.polynomials import odd_series
from kernelpy.mathlib.primitives import Num, div_moderate, fence

_TANH_IS_ONE = {f32: 9.02, f64: 19.07}

# (sinh(x) - x) / x**3 in terms of x**2, for abs(x) <= 1
_SINH = {
    f32: (0.16666718, 0.008330223, 0.00020376634),
    f64: (0.16666666666666669, 0.008333333333332915, 0.00019841269841589223, 2.7557319108502365e-06,
          2.5052130670901647e-08, 1.6056687631295184e-10, 7.775670123524407e-13),
}  # fmt: skip


def sinh(x: Num) -> Num:
    size = abs(x)
    half = scaled_exp(size, -1)
    return math.copysign(where(size < 1, odd_series(size, size * size, _SINH), half - 0.25 / half), x)


def cosh(x: Num) -> Num:
    half = scaled_exp(abs(x), -1)
    return half + 0.25 / half


def tanh(x: Num) -> Num:
    size = abs(x)
    growth = moderate_expm1(2 * size)
    return math.copysign(where(size > _TANH_IS_ONE[x.dtype], 1, div_moderate(growth, growth + 2)), x)


def asinh(x: Num) -> Num:
    size = abs(x)
    excess = size + size * size / (1 + math.sqrt(fma(size, size, 1)))
    return math.copysign(_log_of_sum(size, excess), x)


def acosh(x: Num) -> Num:
    above = fence(x - 1)
    excess = above + math.sqrt(fma(above, above, 2 * above))
    return where(x < 1, math.nan, _log_of_sum(x, excess))


def atanh(x: Num) -> Num:
    size = abs(x)
    return math.copysign(0.5 * log1p(2 * size / (1 - size)), x)


def _log_of_sum(x: Num, excess: Num) -> Num:
    """`log(x + sqrt(x**2 +- 1))`, given that sum's `excess` over 1. For a huge `x` it is `log(2 * x)`."""
    is_huge = x > 2.0 ** FRACTION_BITS[x.dtype]
    return log1p(where(is_huge, x, excess)) + where(is_huge, LN2, x.dtype(0))
