"""Convolution and pooling of `(batch, channels, height, width)`, or of one image without a batch."""

from __future__ import annotations

import math

from tensor import _ops as ops
from tensor._core import tape
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor.nn._operands import positions, require_floats, require_one_dtype, require_shape
from tensor.nn._patches import PairLike, Window, im2col, pair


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


@logged
def max_pool2d(
    x: Tensor, kernel_size: PairLike, stride: PairLike | None = None, padding: PairLike = 0, dilation: PairLike = 1
) -> Tensor:
    """The greatest of each window, or NaN if there is one. Among ties, the first gets the gradient."""
    windows = _pooled_windows("max_pool2d", x, kernel_size, stride, padding, dilation, -math.inf)
    greatest = ops.max(windows.detach(), axis=0)
    if tape.is_tracked(windows):
        tape.derive(greatest, (windows, _to_winners, ops.argmax(windows, axis=0), len(windows)))
    return ops.reshape(greatest, (*x.shape[:-2], *greatest.shape[1:]))


def _to_winners(grad: Tensor, winners: Tensor, count: int) -> Tensor:
    return ops.where(positions(count, winners.dtype, grad.device)[:, None, None, None] == winners, grad, 0)


def avg_pool2d(x: Tensor, kernel_size: PairLike, stride: PairLike | None = None, padding: PairLike = 0) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    means = ops.mean(_pooled_windows("avg_pool2d", x, kernel_size, stride, padding, 1, 0), axis=0)
    return ops.reshape(means, (*x.shape[:-2], *means.shape[1:]))


def _pooled_windows(
    name: str, x: Tensor, size: PairLike, stride: PairLike | None, padding: PairLike, dilation: PairLike, fill: float
) -> Tensor:
    """With the elements of a window on the first axis, and every channel of every image on the second."""
    require_floats(name, x)
    _require_images(name, x)
    steps = pair("kernel_size", size) if stride is None else pair("stride", stride)
    window = Window(pair("kernel_size", size), steps, pair("padding", padding, least=0), pair("dilation", dilation))
    if any(2 * margin > length for margin, length in zip(window.padding, window.size, strict=True)):
        raise ValueError(f"{name} can pad by at most half its window, but got {padding} for a window of {size}")
    planes = ops.reshape(x, (math.prod(x.shape[:-2]), 1, *x.shape[-2:]))
    return im2col(
        planes, window, window.counts(name, x.shape[-2:]), fill if x.dtype.has_infinity else max(fill, x.dtype.min)
    )


def _require_images(name: str, x: Tensor) -> None:
    if x.ndim not in (3, 4):
        raise ValueError(f"{name} takes (batch, channels, height, width), with or without the batch, not {x.shape}")
