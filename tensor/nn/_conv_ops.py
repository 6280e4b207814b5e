"""A convolution, its input's gradient and its weight's gradient.

Each is bilinear, and the gradients of each are the other two. So they have derivatives of any order, and a transposed
convolution is the second of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced
from tensor._core import tape
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored
from tensor._ops.mapping import in_order

_MIN_CHANNELS = 8  # with fewer, each kernel pads its own copy


class Convolution(NamedTuple):
    """`y = conv(x, w)`, of a batch. The options are in the order in which `kp.lib` takes them."""

    x_shape: Shape
    w_shape: Shape
    w_dtype: kp.DType  # which autocast leaves wider than that of the images
    options: tuple[Shape, tuple[Shape, ...], Shape, int]


def convolve(x: Tensor, w: Tensor, convolution: Convolution) -> Tensor:
    x = x if x._value.array is not None else _channels_last(x)  # which then costs nothing
    y = Tensor(stored(call_traced(_launch_conv, convolution, [x._array(), w._array()])))
    tape.record(y, (x, w), _convolve_backward, *_needed(x, w), convolution)
    return y


def _convolve_backward(
    y: Tensor, wanted: Sequence[bool], x: Tensor, w: Tensor, convolution: Convolution
) -> list[Tensor | None]:
    y = _channels_last(y)
    of_w = weight_gradient(x, y, convolution) if wanted[1] else None
    return [input_gradient(y, w, convolution) if wanted[0] else None, of_w]


def input_gradient(y: Tensor, w: Tensor, convolution: Convolution) -> Tensor:
    y = _channels_last(y)
    x = Tensor(stored(call_traced(_launch_input_gradient, convolution, [w._array(), y._array()])))
    tape.record(x, (y, w), _input_gradient_backward, *_needed(y, w), convolution)
    return x


def _input_gradient_backward(
    x: Tensor, wanted: Sequence[bool], y: Tensor, w: Tensor, convolution: Convolution
) -> list[Tensor | None]:
    x = _channels_last(x)
    of_w = weight_gradient(x, y, convolution) if wanted[1] else None
    return [convolve(x, w, convolution) if wanted[0] else None, of_w]


def weight_gradient(x: Tensor, y: Tensor, convolution: Convolution) -> Tensor:
    w = Tensor(stored(call_traced(_launch_weight_gradient, convolution, [x._array(), y._array()])))
    return tape.derive(
        w, (x, lambda w, y: input_gradient(y, w, convolution), y), (y, lambda w, x: convolve(x, w, convolution), x)
    )


def _channels_last(images: Tensor) -> Tensor:
    """Copied once, if need be, for all the kernels that will read it."""
    return images if images.shape[1] < _MIN_CHANNELS else in_order(images, (0, *range(2, images.ndim), 1))


def _needed(a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each is saved only for the gradient of the other."""
    return a if tape.is_tracked(b) else None, b if tape.is_tracked(a) else None


def _launch_conv(convolution: Convolution, x: kp.Array, w: kp.Array) -> Any:
    return lib.conv(x, w, *convolution.options, round_weight=True)


def _launch_input_gradient(convolution: Convolution, w: kp.Array, y: kp.Array) -> Any:
    return lib.conv_input_gradient(convolution.x_shape, w, y, *convolution.options, round_weight=True)


def _launch_weight_gradient(convolution: Convolution, x: kp.Array, y: kp.Array) -> Any:
    return lib.conv_weight_gradient(x, convolution.w_shape, y, *convolution.options, dtype=convolution.w_dtype)
