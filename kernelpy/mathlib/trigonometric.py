"""Sine, cosine and tangent, from the sine and cosine of an angle within `pi/4` of zero."""

from __future__ import annotations

from kernelpy.ir.types import f32, f64
from kernelpy.lang.maths import fma, where
from kernelpy.mathlib.floats import flip_sign, sign_bit
from kernelpy.mathlib.polynomials import horner, odd_series
from kernelpy.mathlib.primitives import Num
from kernelpy.mathlib.quadrants import reduce_angle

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


def sin(x: Num) -> Num:
    r, quadrant = reduce_angle(abs(x))
    return flip_sign(sine_in_quadrant(r, quadrant), sign_bit(x))


def cos(x: Num) -> Num:
    r, quadrant = reduce_angle(abs(x))
    return sine_in_quadrant(r, quadrant + 1)


def tan(x: Num) -> Num:
    r, quadrant = reduce_angle(abs(x))
    sine, cosine = _sine_and_cosine(r)
    is_odd = quadrant & 1 != 0
    return flip_sign(where(is_odd, -cosine, sine) / where(is_odd, sine, cosine), sign_bit(x))


def sine_in_quadrant(r: Num, quadrant: Num) -> Num:
    """`sin(quadrant * pi/2 + r)`."""
    sine, cosine = _sine_and_cosine(r)
    return flip_sign(where(quadrant & 1 == 0, sine, cosine), (quadrant & 2) << (r.dtype.bits - 2))


def _sine_and_cosine(r: Num) -> tuple[Num, Num]:
    square = r * r
    return odd_series(r, square, _SIN), fma(square, horner(square, _COS), 1)
