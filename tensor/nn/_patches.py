"""im2col, which copies out the windows of images, and col2im, which adds them back. Each is the other's gradient."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import scalar, working_dtype
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored

PairLike = int | Sequence[int]


class Window(NamedTuple):
    """How a window moves over an image. Each field is for the height and the width."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def counts(self, name: str, image: Shape) -> Shape:
        """How many positions the window takes along each axis."""
        counts = tuple(
            (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for length, size, stride, padding, dilation in zip(image, *self, strict=True)
        )
        if min(*counts, *self.size) < 1:
            raise ValueError(
                f"{name} cannot fit a window of {self.size}, dilated by {self.dilation}, "
                f"in an image of {image}, padded by {self.padding}"
            )
        return counts


def pair(role: str, given: PairLike, least: int = 1) -> Shape:
    both = tuple(map(operator.index, given if isinstance(given, Sequence) else (given, given)))
    if len(both) != 2 or min(both) < least:
        raise ValueError(f"{role} is one integer or two, each at least {least}, but got {given}")
    return both


@logged
def im2col(images: Tensor, window: Window, counts: Shape, fill: float = 0) -> Tensor:
    """From `(batch, channels, height, width)`, gives `(channels * elements of a window, batch, *counts)`."""
    shape = images.shape
    out = kp.empty((shape[1] * window.size[0] * window.size[1], shape[0], *counts), images.dtype, images.device)
    _im2col_kernel[_grid(out)](images, out, scalar(fill, images.dtype), tuple(window))
    return tape.derive(Tensor(stored(out)), (images, _col2im, window, shape))


def _col2im(windows: Tensor, window: Window, shape: Shape) -> Tensor:
    out = kp.empty(shape, windows.dtype, windows.device)
    _col2im_kernel[_grid(out)](windows, out, tuple(window))
    return tape.derive(Tensor(stored(out)), (windows, im2col, window, windows.shape[2:]))


def _grid(out: kp.Array) -> Shape:
    return out.shape[0] * out.shape[1], *out.shape[2:]


@kp.kernel
def _im2col_kernel(images: Any, windows: Any, fill: Any, window: kp.Const) -> None:
    (height, width), stride, padding, dilation = window
    (element, image), row, column = divmod(kp.global_id(0), windows.shape[1]), kp.global_id(1), kp.global_id(2)
    y = _unsigned(row * stride[0] - padding[0] + element // width % height * dilation[0])
    x = _unsigned(column * stride[1] - padding[1] + element % width * dilation[1])
    is_inside = (y < _unsigned(images.shape[2])) & (x < _unsigned(images.shape[3]))
    windows[element, image, row, column] = images[image, element // (height * width), y, x] if is_inside else fill


@kp.kernel
def _col2im_kernel(windows: Any, images: Any, window: kp.Const) -> None:
    """Each pixel visits the windows that cover it, so the sums need no atomics and repeat exactly."""
    (height, width), stride, padding, dilation = window
    (image, channel), y, x = divmod(kp.global_id(0), images.shape[1]), kp.global_id(1), kp.global_id(2)
    total = working_dtype(images.dtype)(0)
    for i in range(height):
        row, is_in_row = _window_at(y + padding[0] - i * dilation[0], stride[0], windows.shape[2])
        for j in range(width):
            column, is_in_column = _window_at(x + padding[1] - j * dilation[1], stride[1], windows.shape[3])
            if is_in_row & is_in_column:
                total += windows[(channel * height + i) * width + j, image, row, column]
    images[image, channel, y, x] = total


def _window_at(start: Any, stride: int, counts: Any) -> Any:
    """Which window starts there, and whether any does."""
    number, miss = (start, 0) if stride == 1 else divmod(start, stride)
    return _unsigned(number), (miss == 0) & (_unsigned(number) < _unsigned(counts))


def _unsigned(index: Any) -> Any:
    """A negative index becomes too large, and does not count from the end, which would make each load a gather."""
    return index.dtype.unsigned(index)
