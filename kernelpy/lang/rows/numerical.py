"""More of NumPy's functions, in the kernel language."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def masked(x: Any, mask: Any) -> Any:
    """`x[mask]`, where both have one axis."""
    kept, count = np.empty_like(x), 0
    for k in range(len(x)):
        if mask[k]:
            kept[count] = x[k]
            count += 1
    return kept[:count]


def nansum(x: Any) -> Any:
    return np.where(np.isnan(x), 0, x).sum()


def nanmean(x: Any) -> Any:
    return nansum(x) / float(np.count_nonzero(~np.isnan(x)))


def nanmin(x: Any) -> Any:
    return np.where(np.isnan(x), np.inf, x).min() if x.dtype.is_float and not np.isnan(x).all() else x.min()


def nanmax(x: Any) -> Any:
    return np.where(np.isnan(x), -np.inf, x).max() if x.dtype.is_float and not np.isnan(x).all() else x.max()


def interp(x: Any, xp: Any, fp: Any) -> Any:
    if len(xp) != len(fp) or len(xp) == 0:
        raise ValueError("np.interp() needs two arrays of one length, which is not 0")
    after = np.searchsorted(xp, x, "right")
    low, high = max(after - 1, 0), min(after, len(xp) - 1)
    if low == high or x == xp[low]:
        return float(fp[low]) if not np.isnan(x) else np.nan
    slope = (float(fp[high]) - float(fp[low])) / (float(xp[high]) - float(xp[low]))
    return slope * (x - float(xp[low])) + float(fp[low])


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b))


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    close = isclose(a, b, rtol, atol)
    return np.all(close) if np.ndim(close) else close


def math_isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    is_near = abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)
    return a == b or (is_near and math.isfinite(a) and math.isfinite(b))


def array_equal(a: Any, b: Any) -> Any:
    return a.shape == b.shape and np.all(a == b)


def roll(x: Any, shift: Any) -> Any:
    return x[(np.arange(len(x)) - shift) % len(x)]


def gcd(a: Any, b: Any) -> Any:
    a, b = abs(a), abs(b)
    while b:
        a, b = b, a % b
    return a
