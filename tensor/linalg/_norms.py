"""Norms of vectors and matrices. They overflow or underflow only if the result does."""

from __future__ import annotations

import math
from typing import Any, Literal

from numpy.lib.array_utils import normalize_axis_tuple

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import working_dtype
from tensor._core.modes import no_grad
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.autocasting import autocast_f32
from tensor._ops.mapping import cast, mapped
from tensor._ops.reductions import axes_of
from tensor.linalg._calls import floats, require_matrices
from tensor.linalg._decompositions import svdvals

Axes = int | tuple[int, ...] | None
MatrixOrder = float | Literal["fro", "nuc"]


@autocast_f32
@logged
def vector_norm(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`, or its limit for infinities. The order 0 counts what is not 0."""
    if isinstance(ord, str):
        raise ValueError(f"the order of a vector's norm is a number, not {ord!r}")
    sizes, axes = ops.abs(*floats("vector_norm", x)), axes_of("vector_norm", x, axis)
    result = _norm_of_sizes(cast(sizes, working_dtype(sizes.dtype)), axes, float(ord))
    return cast(result if keepdims else ops.squeeze(result, axes), sizes.dtype)


def _norm_of_sizes(sizes: Tensor, axes: tuple[int, ...], order: float) -> Tensor:
    if order == 0:
        return ops.sum(sizes != 0, axis=axes, keepdims=True, dtype=sizes.dtype)
    if order == 1:
        return ops.sum(sizes, axis=axes, keepdims=True)
    if any(sizes.shape[axis] == 0 for axis in axes):
        return ops.sum(sizes, axis=axes, keepdims=True) + (0 if order > 0 else math.inf)
    extreme = ops.max if order > 0 else ops.min
    if math.isinf(order):
        return extreme(sizes, axis=axes, keepdims=True)
    with no_grad():
        scale = extreme(sizes, axis=axes, keepdims=True)
        is_usual = (scale > 0) & (scale < math.inf)
        scale = ops.where(is_usual, _power_of_two(scale) if order == 2 else scale, 1)
    scaled = sizes / scale
    total = ops.sum(scaled * scaled if order == 2 else scaled**order, axis=axes, keepdims=True)
    # Where the norm is 0 its gradient is too, as in PyTorch.
    is_zero = total == (0 if order > 0 else math.inf)
    total = ops.where(is_zero, 1, total)
    return ops.where(is_zero, 0, ops.sqrt(total) if order == 2 else total ** (1 / order)) * scale


def _power_of_two(x: Tensor) -> Tensor:
    return mapped("vector_norm", _leading_bit, (x,), x.dtype)


def _leading_bit(x: Any) -> Any:
    """Dividing by a power of two is exact."""
    fraction_bits = 23 if x.dtype is kp.f32 else 52
    bits = max(kp.bitcast(x, x.dtype.unsigned) >> fraction_bits, 1)
    return kp.bitcast(bits << fraction_bits, x.dtype)


@autocast_f32
@logged
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: MatrixOrder = "fro") -> Tensor:
    """The norm "fro" or "nuc"; or for 1, 2 and `inf`, the greatest column sum, singular value and row sum.

    Their negatives give the least.
    """
    require_matrices("matrix_norm", x)
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
    else:
        raise ValueError(
            f'the order of a matrix\'s norm is "fro", "nuc", 1, 2, inf or a negative of those, not {ord!r}'
        )
    if isinstance(ord, str) or sizes.shape[-1] == 0:
        result = ops.sum(sizes, axis=-1)
    else:
        result = (ops.max if ord > 0 else ops.min)(sizes, axis=-1)
    return result[..., None, None] if keepdims else result


def norm(x: Tensor, ord: MatrixOrder | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """As in NumPy: a vector's norm along one axis, or a matrix's along two. The default is the 2-norm of everything."""
    require_tensors("norm", x)
    if ord is None and axis is None:
        return vector_norm(x, keepdims=keepdims)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise ValueError(f"norm works along one axis or two, not {len(axes)}; use vector_norm for more")
    result = matrix_norm(ops.moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord="fro" if ord is None else ord)
    return ops.moveaxis(result, (-2, -1), axes) if keepdims else result
