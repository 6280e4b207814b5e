"""Functions of single elements that the kernel language has no name for. They run in kernels, and never branch."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp


def invert(x: Any) -> Any:
    return x ^ True if x.dtype is kp.bool else ~x


def chain(grad: Any, slope: Any) -> Any:
    product = grad * slope
    return kp.where((grad == 0) & kp.isnan(product), 0, product)


def is_between(x: Any, low: Any, high: Any) -> Any:
    return (low <= x) & (x <= high)


def sigmoid(x: Any) -> Any:
    small = kp.exp(-abs(x))
    return kp.where(x < 0, small, 1) / (1 + small)


def logaddexp(x: Any, y: Any) -> Any:
    """Equal infinities have no difference."""
    return kp.where(x == y, x + math.log(2), kp.max(x, y) + kp.log1p(kp.exp(-abs(x - y))))


def floor_divide(x: Any, y: Any) -> Any:
    """The standard floors the quotient of an infinity, where Python and NumPy go by the remainder."""
    return kp.where(kp.isinf(x) | kp.isinf(y), x / y, x // y) if x.dtype.is_float else x // y


def expm1(x: Any) -> Any:
    """The standard makes the real part of a complex 0 positive, where NumPy keeps its sign."""
    y = kp.expm1(x)
    return complex(kp.where(x == 0, abs(y.real), y.real), y.imag) if x.dtype.is_complex else y


def tanh(x: Any) -> Any:
    """At an infinite real part, the standard's imaginary 0 has the sign of `x.imag`, and NumPy's that of a sine."""
    y = kp.tanh(x)
    return complex(y.real, kp.where(kp.isinf(x.real), kp.copysign(y.imag, x.imag), y.imag)) if x.dtype.is_complex else y


def next_after(x: Any, toward: Any) -> Any:
    word = x.dtype.unsigned
    bits = kp.bitcast(x, word)
    stepped = kp.where((x < toward) == (x > 0), bits + 1, bits - 1)
    smallest = kp.bitcast(toward, word) & (1 << (word.bits - 1)) | 1
    moved = kp.bitcast(kp.where(x == 0, smallest, stepped), x.dtype)
    return kp.where(kp.isnan(x) | kp.isnan(toward), math.nan, kp.where(x == toward, toward, moved))
