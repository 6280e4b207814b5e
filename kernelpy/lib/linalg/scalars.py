"""Arithmetic that serves real and complex numbers alike. The functions of numbers run in kernels."""

from __future__ import annotations

from typing import Any

import kernelpy as kp

EPSILON = {kp.f32: 2.0**-23, kp.f64: 2.0**-52}
TINY = {kp.f32: 2.0**-126, kp.f64: 2.0**-1022}  # the least normal number
_EXPONENT_BITS = {kp.f32: 0xFF << 23, kp.f64: 0x7FF << 52}


def magnitude(x: Any) -> Any:
    """Within a factor of 1.5 of `abs(x)`, and cheaper."""
    return abs(x) if x.dtype.is_float else max(abs(x.real), abs(x.imag))


def abs_squared(x: Any) -> Any:
    return x * x if x.dtype.is_float else x.real * x.real + x.imag * x.imag


def scale_of(size: Any) -> Any:
    """The power of two at or below a magnitude, so that dividing by it is exact. It and its reciprocal are normal."""
    dtype = size.dtype
    bits = kp.bitcast(size, dtype.unsigned) & dtype.unsigned(_EXPONENT_BITS[dtype])
    return kp.clip(kp.bitcast(bits, dtype), TINY[dtype], 1 / TINY[dtype])
