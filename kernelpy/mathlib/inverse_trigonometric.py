"""The angles that have a given sine, cosine or tangent."""

from __future__ import annotations

import math

from kernelpy.ir.types import f32, f64
from kernelpy.lang.intrinsics.maths import fma, where
from kernelpy.mathlib.floats import sign_bit
from kernelpy.mathlib.polynomials import odd_series
from kernelpy.mathlib.primitives import Num, fence

# (asin(s) - s) / s**3 in terms of s**2, for abs(s) <= 1/2
_ASIN = {
    f32: (0.16666754, 0.07495252, 0.04547604, 0.024152098, 0.04221177),
    f64: (0.16666666666665383, 0.0750000000034299, 0.04464285682349392, 0.030381959331386734, 0.02237175351434334,
          0.01735977126515368, 0.013884596966112578, 0.012173288012458672, 0.006510822184349222, 0.019573972394352452,
          -0.016294147783167786, 0.031958996948894425),
}  # fmt: skip

# (atan(t) - t) / t**3 in terms of t**2, for abs(t) <= 1
_ATAN = {
    f32: (-0.333333, 0.1999853, -0.14264016, 0.10950881, -0.08399312, 0.05788158, -0.031097285, 0.010868918,
          -0.0017828915),
    f64: (-0.3333333333333307, 0.19999999999951745, -0.14285714282587922, 0.11111111007339136, -0.09090907007770742,
          0.07692279888751946, -0.06666404422843626, 0.058805298084478444, -0.05253526794645665, 0.047223484464055124,
          -0.0421924390487793, 0.03664316894027296, -0.02990576531978826, 0.021987103982298098, -0.01390260528012639,
          0.007197905452342383, -0.002885619720831911, 0.0008315631206584088, -0.0001522119039171393,
          1.3230078167873855e-05),
}  # fmt: skip


def asin(x: Num) -> Num:
    is_small, angle = _reduced_arcsine(abs(x))
    return math.copysign(where(is_small, angle, fma(angle, -2, math.pi / 2)), x)


def acos(x: Num) -> Num:
    is_small, angle = _reduced_arcsine(abs(x))
    angle = math.copysign(angle, x)
    return where(is_small, math.pi / 2 - angle, fma(angle, 2, where(x < 0, math.pi, x.dtype(0))))


def atan(x: Num) -> Num:
    size = abs(x)
    is_steep = size > 1
    return math.copysign(_first_quadrant(where(is_steep, 1 / size, size), is_steep), x)


def atan2(y: Num, x: Num) -> Num:
    is_steep = abs(y) > abs(x)
    short, long = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    # Two zeros or two infinities have an angle, though they have no quotient.
    slope = where(short == long, where(long == 0, 0, x.dtype(1)), short / long)
    angle = _first_quadrant(slope, is_steep)
    return math.copysign(where(sign_bit(x) == 0, angle, math.pi - angle), y)


def _reduced_arcsine(size: Num) -> tuple[Num, Num]:
    """Whether `size <= 1/2`, and then `asin(size)`, or else `acos(size) / 2`, which is smooth near 1."""
    is_small = size <= 0.5
    square = where(is_small, size * size, fma(size, -0.5, 0.5))
    return is_small, fence(odd_series(where(is_small, size, math.sqrt(square)), square, _ASIN))


def _first_quadrant(slope: Num, is_steep: Num) -> Num:
    """The angle of a line that has `slope`, at most 1, against the nearer axis."""
    angle = fence(odd_series(slope, slope * slope, _ATAN))
    return where(is_steep, math.pi / 2 - angle, angle)
