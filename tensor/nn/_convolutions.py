"""Convolutions of `(batch, channels, *axes)`, or of one image without a batch. Their results lie channels-last.

A convolution, its input's gradient and its weight's gradient are each bilinear, and the gradients of each are the other
two. So they have derivatives of any order, and a transposed convolution is the second of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.dtypes import product_dtype
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored
from tensor._ops.autocasting import autocast_low
from tensor._ops.mapping import cast, in_order
from tensor.nn._operands import require_floats, require_one_dtype, require_shape
from tensor.nn._windows import Sizes, Window, per_axis

_MIN_CHANNELS = 8  # with fewer, each kernel pads its own copy


class _Options(NamedTuple):
    """In the order in which `kp.lib` takes them."""

    stride: Shape
    padding: tuple[Shape, ...]  # before and after each axis
    dilation: Shape
    groups: int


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


@autocast_low
@logged
def conv(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    name = f"conv{rank}d"
    images = _checked(name, rank, x, w, bias, groups)
    if w.shape[1] * groups != images.shape[1]:
        raise ValueError(f"{name} cannot apply a weight of shape {w.shape} to shape {x.shape}, with groups={groups}")
    require_shape(name, w.shape[:1], bias=bias)
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    ends = padding_at_ends(padding, w.shape[2:], strides, dilations)
    out = _convolve(_channels_last(images), cast(w, images.dtype), _Options(strides, ends, dilations, groups))
    return _finished(out, bias, x)


@autocast_low
@logged
def conv_transpose(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    name = f"conv_transpose{rank}d"
    images = _checked(name, rank, x, w, bias, groups)
    if len(w) != images.shape[1] or 0 in w.shape[2:] + images.shape[2:]:
        raise ValueError(f"{name} cannot apply a weight of shape {w.shape} to shape {x.shape}, with groups={groups}")
    require_shape(name, (w.shape[1] * groups,), bias=bias)
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    cuts, extras = per_axis("padding", padding, rank, 0), per_axis("output_padding", output_padding, rank, 0)
    if any(extra >= max(pair) for extra, *pair in zip(extras, strides, dilations, strict=True)):
        raise ValueError(f"output_padding must be less than the stride or the dilation, but is {output_padding}")
    spans = transposed_lengths(Window(w.shape[2:], strides, cuts, dilations), images.shape[2:])
    lengths = tuple(span + extra for span, extra in zip(spans, extras, strict=True))
    if min(lengths) < 1:
        raise ValueError(f"{name} would cut all of its result away, with a padding of {padding} on shape {x.shape}")
    # With less padding at the far end, an `output_padding` of a whole stride adds no window.
    ends = tuple((cut, cut - extra) for cut, extra in zip(cuts, extras, strict=True))
    shape, options = (len(images), w.shape[1] * groups, *lengths), _Options(strides, ends, dilations, groups)
    return _finished(_spread(_channels_last(images), cast(w, images.dtype), options, shape), bias, x)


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


def _checked(name: str, rank: int, x: Tensor, w: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """`x` as a batch, in the type of the result."""
    require_floats(name, x, w, bias)
    require_one_dtype(name, x, w, bias)
    if x.ndim - rank not in (1, 2):
        axes = ", ".join(("length",) if rank == 1 else ("depth", "height", "width")[-rank:])
        raise ValueError(f"{name} takes (batch, channels, {axes}), with or without the batch, not {x.shape}")
    if w.ndim != rank + 2 or groups < 1 or len(w) % groups:
        raise ValueError(f"{name} cannot apply a weight of shape {w.shape} to shape {x.shape}, with groups={groups}")
    return cast(x if x.ndim == w.ndim else x[None], product_dtype(x.dtype))


def _finished(out: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    out = out if bias is None else out + ops.reshape(bias, (-1, *[1] * (out.ndim - 2)))
    return out if out.ndim == x.ndim else out[0]


def _channels_last(images: Tensor) -> Tensor:
    """Copied here if need be, since two kernels will read it."""
    return images if images.shape[1] < _MIN_CHANNELS else in_order(images, (0, *range(2, images.ndim), 1))


def _convolve(x: Tensor, w: Tensor, options: _Options) -> Tensor:
    out = Tensor(stored(call_traced(_launch_conv, options, [x._array(), w._array()])))
    tape.record(out, (x, w), _convolve_backward, *_needed(x, w), options, x.shape, w.shape)
    return out


def _convolve_backward(
    grad: Tensor, wanted: Sequence[bool], x: Tensor, w: Tensor, options: _Options, x_shape: Shape, w_shape: Shape
) -> list[Tensor | None]:
    grad = _channels_last(grad)
    of_w = _correlate(x, grad, options, w_shape) if wanted[1] else None
    return [_spread(grad, w, options, x_shape) if wanted[0] else None, of_w]


def _spread(y: Tensor, w: Tensor, options: _Options, shape: Shape) -> Tensor:
    out = Tensor(stored(call_traced(_launch_input_gradient, (shape, options), [w._array(), y._array()])))
    tape.record(out, (y, w), _spread_backward, *_needed(y, w), options, w.shape)
    return out


def _spread_backward(
    grad: Tensor, wanted: Sequence[bool], y: Tensor, w: Tensor, options: _Options, w_shape: Shape
) -> list[Tensor | None]:
    grad = _channels_last(grad)
    of_w = _correlate(grad, y, options, w_shape) if wanted[1] else None
    return [_convolve(grad, w, options) if wanted[0] else None, of_w]


def _correlate(x: Tensor, y: Tensor, options: _Options, shape: Shape) -> Tensor:
    out = Tensor(stored(call_traced(_launch_weight_gradient, (shape, options), [x._array(), y._array()])))
    return tape.derive(
        out,
        (x, lambda grad, y, shape: _spread(y, grad, options, shape), y, x.shape),
        (y, lambda grad, x: _convolve(x, grad, options), x),
    )


def _needed(a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each is saved only for the gradient of the other."""
    return a if tape.is_tracked(b) else None, b if tape.is_tracked(a) else None


def _launch_conv(options: _Options, x: kp.Array, w: kp.Array) -> Any:
    return lib.conv(x, w, *options)


def _launch_input_gradient(constant: tuple[Shape, _Options], w: kp.Array, y: kp.Array) -> Any:
    return lib.conv_input_gradient(constant[0], w, y, *constant[1])


def _launch_weight_gradient(constant: tuple[Shape, _Options], x: kp.Array, y: kp.Array) -> Any:
    return lib.conv_weight_gradient(x, constant[0], y, *constant[1])
