"""The windows of images, copied out. Copying them out and adding them back are each other's gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import scalar, working_dtype
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored

PairLike = int | Sequence[int]


class Sweep(NamedTuple):
    """How a window moves over an image. Each field is for the height and the width."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def stops(self, name: str, image: Shape) -> Shape:
        """How many places the window takes along each axis."""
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


def patches(images: Tensor, sweep: Sweep, stops: Shape, fill: float = 0) -> Tensor:
    """From `(batch, channels, height, width)`, gives `(channels * elements of a window, batch, *stops)`."""
    shape = images.shape
    out = kp.empty((shape[1] * sweep.size[0] * sweep.size[1], shape[0], *stops), images.dtype, images.device)
    _copy_out[_grid(out)](images, out, scalar(fill, images.dtype), tuple(sweep))
    return tape.derive(Tensor(stored(out)), (images, _added_back, sweep, shape))


def _added_back(windows: Tensor, sweep: Sweep, shape: Shape) -> Tensor:
    out = kp.empty(shape, windows.dtype, windows.device)
    _add_back[_grid(out)](windows, out, tuple(sweep))
    return tape.derive(Tensor(stored(out)), (windows, patches, sweep, windows.shape[2:]))


def _grid(out: kp.Array) -> Shape:
    """A thread for each element. The last two axes are merged, since a row may be shorter than a vector."""
    return *out.shape[:2], out.shape[2] * out.shape[3]


@kp.kernel
def _copy_out(images: Any, windows: Any, fill: Any, sweep: kp.Const) -> None:
    (height, width), stride, padding, dilation = sweep
    element, image, (row, column) = kp.global_id(0), kp.global_id(1), divmod(kp.global_id(2), windows.shape[3])
    y = row * stride[0] - padding[0] + element // width % height * dilation[0]
    x = column * stride[1] - padding[1] + element % width * dilation[1]
    is_inside = (y >= 0) & (y < images.shape[2]) & (x >= 0) & (x < images.shape[3])
    windows[element, image, row, column] = images[image, element // (height * width), y, x] if is_inside else fill


@kp.kernel
def _add_back(windows: Any, images: Any, sweep: kp.Const) -> None:
    """Each pixel visits the windows that cover it, so the sums need no atomics and repeat exactly."""
    (height, width), stride, padding, dilation = sweep
    image, channel, (y, x) = kp.global_id(0), kp.global_id(1), divmod(kp.global_id(2), images.shape[3])
    total = working_dtype(images.dtype)(0)
    for i in range(height):
        row, row_miss = divmod(y + padding[0] - i * dilation[0], stride[0])
        for j in range(width):
            column, column_miss = divmod(x + padding[1] - j * dilation[1], stride[1])
            is_inside = (row >= 0) & (row < windows.shape[2]) & (column >= 0) & (column < windows.shape[3])
            if is_inside & (row_miss == 0) & (column_miss == 0):
                total += windows[(channel * height + i) * width + j, image, row, column]
    images[image, channel, y, x] = total
