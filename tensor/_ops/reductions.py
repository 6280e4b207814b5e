"""Reductions. Each computes a pending operand as it reads it."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import Descriptor
from tensor._core import fusion, tape
from tensor._core.dtypes import DEFAULT_FLOAT, DEFAULT_INT, as_dtype, index_dtype, working_dtype
from tensor._core.oplog import logged
from tensor._core.orders import order_of
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape
from tensor._ops.autocasting import autocast_f32
from tensor._ops.complex_numbers import imag, real
from tensor._ops.creation import full
from tensor._ops.elementwise import chain, isnan, sqrt, square, where
from tensor._ops.mapping import cast, conjugated, copy
from tensor._ops.shaping import reshape

Axes = int | tuple[int, ...] | None


@autocast_f32
@logged
def sum(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum, added as a tree. That of bools or narrow integers is 32 bits wide.

    A sum of integers that does not fit raises `OverflowError`, unless `dtype` is given; then it wraps.
    """
    axes = axes_of("sum", x, axis)
    x, options = accumulating(x, dtype)
    out = _reduced(lib.sum, x, axes, keepdims, **options)
    return tape.derive(out, (x, _sum_gradient, x._value.descriptor, axes))


def _sum_gradient(grad: Tensor, like: Descriptor, axes: Shape) -> Tensor:
    return copy(aligned(grad, like.shape, axes), shape=like.shape, order=order_of(like))


@autocast_f32
@logged
def prod(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, with the dtype and the `OverflowError` of `sum`."""
    axes = axes_of("prod", x, axis)
    x, options = accumulating(x, dtype)
    return tape.derive(_reduced(lib.prod, x, axes, keepdims, **options), (x, _prod_gradient, x, axes))


def _prod_gradient(grad: Tensor, x: Tensor, axes: Shape) -> Tensor:
    return chain(aligned(grad, x.shape, axes), conjugated(_product_of_others(x, axes)))


def _product_of_others(x: Tensor, axes: Shape) -> Tensor:
    """Divides by no zero. The zeros stay on the tape, as the sum of the others, for second derivatives."""
    is_zero = x == 0
    nonzero, zero = where(is_zero, 1, x), where(is_zero, x, 0)
    other_zeros = sum(is_zero, axis=axes, keepdims=True) - is_zero
    factor = where(other_zeros == 0, 1, where(other_zeros == 1, sum(zero, axis=axes, keepdims=True) - zero, 0))
    return prod(nonzero, axis=axes, keepdims=True) / nonzero * factor


def accumulating(x: Tensor, dtype: Any) -> tuple[Tensor, dict[str, Any]]:
    """`x` in the dtype that a sum or a product was asked for, if any, and the options for `kp.lib`."""
    if dtype is None:
        is_narrow = not x.dtype.is_inexact and x.dtype.bits < DEFAULT_INT.bits
        default = DEFAULT_INT.unsigned if x.dtype.kind == "u" else DEFAULT_INT
        return x, {"dtype": default if is_narrow else x.dtype, "checked": True}
    if (wanted := as_dtype(dtype)) is kp.bool:
        raise TypeError("a sum or a product cannot be of bool; use any or all")
    return cast(x, wanted), {"dtype": wanted}


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if there is one. Ties share the gradient evenly."""
    return _extreme(lib.max, x, axes_of("max", x, axis), keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if there is one. Ties share the gradient evenly."""
    return _extreme(lib.min, x, axes_of("min", x, axis), keepdims)


@logged
def _extreme(reduction: Callable[..., Any], x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    out = _reduced(reduction, x, axes, keepdims)
    return tape.derive(out, (x, _extreme_gradient, x, out, axes))


def _extreme_gradient(grad: Tensor, x: Tensor, out: Tensor, axes: Shape) -> Tensor:
    wins = (x == aligned(out, x.shape, axes)) | isnan(x)
    share = cast(aligned(grad, x.shape, axes), working_dtype(grad.dtype)) / sum(wins, axis=axes, keepdims=True)
    return where(wins, cast(share, grad.dtype), 0)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first NaN, or else of the first greatest element."""
    require_tensors("argmax", x)
    return _reduced(lib.argmax, x, axis if axis is None else operator.index(axis), keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first NaN, or else of the first least element."""
    require_tensors("argmin", x)
    return _reduced(lib.argmin, x, axis if axis is None else operator.index(axis), keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any element is not zero."""
    return _logical(lib.max, False, x, axes_of("any", x, axis), keepdims)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _logical(lib.min, True, x, axes_of("all", x, axis), keepdims)


def _logical(reduction: Callable[..., Any], of_nothing: bool, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    if _count(x, axes):
        return _reduced(reduction, cast(x, kp.bool), axes, keepdims)
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape) if keepdims or axis not in axes]
    return full(tuple(shape), of_nothing, device=x.device)


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    axes = axes_of("count_nonzero", x, axis)
    return sum(cast(x, kp.bool), axis=axes, dtype=index_dtype(x.size), keepdims=keepdims)


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean; an f32 for integers, and NaN for no elements."""
    axes = axes_of("mean", x, axis)
    if _is_wide_integer(x) and x.size and (exact := _integer_mean(x, axes, keepdims)) is not None:
        return exact
    dtype = _float_dtype(x)
    return cast(sum(cast(x, working_dtype(dtype)), axis=axes, keepdims=keepdims) / _count(x, axes), dtype)


def _integer_mean(x: Tensor, axes: Shape, keepdims: bool) -> Tensor | None:
    """A long division of the exact sum, in digits so short that no sum of them overflows. None if none are."""
    count, wide = _count(x, axes), kp.i64 if (kp.export_target() or x.device).supports(kp.i64) else kp.i32
    if (width := builtins.min(wide.bits - 2 - (count - 1).bit_length(), 32)) < 1:
        return None
    top, *others = reversed(range(0, x.dtype.bits, width))
    total = sum(x >> top, axis=axes, dtype=wide, keepdims=keepdims)
    whole, rest = cast(total // count, x.dtype), total % count
    for shift in others:
        total = (rest << width) + sum(
            cast(x >> shift, wide) & (1 << width) - 1, axis=axes, dtype=wide, keepdims=keepdims
        )
        whole, rest = (whole << width) + cast(total // count, x.dtype), total % count
    is_negative = whole < 0  # then both parts are made negative, or they could cancel
    return cast(whole + is_negative, DEFAULT_FLOAT) + where(is_negative, rest - count, rest) / count


def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean, over their number less `correction`."""
    variance, unit = _variance(x, axes_of("var", x, axis), correction, keepdims)
    return cast(variance if unit == 1 else variance * unit**2, _float_dtype(x).real)


def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. Where that is 0, so is the gradient."""
    variance, unit = _variance(x, axes_of("std", x, axis), correction, keepdims)
    is_flat = variance == 0
    root = where(is_flat, 0, sqrt(where(is_flat, 1, variance)))
    return cast(root if unit == 1 else root * unit, _float_dtype(x).real)


def _variance(x: Tensor, axes: Shape, correction: float, keepdims: bool) -> tuple[Tensor, float]:
    """The variance of `x / unit`, and `unit`, which keeps the squares of 64-bit integers from overflowing."""
    unit = 1.0
    if _is_wide_integer(x) and x.size:  # f32 keeps the small differences of large integers only if they are taken first
        unit = 2.0**20 if x.dtype.bits == 64 else 1.0
        x = cast(x - min(x, axis=axes, keepdims=True), x.dtype.unsigned) * (1 / unit)
    x, freedom = cast(x, working_dtype(_float_dtype(x))), _count(x, axes) - correction
    off = x - mean(x, axis=axes, keepdims=True)
    squares = square(real(off)) + square(imag(off)) if x.dtype.is_complex else square(off)
    return sum(squares, axis=axes, keepdims=keepdims) / (freedom if freedom > 0 else math.nan), unit


def axes_of(name: str, x: Tensor, axis: Axes) -> Shape:
    require_tensors(name, x)
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def aligned(reduced: Tensor, shape: Shape, axes: Shape) -> Tensor:
    """A result of reducing these axes, made to broadcast against `shape`."""
    if reduced.ndim == len(shape) or builtins.max(axes) < len(axes):
        return reduced  # it does so as it is, and a view would stop it from fusing
    return reshape(reduced, [1 if axis in axes else length for axis, length in enumerate(shape)])


@logged
def _reduced(reduction: Callable[..., Any], x: Tensor, axis: Axes, keepdims: bool, **options: Any) -> Tensor:
    return Tensor(fusion.reduce(reduction, x._value, axis=axis, keepdims=keepdims, **options))


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _is_wide_integer(x: Tensor) -> bool:
    """Whether f32 cannot hold every value of its dtype."""
    return x.dtype.is_integer and x.dtype.bits >= 32


def _float_dtype(x: Tensor) -> kp.DType:
    return x.dtype if x.dtype.is_inexact else DEFAULT_FLOAT
