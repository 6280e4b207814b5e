"""The remainder that has the sign of the dividend, as in C. It is always exact."""

from __future__ import annotations

import math

from kernelpy.lang.intrinsics.maths import rint, where
from kernelpy.mathlib.floats import BIAS, FRACTION_BITS, SMALLEST_NORMAL, scale, significand_and_exponent
from kernelpy.mathlib.primitives import Num, fma_exact, quot


def fmod(a: Num, b: Num) -> Num:
    if a.dtype.is_float:
        return math.copysign(_float_remainder(abs(a), abs(b)), a)
    leaves_nothing = b == 0 if a.dtype.kind == "u" else (b == 0) | (b == -1)
    divisor = where(leaves_nothing, 1, b)
    return a - quot(a, divisor) * divisor


def _float_remainder(a: Num, b: Num) -> Num:
    quotient = rint(a / b)
    remainder = fma_exact(-quotient, b, a)
    remainder = where(a < b, a, where(remainder < 0, remainder + b, remainder))
    # The margins allow for a driver that divides a few ULP wrong and flushes subnormals.
    digits = FRACTION_BITS[a.dtype] + 1
    is_moderate = (b > SMALLEST_NORMAL[a.dtype] * 2.0**digits) & (a < a.dtype.max / 4)
    if not (is_moderate & (quotient < 2.0 ** (digits - 4))):
        remainder = _long_division(a, b)
    return remainder


def _long_division(a: Num, b: Num) -> Num:
    if not (math.isfinite(a) & (b > 0) & (a >= b)):
        return where(math.isfinite(a) & (a < b), a, math.nan)
    remainder, exponent = significand_and_exponent(a)
    divisor, last_exponent = significand_and_exponent(b)
    spare_bits = a.dtype.bits - FRACTION_BITS[a.dtype] - 1
    while True:
        step = min(exponent - last_exponent, spare_bits)
        remainder <<= step
        remainder -= quot(remainder, divisor) * divisor
        exponent -= step
        if exponent == last_exponent:
            return scale(a.dtype(remainder), a.dtype.signed(exponent) - (BIAS[a.dtype] + FRACTION_BITS[a.dtype]))
