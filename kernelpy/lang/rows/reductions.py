"""Reductions of every element of an array, in the kernel language.

As in NumPy, a sum of integers does not wrap before 64 bits, and one of 16-bit floats is rounded once. A long sum
of floats is taken in blocks, since one accumulator would lose its later terms.
"""

from __future__ import annotations

import math
from typing import Any

from kernelpy.ir.nodes import Const
from kernelpy.ir.types import f32
from kernelpy.lang import folds
from kernelpy.lang.intrinsics.derivatives import flat_at_zero
from kernelpy.lang.tracer import intrinsic
from kernelpy.lang.views import allocation

_BLOCK = 4096


@intrinsic
def _furthest(is_min: bool, x: Any) -> Any:
    return folds.furthest(is_min, x.dtype)


@intrinsic
def _flat_at_zero(number: Any) -> Any:
    return flat_at_zero(number)


@intrinsic
def _is_short(x: Any) -> bool:
    if all(isinstance(length, Const) for length in x.lengths):
        return bool(math.prod(length.value for length in x.lengths) <= _BLOCK)
    return x.ndim == 1 and allocation.is_at_most(x.lengths[0], _BLOCK)


def _sum_in_order(term: Any, x: Any) -> Any:
    return sum(term(v) for v in x.flat)


def _sum(term: Any, x: Any) -> Any:
    """Of `term(v)` for each element."""
    if _is_short(x):
        return _sum_in_order(term, x)
    if x.ndim > 1:
        return sum(_sum(term, row) for row in x)
    return sum(_sum_in_order(term, x[start:][:_BLOCK]) for start in range(0, len(x), _BLOCK))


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
        return _sum(lambda v: v.astype(dtype), x)
    return _sum_in_order(_widened, x) if x.dtype.kind in "biu" else _rounded(_sum(_widened, x), x)


def prod(x: Any, dtype: Any = None) -> Any:
    if dtype is not None:
        return math.prod(v.astype(dtype) for v in x.flat)
    is_integer = x.dtype.kind in "biu"
    return _rounded(math.prod(int(v) if is_integer and x.dtype.bits < 64 else _widened(v) for v in x.flat), x)


def _mean(x: Any) -> Any:
    return (total(x) if x.dtype.kind in "biu" else _sum(_widened, x)) / float(x.size)


def mean(x: Any) -> Any:
    return _rounded(_mean(x), x)


def _var(x: Any, ddof: Any) -> Any:
    centre = _mean(x)
    return _sum(lambda v: _square(_as_float(v) - centre), x) / float(max(x.size - ddof, 0))


def var(x: Any, ddof: Any = 0) -> Any:
    return _rounded(_var(x, ddof), x)


def std(x: Any, ddof: Any = 0) -> Any:
    return _rounded(math.sqrt(_var(x, ddof)), x)


def norm(x: Any, ord: Any = None) -> Any:
    if ord is None or ord == (2 if x.ndim == 1 else "fro"):
        return _rounded(_flat_at_zero(math.sqrt(_sum(lambda v: _square(_as_float(v)), x))), x)
    _require_norm(x.ndim, ord)
    if ord == math.inf:
        return _rounded(max((abs(_as_float(v)) for v in x.flat), default=0.0), x)
    if ord == 1:
        return _rounded(_sum(lambda v: abs(_as_float(v)), x), x)
    return _rounded(_sum(lambda v: abs(_as_float(v)) ** ord, x) ** (1 / ord), x)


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
    return total(products) if products.dtype.is_inexact else sum(products.flat)
