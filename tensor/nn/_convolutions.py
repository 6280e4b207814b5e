"""Convolutions of `(batch, channels, *axes)`, or of one image without a batch. Their results lie channels-last."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import product_dtype
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import Shape
from tensor._ops.autocasting import get_autocast_dtype, is_castable, lowered
from tensor._ops.mapping import cast
from tensor.nn._conv_ops import Convolution, convolve, input_gradient
from tensor.nn._operands import require_floats, require_one_dtype, require_shape
from tensor.nn._windows import Sizes, Window, per_axis


def conv1d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, along one axis."""
    return conv(1, x, w, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlation with `w`, of shape `(outputs, channels // groups, height, width)`, padded with zeros.

    `padding` may also be "valid", or "same" with a stride of 1.
    """
    return conv(2, x, w, bias, stride, padding, dilation, groups)


def conv3d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, along three axes."""
    return conv(3, x, w, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `conv_transpose2d`, along one axis."""
    return conv_transpose(1, x, w, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The gradient of `conv2d`'s input, as a function. `w` has the shape `(channels, outputs // groups, ...)`.

    Inputs of several sizes give one size of output under a stride, so `output_padding` chooses among them.
    """
    return conv_transpose(2, x, w, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `conv_transpose2d`, along three axes."""
    return conv_transpose(3, x, w, bias, stride, padding, output_padding, groups, dilation)


def conv(rank: int, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return _conv(rank, *_lowered(x, w, bias), *options)


def conv_transpose(rank: int, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return _conv_transpose(rank, *_lowered(x, w, bias), *options)


def _lowered(x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None, bool]:
    """For autocast. It also tells whether the weight is still to be rounded, as it is while it is rearranged."""
    return lowered(x), w, lowered(bias), get_autocast_dtype() is not None and is_castable(x) and is_castable(w)


@logged
def _conv(rank: int, x: Tensor, w: Tensor, bias: Tensor | None, rounds_weight: bool, *options: Any) -> Tensor:
    name = f"conv{rank}d"
    images, w = _operands(name, rank, x, w, bias, rounds_weight)
    convolution = _planned(name, images.shape, w.shape, w.dtype, *map(_hashable, options))
    return _finished(name, convolve(images, w, convolution), bias, x)


@logged
def _conv_transpose(rank: int, x: Tensor, w: Tensor, bias: Tensor | None, rounds_weight: bool, *options: Any) -> Tensor:
    name = f"conv_transpose{rank}d"
    images, w = _operands(name, rank, x, w, bias, rounds_weight)
    convolution = _planned_transpose(name, images.shape, w.shape, w.dtype, *map(_hashable, options))
    return _finished(name, input_gradient(images, w, convolution), bias, x)


def _hashable(option: Any) -> Any:
    return tuple(option) if isinstance(option, list) else option


@lru_cache(1024, typed=True)
def _planned(
    name: str, x: Shape, w: Shape, dtype: kp.DType, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> Convolution:
    if groups < 1 or w[0] % groups or w[1] * groups != x[1]:
        raise ValueError(f"{name} cannot apply a weight of shape {w} to shape {x}, with groups={groups}")
    strides, dilations = per_axis("stride", stride, len(w) - 2), per_axis("dilation", dilation, len(w) - 2)
    return Convolution(x, w, dtype, (strides, padding_at_ends(padding, w[2:], strides, dilations), dilations, groups))


@lru_cache(1024, typed=True)
def _planned_transpose(
    name: str,
    y: Shape,
    w: Shape,
    dtype: kp.DType,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Convolution:
    """The convolution that it is the transpose of."""
    rank = len(w) - 2
    if groups < 1 or w[0] % groups or w[0] != y[1] or 0 in w[2:] + y[2:]:
        raise ValueError(f"{name} cannot apply a weight of shape {w} to shape {y}, with groups={groups}")
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    cuts, extras = per_axis("padding", padding, rank, 0), per_axis("output_padding", output_padding, rank, 0)
    if any(extra >= max(pair) for extra, *pair in zip(extras, strides, dilations, strict=True)):
        raise ValueError(f"output_padding must be less than the stride or the dilation, but is {output_padding}")
    least = transposed_lengths(Window(w[2:], strides, cuts, dilations), y[2:])
    lengths = [length + extra for length, extra in zip(least, extras, strict=True)]
    if min(lengths) < 1:
        raise ValueError(f"{name} would cut all of its result away, with a padding of {padding} on shape {y}")
    # With less padding at the far end, an `output_padding` of a whole stride adds no window.
    ends = tuple((cut, cut - extra) for cut, extra in zip(cuts, extras, strict=True))
    return Convolution((y[0], w[1] * groups, *lengths), w, dtype, (strides, ends, dilations, groups))


def transposed_lengths(window: Window, counts: Shape) -> Shape:
    """Of the smallest image in which the window takes so many positions."""
    axes = zip(counts, *window, strict=True)
    return tuple((n - 1) * stride + apart * (size - 1) + 1 - 2 * cut for n, size, stride, cut, apart in axes)


def padding_at_ends(padding: Sizes | str, size: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, ...]:
    """Before and after each axis."""
    if padding == "same" and max(stride) == 1:
        totals = [step * (length - 1) for length, step in zip(size, dilation, strict=True)]
        return tuple((total // 2, total - total // 2) for total in totals)
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding is integers, 'valid', or 'same' with a stride of 1, but got {padding!r}")
    return tuple((n, n) for n in per_axis("padding", 0 if isinstance(padding, str) else padding, len(size), 0))


def _operands(
    name: str, rank: int, x: Tensor, w: Tensor, bias: Tensor | None, rounds_weight: bool
) -> tuple[Tensor, Tensor]:
    """`x` as a batch, and `w`, in types that can be multiplied."""
    require_floats(name, x, w, bias)
    require_one_dtype(name, x, None if rounds_weight else w, bias)
    if x.ndim - rank not in (1, 2):
        axes = ", ".join(("length",) if rank == 1 else ("depth", "height", "width")[-rank:])
        raise ValueError(f"{name} takes (batch, channels, {axes}), with or without the batch, not {x.shape}")
    if w.ndim != rank + 2:
        raise ValueError(f"{name} cannot apply a weight of shape {w.shape}, which needs {rank + 2} axes")
    return cast(x if x.ndim == w.ndim else x[None], product_dtype(x.dtype)), cast(w, product_dtype(w.dtype))


def _finished(name: str, out: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if bias is not None:
        require_shape(name, out.shape[1:2], bias=bias)
        out = out + ops.reshape(bias, (-1, *[1] * (out.ndim - 2)))
    return out if out.ndim == x.ndim else out[0]
