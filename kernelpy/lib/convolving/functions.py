"""The three bilinear maps of a convolution, each of which is a gradient of the other two."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import kernelpy as kp
from kernelpy.lib.convolving import products, scattering, stencils
from kernelpy.lib.convolving.geometry import AXES, Axis, Convolution
from kernelpy.lib.convolving.phases import Phases, phases_of
from kernelpy.lib.elementwise import mapping
from kernelpy.lib.operands import DeviceOption, Place, Shape, as_dtype
from kernelpy.lib.reducers import unchanged

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]


def conv(
    x: Any,
    weight: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    round_weight: bool = False,
    device: DeviceOption = None,
) -> Any:
    """Cross-correlates `(batch, channels, *axes)` with `(outputs, channels // groups, *window)`, along 1 to 3 axes.

    Each axis is padded with so many zeros at both ends, or with a pair `(before, after)`, where a negative number cuts.
    The channels of the result come last in memory, and `x` is copied unless its own do.
    With `round_weight`, the weight may be of another float type, and is rounded to that of `x`.
    """
    place, (x, weight) = _operands("conv", device, x, weight, round_weight)
    whole = _convolution(place, x.dtype, x.shape, weight.shape, stride, padding, dilation, groups)
    shape = whole.batch, *whole.counts, len(weight)
    if not (x.size and weight.size):
        out = kp.zeros(shape, x.dtype, place.device)
    else:
        weights = _in_groups(weight, groups).transpose(0, 3, 4, 5, 2, 1)[:, :, :, :, :, None, None, None]
        if stencils.suits(whole):
            stencils.convolve(whole, _channels_last(x), weights, out := kp.empty(shape, x.dtype, place.device))
        else:
            out = products.convolve(whole, _channels_last(x), weights).reshape(shape)
    return place.to_caller(_channels_first(out, x.ndim))


def conv_input_gradient(
    shape: Sequence[int],
    weight: Any,
    gradient: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    round_weight: bool = False,
    device: DeviceOption = None,
) -> Any:
    """The gradient of an `x` of this shape, from that of `conv(x, weight, ...)`. It is the transposed convolution."""
    place, (gradient, weight) = _operands("conv_input_gradient", device, gradient, weight, round_weight)
    forward = _convolution(place, gradient.dtype, tuple(shape), weight.shape, stride, padding, dilation, groups)
    _require_result(forward, gradient, len(shape))
    own = forward.batch, *(axis.length for axis in forward.axes), shape[1]
    if gradient.size and math.prod(own):
        out = _transposed(forward, _channels_last(gradient), _in_groups(weight, groups), own)
    else:
        out = kp.zeros(own, gradient.dtype, place.device)
    return place.to_caller(_channels_first(out, len(shape)))


def conv_weight_gradient(
    x: Any,
    shape: Sequence[int],
    gradient: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    dtype: Any = None,
    device: DeviceOption = None,
) -> Any:
    """The gradient of a weight of this shape, from that of `conv(x, weight, ...)`. Its sums are rounded to `dtype`."""
    place, (x, gradient) = _operands("conv_weight_gradient", device, x, gradient)
    whole = _convolution(place, x.dtype, x.shape, tuple(shape), stride, padding, dilation, groups)
    _require_result(whole, gradient, x.ndim)
    dtype = x.dtype if dtype is None else as_dtype(dtype)
    if not (x.size and gradient.size):
        return place.to_caller(kp.zeros(tuple(shape), dtype, place.device))
    method = stencils if stencils.suits(whole) else products
    out = method.weight_gradient(whole, _channels_last(x), _channels_last(gradient), dtype)
    return place.to_caller(out.reshape(tuple(shape)))


def _transposed(forward: Convolution, images: kp.Array, weights: kp.Array, shape: Shape) -> Any:
    turned = forward._replace(inputs=forward.outputs, outputs=forward.inputs)
    is_stencil, device = stencils.suits(turned), forward.place.device
    parts = list(itertools.product(*(phases_of(axis, are_joined=not is_stencil) for axis in forward.axes)))
    if not is_stencil and all(axis.stride == 1 for axis in forward.axes):
        return products.convolve(_ordinary(turned, parts[0]), images, _taps_of(weights, parts[0])).reshape(shape)
    are_apart = len(parts) > 1 and all(each.phases == 1 for part in parts for each in part)
    if are_apart and not is_stencil and (plan := scattering.plan(forward)):
        return scattering.transposed(forward, *plan, images, weights)
    reached = sum(math.prod(each.axis.outputs * each.phases for each in part) for part in parts)
    out = (kp.empty if reached == math.prod(shape[1:-1]) else kp.zeros)(shape, forward.dtype, device)
    for part in parts:
        ordinary, taps, target = _ordinary(turned, part), _taps_of(weights, part), _outputs_of(out, forward, part)
        if is_stencil:
            stencils.convolve(ordinary, images, taps, target.reshape(*target.shape[:4], -1))
        else:
            mapping.map(unchanged, products.convolve(ordinary, images, taps).reshape(target.shape), out=target)
    return out


def _ordinary(turned: Convolution, part: Sequence[Phases]) -> Convolution:
    outputs = turned.outputs * math.prod(each.phases for each in part)
    return turned._replace(outputs=outputs, axes=tuple(each.axis for each in part))


def _taps_of(weights: kp.Array, part: Sequence[Phases]) -> kp.Array:
    """The view `(groups, *window, inputs, *phases, outputs)`, whose window runs backwards."""
    (groups, inputs, outputs, *_), (group, input, output, *steps) = weights.shape, weights.strides
    pairs = list(zip(part, steps, strict=True))
    return weights.as_strided(
        (groups, *(each.axis.taps for each in part), inputs, *(each.phases for each in part), outputs),
        (group, *(-each.tap_step * step for each, step in pairs), input, *steps, output),
        sum(each.last_tap * step for each, step in pairs),
    )


def _outputs_of(out: kp.Array, forward: Convolution, part: Sequence[Phases]) -> kp.Array:
    """The view `(batch, *counts, groups, *phases, channels)`."""
    image, *steps, channel = out.strides
    pairs = list(zip(forward.axes, steps, strict=True))
    shape = len(out), *(x.axis.outputs for x in part), forward.groups, *(x.phases for x in part), forward.inputs
    strides = image, *(x.stride * n for x, n in pairs), forward.inputs * channel, *(x.dilation * n for x, n in pairs)
    return out.as_strided(shape, (*strides, channel), sum(x.first_output * n for x, n in zip(part, steps, strict=True)))


def _with_three_axes(x: kp.Array) -> kp.Array:
    return x[(slice(None), slice(None), *[None] * (AXES + 2 - x.ndim))]


def _channels_last(x: kp.Array) -> kp.Array:
    return _with_three_axes(x).transpose(0, 2, 3, 4, 1)


def _channels_first(out: kp.Array, ndim: int) -> kp.Array:
    return out.transpose(0, 4, 1, 2, 3)[(slice(None), slice(None), *[0] * (AXES + 2 - ndim))]


def _in_groups(weight: kp.Array, groups: int) -> kp.Array:
    weight = _with_three_axes(weight)
    return weight.reshape(groups, len(weight) // groups, *weight.shape[1:])


def _operands(
    name: str, device: DeviceOption, a: Any, b: Any, may_differ: bool = False
) -> tuple[Place, list[kp.Array]]:
    place = Place.of(device, a, b)
    a, b = arrays = [kp.asarray(place.to_device(x), device=place.device) for x in (a, b)]
    if (a.dtype is not b.dtype and not may_differ) or not all(x.dtype.is_float and x.dtype.bits >= 16 for x in arrays):
        raise TypeError(f"{name} takes floats of one dtype, of 16 bits or more, but got {a.dtype} and {b.dtype}")
    return place, arrays


def _convolution(
    place: Place,
    dtype: kp.DType,
    x: Shape,
    weight: Shape,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Convolution:
    rank = len(x) - 2
    if not 1 <= rank <= AXES:
        raise ValueError(f"a convolution takes (batch, channels, ...) with 1 to {AXES} more axes, but got {x}")
    if len(weight) != len(x) or groups < 1 or weight[0] % groups or weight[1] * groups != x[1]:
        raise ValueError(f"cannot apply a weight of shape {weight} to shape {x}, with groups={groups}")
    strides, dilations = _per_axis("stride", stride, rank, 1), _per_axis("dilation", dilation, rank, 1)
    ends = padding if isinstance(padding, Sequence) else (padding,) * rank
    if len(ends) != rank:
        raise ValueError(f"padding is one integer, or an integer or a pair for each of {rank} axes, but got {padding}")
    axes = [Axis()] * (AXES - rank)
    for length, taps, step, own, apart in zip(x[2:], weight[2:], strides, ends, dilations, strict=True):
        before, after = _per_axis("padding", own, 2, -length)
        count = (before + length + after - apart * (taps - 1) - 1) // step + 1
        if min(count, taps) < 1:
            raise ValueError(
                f"a convolution cannot fit a window of {weight[2:]}, dilated by {dilation}, "
                f"in an image of {x[2:]}, padded by {padding}"
            )
        axes.append(Axis(length, count, taps, step, -before, apart))
    return Convolution(place, dtype, x[0], groups, weight[1], weight[0] // groups, tuple(axes))


def _per_axis(role: str, given: Sizes, axes: int, least: int) -> Shape:
    each = tuple(map(operator.index, given if isinstance(given, Sequence) else (given,) * axes))
    if len(each) != axes or min(each) < least:
        raise ValueError(f"{role} is one integer or {axes}, each at least {least}, but got {given}")
    return each


def _require_result(convolution: Convolution, gradient: kp.Array, ndim: int) -> None:
    wanted = convolution.batch, convolution.groups * convolution.outputs, *convolution.counts[2 - ndim :]
    if gradient.shape != wanted:
        raise ValueError(f"the gradient has shape {gradient.shape}, but the convolution gives {wanted}")
