"""The special functions of one float, for the interpreter. None of them raises."""

from __future__ import annotations

import cmath
import itertools
import math
import operator
import statistics
import sys

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # those of even index
_POINT = 120  # the bits after the point, in a sum of integers


def lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (ValueError, OverflowError):
        return math.nan if x <= -1 else math.copysign(math.inf, x)


def digamma(x: float) -> float:
    if x == 0:
        return -math.copysign(math.inf, x)
    if x < 0:
        is_pole = x == -math.inf or x % 1 == 0
        return math.nan if is_pole else digamma(1 - x) - math.pi / math.tan(math.pi * math.remainder(x, 1))
    y = x + 10
    series = [b / (2 * k) * y ** (-2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    return math.log(y) - math.fsum([0.5 / y, *series, *[1 / (x + step) for step in range(10)]])


def erfinv(x: float) -> float:
    size = abs(x)
    if not size < 1:
        return math.copysign(math.inf, x) if size == 1 else math.nan
    if size < 2**-30:
        return x * 0.886226925452758  # half the root of pi
    y = -statistics.NormalDist(0, math.sqrt(0.5)).inv_cdf((1 - size) / 2)
    excess = math.erf(y) - size if size < 0.5 else (1 - size) - math.erfc(y)
    return math.copysign(y - excess * math.exp(y * y) * math.sqrt(math.pi) / 2, x)  # a step of Newton's method


def _power_series(order: int, sign: int, x: float) -> float:
    """In integers, since floats would cancel. `sign` is 1 for a modified Bessel function, and otherwise -1."""
    p, q = x.as_integer_ratio()
    total, term, k, square = 0, 1 << _POINT, 0, (p * p << _POINT) // (4 * q * q)
    while term:
        total, k = total + sign**k * term, k + 1
        term = (term * square >> _POINT) // (k * (k + order))
    top, bottom = total * abs(p) ** order, (2 * q) ** order << _POINT
    return (top / bottom if top < bottom * int(sys.float_info.max) else math.inf) * math.copysign(1, x) ** order


def bessel_i(order: int, x: float) -> float:
    if abs(x) < 720:
        return _power_series(order, 1, x)
    return x if math.isnan(x) else math.inf * math.copysign(1, x) ** order


def bessel_j(order: int, x: float) -> float:
    if abs(x) < 25:
        return _power_series(order, -1, x)
    size, sign = abs(x), math.copysign(1, x) ** order
    if not math.isfinite(x):
        return sign / size
    # Hankel's expansion.
    ratios = (1j * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k) / size for k in range(1, 25))
    series = 1 + sum(reversed([*itertools.accumulate(ratios, operator.mul)]))
    wave: complex = series * (1 - 1j) * (-1j) ** order * cmath.exp(1j * size)
    return sign * wave.real * math.sqrt(1 / math.pi) / math.sqrt(size)
