"""Reductions of every element of an array, in the kernel language. Sums are taken in order.

As in NumPy, a sum of integers does not wrap before 64 bits, and one of 16-bit floats is rounded once.
"""

from __future__ import annotations

import math
from typing import Any

from kernelpy.ir.types import f32
from kernelpy.lang import folds
from kernelpy.lang.intrinsics.derivatives import flat_at_zero
from kernelpy.lang.tracer import intrinsic


@intrinsic
def _furthest(is_min: bool, x: Any) -> Any:
    return folds.furthest(is_min, x.dtype)


@intrinsic
def _flat_at_zero(number: Any) -> Any:
    return flat_at_zero(number)


def _widened(number: Any) -> Any:
    dtype = number.dtype
    return f32(number) if dtype.is_narrow_float else int(number) if dtype.kind in "biu" and dtype.bits < 64 else number


def _as_float(number: Any) -> Any:
    return float(number) if number.dtype.kind in "biu" else _widened(number)


def _rounded(result: Any, x: Any) -> Any:
    return x.dtype(result) if x.dtype.is_narrow_float else result


def _square(number: Any) -> Any:
    return number.real * number.real + number.imag * number.imag if number.dtype.kind == "c" else number * number


def total(x: Any, dtype: Any = None) -> Any:
    if dtype is not None:
        return sum(v.astype(dtype) for v in x.flat)
    return _rounded(sum(_widened(v) for v in x.flat), x)


def prod(x: Any, dtype: Any = None) -> Any:
    if dtype is not None:
        return math.prod(v.astype(dtype) for v in x.flat)
    is_integer = x.dtype.kind in "biu"
    return _rounded(math.prod(int(v) if is_integer and x.dtype.bits < 64 else _widened(v) for v in x.flat), x)


def _mean(x: Any) -> Any:
    return (total(x) if x.dtype.kind in "biu" else sum(_widened(v) for v in x.flat)) / float(x.size)


def mean(x: Any) -> Any:
    return _rounded(_mean(x), x)


def _var(x: Any, ddof: Any) -> Any:
    centre = _mean(x)
    return sum(_square(_as_float(v) - centre) for v in x.flat) / float(max(x.size - ddof, 0))


def var(x: Any, ddof: Any = 0) -> Any:
    return _rounded(_var(x, ddof), x)


def std(x: Any, ddof: Any = 0) -> Any:
    return _rounded(math.sqrt(_var(x, ddof)), x)


def norm(x: Any, ord: Any = None) -> Any:
    if ord is None or ord == (2 if x.ndim == 1 else "fro"):
        return _rounded(_flat_at_zero(math.sqrt(sum(_square(_as_float(v)) for v in x.flat))), x)
    _require_norm(x.ndim, ord)
    if ord == math.inf:
        return _rounded(max((abs(_as_float(v)) for v in x.flat), default=0.0), x)
    if ord == 1:
        return _rounded(sum(abs(_as_float(v)) for v in x.flat), x)
    return _rounded(sum(abs(_as_float(v)) ** ord for v in x.flat) ** (1 / ord), x)


@intrinsic
def _require_norm(ndim: int, ord: Any) -> None:
    if ndim != 1 or not isinstance(ord, int | float) or not ord > 0:
        raise ValueError("in a kernel, ord= is a positive constant for a row, and 'fro' for a matrix")


def _extreme(x: Any, is_min: bool) -> Any:
    if x.size == 0:
        raise ValueError(f"an empty array has no {'minimum' if is_min else 'maximum'}")
    best = x.dtype(_furthest(is_min, x))
    for v in x.flat:
        best = min(best, v) if is_min else max(best, v)
    return best


def least(x: Any) -> Any:
    return _extreme(x, True)


def greatest(x: Any) -> Any:
    return _extreme(x, False)


def ptp(x: Any) -> Any:
    return greatest(x) - least(x)


def _place_of_extreme(x: Any, is_min: bool) -> Any:
    """The first, where a NaN beats every number."""
    if x.size == 0:
        raise ValueError(f"an empty array has no {'argmin' if is_min else 'argmax'}")
    best, place, count = x.dtype(_furthest(is_min, x)), 0, 0
    for v in x.flat:
        if (not (v >= best if is_min else v <= best)) & (best == best):
            best, place = v, count
        count += 1  # noqa: SIM113
    return place


def argmin(x: Any) -> Any:
    return _place_of_extreme(x, True)


def argmax(x: Any) -> Any:
    return _place_of_extreme(x, False)


def has_any(x: Any) -> Any:
    return folds.has(x.flat, True)


def has_all(x: Any) -> Any:
    return not folds.has(x.flat, False)


def count_nonzero(x: Any) -> Any:
    return sum(v != 0 for v in x.flat)


def inner(products: Any) -> Any:
    """The sum in a dot product, which keeps the type of its operands."""
    if products.dtype.kind == "b":
        return has_any(products)
    return total(products) if products.dtype.is_narrow_float else sum(products.flat)
