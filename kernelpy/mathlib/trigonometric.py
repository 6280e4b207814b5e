"""Sine, cosine and tangent, from those of an angle within `pi/4` of zero."""

from __future__ import annotations

from kernelpy.ir.types import f32, f64
from kernelpy.lang.intrinsics.maths import fma, where
from kernelpy.mathlib.floats import flip_sign, sign_bit
from kernelpy.mathlib.polynomials import horner, odd_series
from kernelpy.mathlib.primitives import Num
from kernelpy.mathlib.range_reduction import reduce_angle

# (sin(r) - r) / r**3 in terms of r**2, for abs(r) <= pi/4 + 0.02
_SIN = {
    f32: (-0.16666652, 0.008332014, -0.00019495662),
    f64: (-0.16666666666666619, 0.00833333333331899, -0.0001984126982703279, 2.7557312721789942e-06,
          -2.5050605541608593e-08, 1.5887933115592094e-10),
}  # fmt: skip

# (cos(r) - 1) / r**2 in terms of r**2, for abs(r) <= pi/4 + 0.02
_COS = {
    f32: (-0.5, 0.04166664, -0.001388713, 2.4412086e-05),
    f64: (-0.5, 0.04166666666666657, -0.0013888888888868556, 2.4801587286024237e-05, -2.755731335996235e-07,
          2.0875589373379177e-09, -1.135276984285614e-11),
}  # fmt: skip

# (tan(r) - r) / r**3 in terms of r**2, for abs(r) <= pi/4 + 0.02
_TAN = {
    f32: (0.33333358, 0.1333237, 0.05409353, 0.021107167, 0.011292279, -0.0004915723, 0.004663661),
    f64: (0.3333333333333344, 0.13333333333316036, 0.053968253977854104, 0.02186948826661241, 0.008863240025269219,
          0.003592079369661727, 0.0014561953019888681, 0.0005881321127875667, 0.0002463115097624356,
          7.713297128363582e-05, 7.87059554534681e-05, -3.989290190790615e-05, 6.032318980950515e-05,
          -2.995823357928124e-05, 1.1041241426194135e-05),
}  # fmt: skip


def sin(x: Num) -> Num:
    r, quadrant = reduce_angle(abs(x))
    return flip_sign(sine_in_quadrant(r, quadrant), sign_bit(x))


def cos(x: Num) -> Num:
    r, quadrant = reduce_angle(abs(x))
    return sine_in_quadrant(r, quadrant + 1)


def tan(x: Num) -> Num:
    r, quadrant = reduce_angle(abs(x))
    tangent = odd_series(r, r * r, _TAN)
    return flip_sign(where(quadrant & 1 == 0, tangent, -1 / tangent), sign_bit(x))


def sine_in_quadrant(r: Num, quadrant: Num) -> Num:
    """`sin(quadrant * pi/2 + r)`."""
    square = r * r
    sine, cosine = odd_series(r, square, _SIN), fma(square, horner(square, _COS), 1)
    return flip_sign(where(quadrant & 1 == 0, sine, cosine), (quadrant & 2) << (r.dtype.bits - 2))
