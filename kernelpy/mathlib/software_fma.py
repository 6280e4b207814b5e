"""A fused multiply-add, for drivers that may round the product in `fma`."""

from __future__ import annotations

import math

from kernelpy.lang.intrinsics.maths import bitcast, where
from kernelpy.mathlib.double_word import Pair, two_sum
from kernelpy.mathlib.floats import FRACTION_BITS, bits_of
from kernelpy.mathlib.primitives import Num, fence


def fma_exact(a: Num, b: Num, c: Num) -> Num:
    """Within one ULP, and exact if `a * b + c` is a float, so long as no partial product underflows."""
    product = fence(a * b)
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    lost = -product
    for part in (a_high * b_high, a_high * b_low, a_low * b_high, a_low * b_low):  # each step is exact (Dekker)
        lost = fence(lost + part)
    total, error = two_sum(product, fence(c))
    correction = fence(error + lost)
    return fence(where(math.isfinite(correction) & (correction != 0), total + correction, total))


def _split(x: Num) -> Pair:
    """Two floats that add up to `x`, each so short that the product of two is exact."""
    dropped = FRACTION_BITS[x.dtype] // 2 + 1
    high = bitcast((bits_of(x) + (1 << (dropped - 1))) >> dropped << dropped, x.dtype)
    return high, fence(fence(x) - high)
