"""Double-word arithmetic: twice the precision, from a float and a far smaller correction to it."""

from __future__ import annotations

from kernelpy.lang.intrinsics.maths import fma
from kernelpy.mathlib.primitives import Num, fence, fma_exact

Pair = tuple[Num, Num]


def two_sum(a: Num, b: Num) -> Pair:
    total = fence(a + b)
    from_b = fence(total - a)
    from_a = fence(total - from_b)
    return total, fence(fence(a - from_a) + fence(b - from_b))


def fast_two_sum(large: Num, small: Num) -> Pair:
    """`two_sum` in half the work, if `abs(large) >= abs(small)` or `large` is 0."""
    total = fence(large + small)
    return total, fence(small - fence(total - large))


def two_product(a: Num, b: Num) -> Pair:
    product = fence(a * b)
    return product, fma_exact(a, b, -product)


def ordered_sum(large: Pair, small: Pair) -> Pair:
    total, error = fast_two_sum(large[0], small[0])
    return total, fence(error + (large[1] + small[1]))


def product(a: Pair, b: Pair) -> Pair:
    rounded, error = two_product(a[0], b[0])
    return rounded, fence(fma(a[0], b[1], fma(a[1], b[0], error)))


def quotient(a: Num, b: Pair) -> Pair:
    reciprocal = 1 / b[0]
    estimate = fence(a * reciprocal)
    return estimate, fence(fma(-estimate, b[1], fma_exact(-estimate, b[0], a)) * reciprocal)
