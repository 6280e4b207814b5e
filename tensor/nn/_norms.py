"""Normalisation. The statistics of 16-bit floats are taken in f32."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kernelpy import lib
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.modes import no_grad
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored
from tensor._ops.mapping import cast
from tensor._ops.views import assign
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


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel, on axis 1. In training it uses the batch's statistics, and updates the running ones."""
    require_floats("batch_norm", x, running_mean, running_var, weight, bias)
    if x.ndim < 2:
        raise ValueError(f"batch_norm takes (batch, channels, ...), but got shape {x.shape}")
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    require_shape("batch_norm", x.shape[1:2], **vectors)
    axes, column, wide = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2)), widened(x)
    if training:
        if (count := math.prod(x.shape[axis] for axis in axes)) < 2:
            raise ValueError(f"batch_norm needs several values for each channel in training, but got shape {x.shape}")
        ops.evaluate(x)
        mean = ops.mean(wide, axis=axes)
        deviations = wide - ops.reshape(mean, column)
        variance = ops.mean(ops.square(deviations), axis=axes)
        with no_grad():
            for running, latest in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
                if running is not None:
                    assign(running, (1 - momentum) * widened(running) + momentum * latest, is_last_use=True)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm needs running_mean and running_var, unless training=True")
    else:
        deviations, variance = wide - ops.reshape(running_mean, column), widened(running_var)
    scale = ops.rsqrt(variance + eps)
    out = deviations * ops.reshape(scale if weight is None else scale * weight, column)
    return cast(out if bias is None else out + ops.reshape(bias, column), x.dtype)
