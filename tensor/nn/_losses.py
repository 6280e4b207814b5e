"""Losses that compare each element with a target, or pick one by a label."""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import promote
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.autocasting import autocast_f32
from tensor._ops.mapping import cast
from tensor.nn._activations import softplus
from tensor.nn._operands import require_floats, require_shape, widened


@autocast_f32
def mse_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared differences."""
    _check("mse_loss", x, target, reduction)
    return _reduced(ops.square(widened(x) - target), reduction, x, target)


@autocast_f32
def l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute differences."""
    _check("l1_loss", x, target, reduction)
    return _reduced(ops.abs(widened(x) - target), reduction, x, target)


@autocast_f32
def binary_cross_entropy_with_logits(
    logits: Tensor, target: Tensor, *, reduction: str = "mean", pos_weight: Tensor | None = None
) -> Tensor:
    """The cross-entropy of `sigmoid(logits)` against probabilities. `pos_weight` broadcasts, and weighs positives."""
    _check("binary_cross_entropy_with_logits", logits, target, reduction)
    wide = widened(logits)
    p = widened(target) if target.dtype.is_float else cast(target, wide.dtype)
    positive = p if pos_weight is None else p * ops.broadcast_to(pos_weight, p.shape)
    return _reduced(positive * softplus(-wide) + (1 - p) * softplus(wide), reduction, logits, target)


@autocast_f32
def huber_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared differences up to `delta`, and then growing with that slope."""
    _check("huber_loss", x, target, reduction)
    if not delta > 0:
        raise ValueError(f"huber_loss needs delta > 0, but got {delta}")
    return _reduced(_huber(widened(x) - target, delta), reduction, x, target)


@autocast_f32
def smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` over `beta`, so that it ends with a slope of 1."""
    _check("smooth_l1_loss", x, target, reduction)
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss needs beta >= 0, but got {beta}")
    errors = widened(x) - target
    return _reduced(_huber(errors, beta) / beta if beta else abs(errors), reduction, x, target)


def _huber(errors: Tensor, delta: float) -> Tensor:
    return ops.where(abs(errors) < delta, 0.5 * ops.square(errors), delta * (abs(errors) - 0.5 * delta))


@autocast_f32
def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - x)`, for log-probabilities `x`. The reduction "batchmean" gives the mean divergence."""
    _check("kl_div", x, target, "sum" if reduction == "batchmean" else reduction)
    wide = widened(target)
    probs, logs = (ops.exp(wide), wide) if log_target else (wide, ops.log(wide))
    losses = probs * ops.where(probs == 0, 0, logs - x)
    if reduction == "batchmean":
        return _reduced(losses / max(x.shape[:1], default=1), "sum", x, target)
    return _reduced(losses, reduction, x, target)


@autocast_f32
def nll_loss(
    x: Tensor, labels: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`-x` at each label, for log-probabilities laid out as in `cross_entropy`. `weight` is by class."""
    require_floats("nll_loss", x, weight)
    require_tensors("nll_loss", x, labels)
    require_reduction(reduction)
    if not labels.dtype.is_integer:
        raise TypeError(f"nll_loss takes class indices as labels, not {labels.dtype}; cast with astype")
    if not x.ndim:
        raise ValueError("nll_loss takes (batch, classes, ...) or (classes,), but got a 0-d tensor")
    axis = min(1, x.ndim - 1)
    require_shape("nll_loss", x.shape[:axis] + x.shape[axis + 1 :], target=labels)
    require_shape("nll_loss", (x.shape[axis],), weight=weight)
    counts = labels != float(ignore_index)  # which is exact for any dtype
    labels = ops.where(counts, labels, 0)
    _require_classes[labels.size](ops.reshape(labels, -1), x.shape[axis])
    picked = widened(ops.squeeze(ops.take_along_axis(x, ops.expand_dims(labels, axis), axis=axis), axis))
    weights = cast(counts, picked.dtype) if weight is None else ops.where(counts, widened(weight[labels]), 0)
    losses = ops.where(counts, -picked * weights, 0)
    if reduction != "none":
        losses = ops.sum(losses) / ops.sum(weights) if reduction == "mean" else ops.sum(losses)
    return cast(losses, x.dtype)


@kp.kernel
def _require_classes(labels: Any, classes: int) -> None:
    label = labels[kp.global_id()]
    assert 0 <= label < classes, f"the label {label} is out of range for {classes} classes"


def require_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")


def _check(name: str, x: Tensor, target: Tensor, reduction: str) -> None:
    """Nothing is broadcast: a column against a row would give a plausible loss that is wrong."""
    require_tensors(name, x, target)
    require_floats(name, x, target)
    require_shape(name, x.shape, target=target)
    require_reduction(reduction)


def _reduced(losses: Tensor, reduction: str, x: Tensor, target: Tensor) -> Tensor:
    reduced = losses if reduction == "none" else ops.sum(losses) if reduction == "sum" else ops.mean(losses)
    return cast(reduced, promote(x.dtype, target.dtype))
