"""Losses that compare each element with a target."""

from __future__ import annotations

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
def binary_cross_entropy_with_logits(logits: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The cross-entropy of `sigmoid(logits)` against probabilities, without overflow."""
    _check("binary_cross_entropy_with_logits", logits, target, reduction)
    wide = widened(logits)
    p = widened(target) if target.dtype.is_float else cast(target, wide.dtype)
    return _reduced(p * softplus(-wide) + (1 - p) * softplus(wide), reduction, logits, target)


def require_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")


def _check(name: str, x: Tensor, target: Tensor, reduction: str) -> None:
    """Nothing is broadcast: a column against a row would give a plausible loss that is wrong."""
    require_floats(name, x)
    require_tensors(name, x, target)
    require_shape(name, x.shape, target=target)
    require_reduction(reduction)


def _reduced(losses: Tensor, reduction: str, x: Tensor, target: Tensor) -> Tensor:
    reduced = losses if reduction == "none" else ops.sum(losses) if reduction == "sum" else ops.mean(losses)
    return cast(reduced, promote(x.dtype, target.dtype))
