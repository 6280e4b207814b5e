"""The arithmetic that NumPy lacks or defines differently, evaluated with NumPy.

Operands are arrays of one dtype. Callers silence NumPy's floating-point warnings.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The floats that NumPy lacks, with their names in ml_dtypes.
ML_FLOATS = {"bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}


def is_ml_float(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ in ML_FLOATS.values()


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_ml_float(dtype)


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _round_to_odd(rounded: Array, error: Array) -> Array:
    """Marks an inexact result in its last bit, so that rounding it again to fewer bits is right."""
    is_even = _unsigned(rounded) & 1 == 0
    nudge = is_even & np.isfinite(rounded) & (np.abs(error) > 0)
    return np.where(nudge, np.nextafter(rounded, np.copysign(np.inf, error).astype(rounded.dtype)), rounded)


def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"a cast to {dtype} would drop the imaginary part; take .real, .imag or abs() first")
    with np.errstate(all="ignore"):
        if is_float(x.dtype) and dtype.kind in "iu":
            wide, limits = x.astype(np.float64), np.iinfo(dtype)
            too_high = wide >= float(limits.max)
            fitting = np.where(np.isnan(wide) | too_high, 0, np.maximum(wide, float(limits.min)))
            return np.where(too_high, dtype.type(limits.max), fitting.astype(dtype))
        if is_ml_float(dtype) and x.dtype != np.float32:
            return _to_odd_float32(x).astype(dtype)
        if is_ml_float(x.dtype):
            x = x.astype(np.float32)
        return x.astype(dtype)


def _to_odd_float32(x: Array) -> Array:
    if x.dtype.kind in "iu" and x.itemsize == 8:
        high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
        wide = np.asarray(high + low)
        wide = _round_to_odd(wide, low - (wide - high))
    else:
        wide = x.astype(np.float64)
    rounded = wide.astype(np.float32)
    return _round_to_odd(rounded, wide - rounded)


def in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` evaluated in f64 and rounded to its operands' type."""
    return lambda *xs: cast(np.asarray(function(*(x.astype(np.float64) for x in xs))), xs[0].dtype)


def elementwise(function: Callable[..., float]) -> Callable[..., Array]:
    return np.vectorize(function, otypes=[np.float64])


def computed_in_f32(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function`, with narrow floats evaluated in f32 and rounded."""

    def evaluate(*xs: Array) -> Array:
        if is_float(xs[0].dtype) and xs[0].itemsize < 4:
            return function(*(x.astype(np.float32) for x in xs)).astype(xs[0].dtype)
        return function(*xs)

    return evaluate


def tf32(x: Array) -> Array:
    last_place = np.maximum(np.frexp(x)[1], np.finfo(np.float32).minexp + 1) - 11
    return np.asarray(np.ldexp(np.rint(np.ldexp(x, -last_place)), last_place))


def minimum(a: Array, b: Array) -> Array:
    if not is_float(a.dtype):
        return np.minimum(a, b)
    return np.where((a < b) | np.isnan(a) | ((a == b) & np.signbit(a)), a, b)


def maximum(a: Array, b: Array) -> Array:
    if not is_float(a.dtype):
        return np.maximum(a, b)
    return np.where((a > b) | np.isnan(a) | ((a == b) & np.signbit(b)), a, b)


def quotient(a: Array, b: Array) -> Array:
    return np.asarray(np.floor_divide(a - np.fmod(a, b), b))


def power(base: Array, exponent: Array) -> Array:
    if is_float(base.dtype):
        return in_double(_float_power)(base, exponent)
    negative = exponent < 0
    result = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), base.dtype.type(0), result)


def _float_power(base: Array, exponent: Array) -> Array:
    # Full arrays keep NumPy off its fast paths for a scalar exponent, which differ at -0 and -inf.
    shape = np.broadcast_shapes(base.shape, exponent.shape)
    base, exponent = (np.broadcast_to(x, shape).flatten() for x in (base, exponent))
    root = np.where(base == -np.inf, np.inf, np.sqrt(base) + 0.0)
    power: Array = np.where(exponent == 0.5, root, base**exponent)
    return power.reshape(shape)


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return elementwise(_exact_fma)(a, b, c)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = np.asarray(product + addend)
    shifted = total - product
    error = (product - (total - shifted)) + (addend - shifted)
    return cast(_round_to_odd(total, error), a.dtype)


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    (an, ad), (bn, bd), (cn, cd) = (x.as_integer_ratio() for x in (a, b, c))
    numerator = an * bn * cd + cn * ad * bd
    try:
        return numerator / (ad * bd * cd)  # Python rounds a quotient of integers correctly
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def popcount(x: Array) -> Array:
    return np.bitwise_count(_unsigned(x)).astype(x.dtype)


def leading_zeros(x: Array) -> Array:
    smeared = _unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> shift)
    return np.bitwise_count(~smeared).astype(x.dtype)


def trailing_zeros(x: Array) -> Array:
    return popcount(np.asarray(~x & (x - x.dtype.type(1))))
