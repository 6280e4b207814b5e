"""Intervals that hold every value which a number may rightly have.

An interval is an f64 array whose first row is the low ends and whose last row is the high ends, so a
row alone is exact values. Both ends NaN is certainly NaN. The whole line is *anything*, NaN included.
An interval whose ends have the same bits says only that the value is exact: f64 cannot hold every i64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelpy.ir.numerics import Array
from kernelpy.ir.types import DType, bool_
from kernelpy.testing.bounds.accuracy import precision

Interval = Array

ANYTHING: Interval = np.array([[-np.inf], [np.inf]])
EXACT_INTEGERS = 2.0**52
_ZEROS = np.array([[-0.0], [0.0]])


def exactly(values: Any) -> Interval:
    return np.asarray(values).astype(np.float64).reshape(1, -1)


def is_inexact(interval: Interval) -> Array:
    return interval[0].view(np.int64) != interval[-1].view(np.int64)  # type: ignore[no-any-return]


def is_anything(interval: Interval) -> Array:
    return (interval[0] == -np.inf) & (interval[-1] == np.inf)  # type: ignore[no-any-return]


def magnitude(interval: Interval) -> Array:
    return np.maximum(np.abs(interval[0]), np.abs(interval[-1]))  # type: ignore[no-any-return]


def contains(interval: Interval, values: Array) -> Array:
    is_nan_too = np.isnan(values) & np.isnan(interval[0])
    return (interval[0] <= values) & (values <= interval[-1]) | is_nan_too | is_anything(interval)  # type: ignore[no-any-return]


def between(low: Array, high: Array, dtype: DType) -> Interval:
    """The interval of a result that lies between these before it overflows. A NaN in either means anything."""
    if dtype is bool_:
        return np.array([low > 0, ~(high < 1)], np.float64)
    if dtype.is_integer:
        fits = (low >= max(dtype.min, -EXACT_INTEGERS)) & (high <= min(dtype.max, EXACT_INTEGERS))
        return np.where(fits, np.array([low, high]) + 0.0, ANYTHING)
    ends = np.array([np.minimum(low, dtype.max), np.maximum(high, -dtype.max)])
    outside = np.abs(ends) > dtype.max
    if not dtype.has_infinity:  # what overflows is NaN
        outside = (np.abs(np.array([low, high])) > dtype.max).any(0)
    ends = np.where(ends == 0, _ZEROS, np.where(outside, ANYTHING, ends))
    return np.where(low <= high, ends, ANYTHING)


def hull(a: Interval, b: Interval, dtype: DType) -> Interval:
    return between(np.minimum(a[0], b[0]), np.maximum(a[-1], b[-1]), dtype)


def flushed(interval: Interval, dtype: DType) -> Interval:
    """With both zeros wherever an end is zero or subnormal."""
    is_small = np.abs(interval) < precision(dtype).tiny
    if not is_small.any():
        return interval
    low, high = interval[0], interval[-1]
    return np.array([np.where(is_small[0] & (low >= 0), -0.0, low), np.where(is_small[-1] & (high <= 0), 0.0, high)])


def samples(interval: Interval) -> Array:
    """Rows of points among which a function has its extremes, if it turns only at zero."""
    has_zero = (interval[0] < 0) & (interval[-1] >= 0) | (interval[0] <= 0) & (interval[-1] > 0)
    if len(interval) == 1 or not has_zero.any():
        return interval
    return np.concatenate([interval, np.where(has_zero, _ZEROS, interval)])
