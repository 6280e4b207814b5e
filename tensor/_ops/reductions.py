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
from tensor._core import fusion, tape
from tensor._core.dtypes import DEFAULT_FLOAT, DEFAULT_INT, as_dtype, index_dtype, working_dtype
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape
from tensor._ops.creation import full
from tensor._ops.elementwise import isnan, sqrt, square, where
from tensor._ops.mapping import cast, copy
from tensor._ops.shaping import reshape

Axes = int | tuple[int, ...] | None


def sum(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum, added as a tree. That of bools or narrow integers is 32 bits wide.

    A sum of integers that does not fit raises `OverflowError`, unless `dtype` is given; then it wraps.
    """
    axes = axes_of("sum", x, axis)
    x, options = accumulating(x, dtype)
    out, shape = _reduced(lib.sum, x, axes, keepdims, **options), x.shape
    return tape.derive(out, (x, lambda grad: copy(aligned(grad, shape, axes), shape=shape)))


def prod(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, with the dtype and the `OverflowError` of `sum`."""
    axes = axes_of("prod", x, axis)
    x, options = accumulating(x, dtype)

    def gradient(grad: Tensor, x: Tensor) -> Tensor:
        return aligned(grad, x.shape, axes) * _product_of_others(x, axes)

    out = _reduced(lib.prod, x, axes, keepdims, **options)
    return tape.derive(out, (x, gradient, x))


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
        is_narrow = not x.dtype.is_float and x.dtype.bits < DEFAULT_INT.bits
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


def _extreme(reduction: Callable[..., Any], x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    def gradient(grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
        wins = (x == aligned(out, x.shape, axes)) | isnan(x)
        return where(wins, aligned(grad, x.shape, axes) / sum(wins, axis=axes, keepdims=True), 0)

    out = _reduced(reduction, x, axes, keepdims)
    return tape.derive(out, (x, gradient, x, out))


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
    dtype = _float_dtype(x)
    return cast(sum(cast(x, working_dtype(dtype)), axis=axes, keepdims=keepdims) / _count(x, axes), dtype)


def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The sum of squared deviations from the mean, over their number less `correction`."""
    return cast(_variance(x, axes_of("var", x, axis), correction, keepdims), _float_dtype(x))


def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. Where that is 0, so is the gradient."""
    variance = _variance(x, axes_of("std", x, axis), correction, keepdims)
    is_flat = variance == 0
    return cast(where(is_flat, 0, sqrt(where(is_flat, 1, variance))), _float_dtype(x))


def _variance(x: Tensor, axes: Shape, correction: float, keepdims: bool) -> Tensor:
    x, freedom = cast(x, working_dtype(_float_dtype(x))), _count(x, axes) - correction
    squares = square(x - mean(x, axis=axes, keepdims=True))
    return sum(squares, axis=axes, keepdims=keepdims) / (freedom if freedom > 0 else math.nan)


def axes_of(name: str, x: Tensor, axis: Axes) -> Shape:
    require_tensors(name, x)
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def aligned(reduced: Tensor, shape: Shape, axes: Shape) -> Tensor:
    """A result of reducing these axes, made to broadcast against `shape`."""
    if reduced.ndim == len(shape) or builtins.max(axes) < len(axes):
        return reduced  # it does so as it is, and a view would stop it from fusing
    return reshape(reduced, [1 if axis in axes else length for axis, length in enumerate(shape)])


def _reduced(reduction: Callable[..., Any], x: Tensor, axis: Axes, keepdims: bool, **options: Any) -> Tensor:
    return Tensor(fusion.reduce(reduction, x._value, axis=axis, keepdims=keepdims, **options))


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _float_dtype(x: Tensor) -> kp.DType:
    return x.dtype if x.dtype.is_float else DEFAULT_FLOAT
