"""Group normalisation. It sums each channel and then each group, so it copies nothing in any order of memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.dtypes import working_dtype
from tensor._core.modes import DeviceLike, modes, no_grad
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._ops.elementwise import chain
from tensor._ops.mapping import cast, copy
from tensor.nn._module import Module, Parameter
from tensor.nn._operands import require_floats, require_shape, widened


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises each group of channels, on axis 1, in each item of the batch. `weight` and `bias` are by channel."""
    require_floats("group_norm", x, weight, bias)
    if x.ndim < 2:
        raise ValueError(f"group_norm takes (batch, channels, ...), but got shape {x.shape}")
    _require_equal_groups(x.shape[1], num_groups)
    require_shape("group_norm", x.shape[1:2], weight=weight, bias=bias)
    # Autocast gives f32. Casting `x` first would store and save a wide copy of it.
    return _normalised(x, num_groups, weight, bias, eps, working_dtype(x.dtype) if modes.autocast else x.dtype)


@logged
def _normalised(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: kp.DType
) -> Tensor:
    with no_grad():
        ops.evaluate(x)
        mean, scale = _statistics(x, groups, eps)
        out = (widened(x) - mean) * scale
        out = out if weight is None else out * _column(weight, x)
        out = cast(out if bias is None else out + _column(bias, x), dtype)
    tape.record(out, (x, weight, bias), _backward, x, weight, mean, scale, groups, eps)
    return out


def _require_equal_groups(channels: int, groups: int) -> None:
    if operator.index(groups) < 1 or channels % groups:
        raise ValueError(f"{channels} channels cannot be divided into {groups} equal groups")


def _statistics(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean, and one over the standard deviation."""
    mean = _group_means(_channel_sums(widened(x)), groups, x)
    variance = _group_means(_channel_sums(ops.square(widened(x) - mean)), groups, x)
    ops.evaluate(scale := ops.rsqrt(variance + eps))
    return mean, scale


def _backward(
    grad: Tensor,
    wanted: Sequence[bool],
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    groups: int,
    eps: float,
) -> list[Tensor | None]:
    if modes.tracks_gradients:
        mean, scale = _statistics(x, groups, eps)
    ops.evaluate(grad)
    grad, standard, of_x = widened(grad), (widened(x) - mean) * scale, None
    sums, products = _channel_sums(grad), _channel_sums(chain(grad, standard))
    if wanted[0]:
        inner, *by_channel = (
            (each if weight is None else each * _column(weight, x)) for each in (grad, sums, products)
        )
        shift, along = (_group_means(each, groups, x) for each in by_channel)
        of_x = chain(inner - shift - chain(along, standard), scale)
    return [of_x, *(ops.reshape(each, x.shape[:2]) for each in (products, sums))]


def _channel_sums(x: Tensor) -> Tensor:
    return ops.sum(x, axis=tuple(range(2, x.ndim)), keepdims=True) if x.ndim > 2 else x


def _group_means(sums: Tensor, groups: int, x: Tensor) -> Tensor:
    """For each channel, the mean of its group."""
    grouped = ops.reshape(sums, (len(x), groups, width := x.shape[1] // groups))
    means = ops.sum(grouped, axis=2, keepdims=True) / max(1, width * math.prod(x.shape[2:]))
    return ops.reshape(copy(means, shape=grouped.shape), sums.shape)


def _column(by_channel: Tensor, x: Tensor) -> Tensor:
    return ops.reshape(by_channel, (x.shape[1], *[1] * (x.ndim - 2)))


class GroupNorm(Module):
    """`group_norm` of `(batch, channels, ...)`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        _require_equal_groups(num_channels, num_groups)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = Parameter(ops.ones(num_channels, dtype=dtype, device=device)) if affine else None
        self.bias = Parameter(ops.zeros(num_channels, dtype=dtype, device=device)) if affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
