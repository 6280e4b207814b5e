"""Exponentials, from `exp(x) = 2**n * exp(r)` with `abs(r) <= log(2) / 2`."""

from __future__ import annotations

import math

from kernelpy.ir.types import f32, f64
from kernelpy.lang.intrinsics.maths import fma, where
from kernelpy.mathlib.double_word import Pair, fast_two_sum
from kernelpy.mathlib.floats import BIAS, FRACTION_BITS, power_of_two, round_product, scale
from kernelpy.mathlib.polynomials import horner
from kernelpy.mathlib.primitives import Num, fence

LN2 = math.log(2)
# The first part is short enough that its product with any exponent is exact.
LN2_PARTS = {f32: (0.693145751953125, 1.4286068e-06), f64: (0.6931471805598903, 5.497923018708371e-14)}

# (exp(r) - 1 - r) / r**2 for abs(r) <= log(2) / 2
_EXP = {
    f32: (0.49999997, 0.16666545, 0.041667465, 0.008366423, 0.0013868323),
    f64: (0.5, 0.16666666666666677, 0.04166666666666667, 0.008333333333321697, 0.0013888888888898704,
          0.00019841269885706903, 2.480158727251204e-05, 2.7557244715689496e-06, 2.755733294067924e-07,
          2.510885686872622e-08, 2.089334409571938e-09),
}  # fmt: skip


def exp(x: Num) -> Num:
    return scaled_exp(x, 0)


def exp2(x: Num) -> Num:
    x = _clamp(x, -2 * BIAS[x.dtype], 2 * BIAS[x.dtype])
    whole, n = round_product(x, 1)
    return scale(_exp_near_zero(fence(x - whole) * LN2), n)


def expm1(x: Num) -> Num:
    digits = FRACTION_BITS[x.dtype] + 1
    r, n = _reduce(_clamp(x, -digits, (BIAS[x.dtype] + 1.25) * LN2))
    half = power_of_two(n - 1, x.dtype)  # 2**n itself may overflow when the result does not
    return where(abs(x) < 2.0**-digits, x, 2 * fence(fma(half, _expm1_near_zero(r), fence(half - 0.5))))


def moderate_expm1(x: Num) -> Num:
    """`expm1(x)`, where `exp(x)` is known to be far from overflow and underflow."""
    r, n = _reduce(x)
    power = power_of_two(n, x.dtype)
    return fence(fma(power, _expm1_near_zero(r), fence(power - 1)))


def scaled_exp(x: Num, doublings: int) -> Num:
    """`exp(x) * 2**doublings`, which may be finite when `exp(x)` is not."""
    # At the lower limit `scale` multiplies by zero, which spares the processor a slow underflow.
    limit = 2 * BIAS[x.dtype]
    r, n = _reduce(_clamp(x, (-limit - doublings) * LN2, (limit - doublings) * LN2))
    return scale(_exp_near_zero(r), n + doublings)


def exp_of_pair(x: Pair) -> Num:
    """`exp(x[0] + x[1])`, with so little error before the last rounding that a result that is a float is exact."""
    high, low = x
    limit = 2 * BIAS[high.dtype] * LN2
    ln2_high, ln2_low = LN2_PARTS[high.dtype]
    clamped = _clamp(high, -limit, limit)
    whole, n = round_product(clamped, 1 / LN2)
    r_high = fence(fma(whole, -ln2_high, clamped))
    r_low = fence(fma(whole, -ln2_low, where(abs(high) < limit, low, 0)))
    r = fence(r_high + r_low)
    leading, error = fast_two_sum(1, r_high)
    return scale(fence(leading + fence(fma(r * r, horner(r, _EXP), error + r_low))), n)


def _clamp(x: Num, low: float, high: float) -> Num:
    """Cheaper than `min` and `max`, and it too lets NaN through."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _reduce(x: Num) -> tuple[Num, Num]:
    """`r` and the integer `n` with `x = n * log(2) + r`."""
    high, low = LN2_PARTS[x.dtype]
    whole, n = round_product(x, 1 / LN2)
    return fence(fma(whole, -low, fence(fma(whole, -high, x)))), n


def _exp_near_zero(r: Num) -> Num:
    return fma(fma(horner(r, _EXP), r, 1), r, 1)


def _expm1_near_zero(r: Num) -> Num:
    return fence(fma(r * r, horner(r, _EXP), r))
