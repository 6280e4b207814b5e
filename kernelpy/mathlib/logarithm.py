"""Logarithms, from `log(x) = e * log(2) + log(m)` with `m` between `sqrt(1/2)` and `sqrt(2)`."""

from __future__ import annotations

import math

from kernelpy.ir.types import f32, f64, i32
from kernelpy.lang.intrinsics.maths import bitcast, fma, where
from kernelpy.mathlib.exponential import LN2
from kernelpy.mathlib.floats import BIAS, FRACTION_BITS, SMALLEST_NORMAL
from kernelpy.mathlib.polynomials import horner
from kernelpy.mathlib.primitives import Num, fence

# The first part is short enough that its product with any exponent is exact.
_LOG10_2_PARTS = {f32: (0.301025390625, 4.605039e-06), f64: (0.30102999566383914, 1.42050232272661e-13)}

# f32: (log(1 + f) - f) / f**2 for 1 + f in [sqrt(1/2), sqrt(2)]
# f64: (2 * atanh(s) - 2 * s) / s**3 in terms of s**2, for abs(s) <= 0.172
_LOG = {
    f32: (-0.4999999, 0.33333945, -0.25001776, 0.19962242, -0.1657032, 0.14916322, -0.14307618, 0.08738744),
    f64: (0.6666666666666734, 0.3999999999941653, 0.2857142874207016, 0.22222198599453344, 0.18183563194894314,
          0.15314074935324606, 0.14795742175809312),
}  # fmt: skip


def log(x: Num) -> Num:
    m, e = decompose(x)
    return fma(e, LN2, _log_near_one(m))


def log_of_normal(x: Num) -> Num:
    """`log` of a positive number that is neither subnormal nor infinite. It has no branch, so it takes tiles."""
    m, e = _decompose_normal(x)
    return fma(e, LN2, _log_near_one(m))


def log2(x: Num) -> Num:
    m, e = decompose(x)
    return fma(_log_near_one(m), 1 / LN2, e)


def log10(x: Num) -> Num:
    m, e = decompose(x)
    high, low = _LOG10_2_PARTS[x.dtype]
    return fma(e, high, fence(fma(_log_near_one(m), math.log10(math.e), e * low)))


def log1p(x: Num) -> Num:
    rounded = fence(1 + x)
    correction = fence(x - fence(rounded - 1)) / rounded  # what the rounding lost, times the slope
    m, e = decompose(rounded)
    result = fma(e, LN2, fence(_log_near_one(m) + where(abs(correction) < 1, correction, 0)))
    return where(rounded == 1, x, result)


def decompose(x: Num) -> tuple[Num, Num]:
    """The floats `m` and `e` with `x = m * 2**e`. If `log(x)` is infinite or NaN, `e` is that and `m` is in range."""
    m, e = _decompose_normal(x)
    if not ((x >= SMALLEST_NORMAL[x.dtype]) & (x < math.inf)):
        # The bits of a subnormal count multiples of the least one.
        m, e = _decompose_normal(x.dtype(bitcast(x, x.dtype.signed)))
        e -= BIAS[x.dtype] + FRACTION_BITS[x.dtype] - 1
        e = where(x > 0, where(x < math.inf, e, x), where(x == 0, -math.inf, x.dtype(math.nan)))
    return m, e


def _decompose_normal(x: Num) -> tuple[Num, Num]:
    fraction_bits, least = FRACTION_BITS[x.dtype], bitcast(x.dtype(math.sqrt(0.5)), x.dtype.signed)
    above = bitcast(x, x.dtype.signed) - least
    return bitcast((above & (2**fraction_bits - 1)) + least, x.dtype), x.dtype(i32(above >> fraction_bits))


def _log_near_one(m: Num) -> Num:
    f = fence(m - 1)
    if m.dtype is f32:
        return fence(fma(f * f, horner(f, _LOG), f))
    # A division costs less than the 13 more terms that f64 would need. log(m) = 2 * atanh(s), and 2 * s = f - s * f.
    s = f / (m + 1)
    square = s * s
    return fence(fma(s, fence(fma(square, horner(square, _LOG), -f)), f))
