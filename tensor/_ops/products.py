"""Matrix products. One of floats is deferred, so that the elementwise ops after it become its epilogue."""

from __future__ import annotations

import math
from functools import lru_cache

import kernelpy as kp
from kernelpy.interop.traces import contiguous
from tensor._core import fusion, tape
from tensor._core.dtypes import product_dtype, promote
from tensor._core.layouts import broadcast_shapes
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Product, Shape
from tensor._ops import quantized
from tensor._ops.autocasting import autocast_low
from tensor._ops.mapping import cast, conjugated
from tensor._ops.quantized import QuantizedTensor
from tensor._ops.reductions import sum
from tensor._ops.shaping import reshape


@autocast_low
def matmul(x1: Tensor | QuantizedTensor, x2: Tensor | QuantizedTensor, /) -> Tensor:
    """`x1 @ x2`, with NumPy's vectors and broadcast batches. 16-bit floats accumulate in f32."""
    if isinstance(x1, QuantizedTensor) or isinstance(x2, QuantizedTensor):
        return quantized.multiply(x1, x2)
    return _matmul(x1, x2)


@logged
def _matmul(x1: Tensor, x2: Tensor) -> Tensor:
    device = require_tensors("matmul", x1, x2)
    shape, dtype = _result_shape(x1.shape, x2.shape), product_dtype(promote(x1.dtype, x2.dtype))
    if dtype is kp.bool:
        raise TypeError("matmul takes numbers, not bool; cast with astype")
    a, b = cast(x1, dtype), cast(x2, dtype)
    if not dtype.is_inexact:
        return reshape(sum(_as_rows(a)[..., None] * _as_columns(b)[..., None, :, :], axis=-2, dtype=dtype), shape)
    fusion.evaluate(a._value)
    fusion.evaluate(b._value)
    out = Tensor(fusion.defer(Product(), (a._value, b._value), contiguous(shape, dtype, device)))
    return tape.derive(out, (a, _left_gradient, b, a.shape), (b, _right_gradient, a, b.shape))


@lru_cache(1024)
def _result_shape(a: Shape, b: Shape) -> Shape:
    if not (a and b) or a[-1] != b[-min(2, len(b))]:
        raise ValueError(f"matmul cannot multiply the shapes {a} and {b}")
    try:
        return *broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[-1:] * (len(b) > 1)
    except ValueError:
        raise ValueError(f"matmul cannot broadcast the batch axes of the shapes {a} and {b}") from None


def _left_gradient(grad: Tensor, b: Tensor, a_shape: Shape) -> Tensor:
    grad = _as_matrices(grad, len(a_shape), b.ndim)
    return grad @ _as_columns(conjugated(b)).mT


def _right_gradient(grad: Tensor, a: Tensor, b_shape: Shape) -> Tensor:
    grad, a = _as_matrices(grad, a.ndim, len(b_shape)), _as_rows(conjugated(a))
    if len(b_shape) <= 2:  # one product with a long K, in place of a batch of them and their sum
        grad, a = (reshape(each, (math.prod(each.shape[:-1]), each.shape[-1])) for each in (grad, a))
        return reshape(a.mT @ grad, b_shape)
    return a.mT @ grad


def _as_matrices(grad: Tensor, a_rank: int, b_rank: int) -> Tensor:
    grad = grad[..., None] if b_rank == 1 else grad
    return grad[..., None, :] if a_rank == 1 else grad


def _as_rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x


def _as_columns(x: Tensor) -> Tensor:
    return x[:, None] if x.ndim == 1 else x
