"""Convolution of `(batch, channels, height, width)`, or of one image without a batch."""

from __future__ import annotations

import math

from tensor import _ops as ops
from tensor._core.tensor import Tensor
from tensor.nn._operands import require_floats, require_one_dtype, require_shape
from tensor.nn._patches import PairLike, Window, im2col, pair
from tensor.nn._pooling import avg_pool2d as avg_pool2d
from tensor.nn._pooling import max_pool2d as max_pool2d


def conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PairLike | str = 0,
    dilation: PairLike = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlation with `w`, of shape `(outputs, channels // groups, height, width)`, padded with zeros.

    `padding` may also be "valid", or "same" with a stride of 1.
    """
    require_floats("conv2d", x, w, bias)
    require_one_dtype("conv2d", x, w, bias)
    _require_images("conv2d", x)
    if w.ndim != 4 or groups < 1 or w.shape[0] % groups or w.shape[1] * groups != x.shape[-3]:
        raise ValueError(f"conv2d cannot apply a weight of shape {w.shape} to shape {x.shape}, with groups={groups}")
    require_shape("conv2d", w.shape[:1], bias=bias)
    window = Window(w.shape[2:], pair("stride", stride), (0, 0), pair("dilation", dilation))
    if padding == "same" and window.stride == (1, 1):
        before = tuple(step * (size - 1) // 2 for size, step in zip(window.size, window.dilation, strict=True))
        window, counts = window._replace(padding=before), x.shape[-2:]
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding is integers, 'valid', or 'same' with a stride of 1, but got {padding!r}")
    else:
        window = window._replace(padding=pair("padding", 0 if isinstance(padding, str) else padding, least=0))
        counts = window.counts("conv2d", x.shape[-2:])
    # The whole batch is one wide matrix, so the weight's gradient is one product too.
    images, k, lead = x if x.ndim == 4 else x[None], math.prod(w.shape[1:]), (groups,) * (groups > 1)
    windows = ops.reshape(im2col(images, window, counts), (*lead, k, len(images) * math.prod(counts)))
    by_channel = ops.reshape(ops.reshape(w, (*lead, len(w) // groups, k)) @ windows, (len(w), *x.shape[:-3], *counts))
    out = ops.moveaxis(by_channel, 0, -3)
    return out.clone() if bias is None else out + bias[:, None, None]


def _require_images(name: str, x: Tensor) -> None:
    if x.ndim not in (3, 4):
        raise ValueError(f"{name} takes (batch, channels, height, width), with or without the batch, not {x.shape}")
