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


def rough_magnitude(x: Any) -> Any:
    """The first 32 bits of `magnitude(x)`, which compare faster. They put NaN last, and are 0 only for 0."""
    bits = kp.bitcast(abs(magnitude(x)), x.dtype.real.unsigned)
    return kp.i32(bits >> (bits.dtype.bits - 32)) | kp.i32(bits.dtype.bits > 32 and bits != 0)


def from_rough(size: Any, dtype: kp.DType) -> Any:
    """An infinity may come back as NaN."""
    return kp.bitcast(dtype.unsigned(size) << (dtype.bits - 32), dtype)


def abs_squared(x: Any) -> Any:
    return x * x if x.dtype.is_float else x.real * x.real + x.imag * x.imag


def scale_of(size: Any) -> Any:
    """The power of two at or below a magnitude, so that dividing by it is exact. It and its reciprocal are normal."""
    dtype = size.dtype
    bits = kp.bitcast(size, dtype.unsigned) & dtype.unsigned(_EXPONENT_BITS[dtype])
    return kp.clip(kp.bitcast(bits, dtype), TINY[dtype], 1 / TINY[dtype])
