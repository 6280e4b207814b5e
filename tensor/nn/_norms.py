"""Normalisation. The statistics of 16-bit floats are taken in f32."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelpy import lib
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored
from tensor._ops.mapping import cast
from tensor.nn._operands import require_floats, require_shape, widened


@logged
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis."""
    require_floats("layer_norm", x, weight, bias)
    require_shape("layer_norm", x.shape[-1:], weight=weight, bias=bias)
    vectors = [None if each is None else each._array() for each in (weight, bias)]
    out = Tensor(stored(lib.layer_norm(x._array(), vectors[0], vectors[1], eps)))
    tape.record(out, (x, weight, bias), _layer_norm_backward, x, weight, eps)
    return out


def _layer_norm_backward(
    grad: Tensor, wanted: Sequence[bool], x: Tensor, weight: Tensor | None, eps: float
) -> list[Tensor | None]:
    ops.evaluate(grad)
    grad, deviations = widened(grad), _centred(widened(x), -1)
    scale = ops.rsqrt(ops.mean(ops.square(deviations), axis=-1, keepdims=True) + eps)
    standard, of_x = deviations * scale, None
    standard = ops.where((grad == 0) & ops.isnan(standard), 0, standard)  # a row that is not used may hold anything
    if wanted[0]:
        inner = grad if weight is None else grad * weight
        along = ops.mean(inner * standard, axis=-1, keepdims=True)
        scale = ops.where((along == 0) & ~ops.isfinite(scale), 0, scale)
        of_x = scale * (_centred(inner, -1) - standard * along)
    return [of_x, grad * standard if wanted[1] else None, grad]


def _centred(x: Tensor, axes: int | Shape) -> Tensor:
    return x - ops.mean(x, axis=axes, keepdims=True)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis. `eps` defaults to that of f32, or of f64."""
    require_floats("rms_norm", x, weight)
    require_shape("rms_norm", x.shape[-1:], weight=weight)
    wide = widened(x)
    eps = float(np.finfo(wide.dtype.dtype).eps) if eps is None else eps
    out = wide * ops.rsqrt(ops.mean(ops.square(wide), axis=-1, keepdims=True) + eps)
    return cast(out if weight is None else out * weight, x.dtype)
