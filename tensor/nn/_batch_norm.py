"""Batch normalisation. The statistics of 16-bit floats are taken in f32."""

from __future__ import annotations

import math

from tensor import _ops as ops
from tensor._core.modes import no_grad
from tensor._core.tensor import Tensor
from tensor._ops.mapping import cast
from tensor._ops.views import assign
from tensor.nn._operands import require_floats, require_shape, widened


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
