"""Convolutions with few channels in each group, as in a depthwise one. They are too thin for a matrix product.

A thread takes a strip of neighbouring pixels, whose windows overlap. On a GPU it also takes a vector of channels.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.convolving import layouts
from kernelpy.lib.convolving.geometry import Axis, Convolution
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import VECTOR_BYTES, ceil_div, unravelled, unsigned

_MAX_WEIGHTS = 8  # in a group, for each tap
_MAX_TAPS = 32  # along the last axis, where they are unrolled
_MAX_VALUES = 96  # that a thread loads from one row
_STRIPS = 4, 2, 1
_MAX_SPLIT = 1 << 12  # pixels. A split is summed in sequence, so this bounds the rounding error.
_MIN_SPLIT = 3  # pixels for each tap, or the partial sums would take more memory than the images
_GPU_THREADS = 1 << 17


class _Stencil(NamedTuple):
    taps: int  # along the last axis
    stride: int
    dilation: int
    inputs: int  # in a group
    outputs: int
    strip: int  # pixels
    width: int  # channels
    places: tuple[int, ...]  # that a strip reads along a row, counted from its first

    def row(self, images: Any, index: Any, first: Any, output: Any, own: Any) -> Any:
        """In a kernel: for each pixel and each tap, the vector that these outputs read from their input `own`."""
        channel = output // self.outputs * self.inputs + own
        vectors = [_vector(images, index, first + place, channel, self.width) for place in self.places]
        return [
            [vectors[self.places.index(pixel * self.stride + tap * self.dilation)] for tap in range(self.taps)]
            for pixel in range(self.strip)
        ]


def _vector(images: Any, index: Any, column: Any, channel: Any, width: int) -> Any:
    """Past an edge it loads another pixel and drops it, since loads without a branch are all in flight at once."""
    wide, at = working_dtype(images.dtype), min(unsigned(column), unsigned(images.shape[3] - 1))
    return tuple(wide(kp.where(at == unsigned(column), images[(*index, at, channel + k)], 0)) for k in range(width))


def suits(convolution: Convolution) -> bool:
    is_thin = convolution.inputs * convolution.outputs <= _MAX_WEIGHTS
    return is_thin and convolution.groups > 1 and convolution.axes[-1].taps <= _MAX_TAPS


@lru_cache(1024)
def _stencil_for(convolution: Convolution) -> _Stencil:
    last, is_depthwise = convolution.axes[-1], convolution.inputs == convolution.outputs == 1
    has_vectors = is_depthwise and not convolution.place.capabilities.vector_bits
    width = math.gcd(convolution.groups, VECTOR_BYTES // convolution.dtype.itemsize) if has_vectors else 1
    for strip in _STRIPS:
        pairs = itertools.product(range(strip), range(last.taps))
        places = tuple(sorted({pixel * last.stride + tap * last.dilation for pixel, tap in pairs}))
        if len(places) * width <= _MAX_VALUES:
            break
    width = width if len(places) * width <= _MAX_VALUES else 1
    return _Stencil(
        last.taps, last.stride, last.dilation, convolution.inputs, convolution.outputs, strip, width, places
    )


def _source(axis: Axis, output: Any, tap: Any) -> Any:
    return unsigned(axis.start + int(output) * axis.stride + tap * axis.dilation)


def convolve(convolution: Convolution, images: kp.Array, weights: kp.Array, out: kp.Array) -> None:
    """`out` may be any view of the shape `(batch, *counts, channels)`."""
    stencil, (planes, rows, last) = _stencil_for(convolution), convolution.axes
    # As one group whose phases are the groups, so that the channels lie side by side.
    weights = layouts.arranged(convolution, weights.transpose(5, 1, 2, 3, 4, 0, 6, 7, 8), convolution.inputs)
    weights = weights.reshape(*convolution.window, convolution.inputs, -1)
    grid = convolution.batch * planes.outputs * rows.outputs, ceil_div(last.outputs, stencil.strip)
    images = layouts.dense(convolution.place, images)
    _convolve[(*grid, out.shape[-1] // stencil.width)](images, weights, out, stencil, planes, rows, last.start)


@kp.kernel(checked=False)
def _convolve(images: Any, weights: Any, out: Any, stencil: kp.Const, planes: Any, rows: Any, start: int) -> None:
    strip, width, wide = stencil.strip, stencil.width, working_dtype(images.dtype)
    image, plane, row = unravelled(kp.global_id(0), out.shape[1:3])
    column, output = kp.global_id(1) * strip, unsigned(kp.global_id(2) * width)
    totals = ((wide(0),) * width,) * strip
    for i in range(planes.taps):
        for j in range(rows.taps):
            index = image, _source(planes, plane, i), _source(rows, row, j)
            if (index[1] < unsigned(images.shape[1])) & (index[2] < unsigned(images.shape[2])):
                for own in kp.unroll(range(stencil.inputs)):
                    values = stencil.row(images, index, start + column * stencil.stride, output, own)
                    for tap in kp.unroll(range(stencil.taps)):
                        factors = [wide(weights[i, j, tap, own, output + k]) for k in range(width)]
                        totals = tuple(_added(total, x[tap], factors) for total, x in zip(totals, values, strict=True))
    for pixel in kp.unroll(range(strip)):
        if column + pixel < out.shape[3]:
            for k in kp.unroll(range(width)):
                out[image, plane, row, column + pixel, output + k] = totals[pixel][k]


def weight_gradient(convolution: Convolution, images: kp.Array, gradients: kp.Array, dtype: kp.DType) -> kp.Array:
    """Gives `(groups, outputs, inputs, taps)`."""
    place, stencil, (planes, rows, last) = convolution.place, _stencil_for(convolution), convolution.axes
    lines = convolution.batch * planes.outputs * rows.outputs
    grid = planes.taps * rows.taps * convolution.inputs, gradients.shape[-1] // stencil.width
    splits = (
        _GPU_THREADS // math.prod(grid) if place.capabilities.hides_latency else 4 * (place.capabilities.cores or 1)
    )
    split = max(ceil_div(lines, max(splits, 1)), ceil_div(_MIN_SPLIT * convolution.taps, last.outputs))
    split = max(1, min(split, _MAX_SPLIT // last.outputs))
    shape = ceil_div(lines, split), convolution.taps, convolution.inputs, convolution.groups, convolution.outputs
    partials = kp.empty(shape, working_dtype(convolution.dtype), place.device)
    images, gradients = layouts.dense(place, images), layouts.dense(place, gradients)
    given = images, gradients, partials.reshape(*shape[:3], -1), stencil, planes, rows, last.start, split
    _sum_over_rows[(shape[0], *grid)](*given)
    return layouts.summed(place, partials, (0, 3, 4, 1, 2), convolution.inputs, dtype)


@kp.kernel(checked=False)
def _sum_over_rows(
    images: Any, gradients: Any, partials: Any, stencil: kp.Const, planes: Any, rows: Any, start: int, split: int
) -> None:
    """A thread sums one row of the window over so many rows of the result."""
    width, first = stencil.width, kp.global_id(0) * split
    (number, own), output = divmod(kp.global_id(1), stencil.inputs), unsigned(kp.global_id(2) * width)
    i, j = divmod(number, rows.taps)
    totals = ((partials.dtype(0),) * width,) * stencil.taps
    for line in range(first, min(first + split, len(gradients) * planes.outputs * rows.outputs)):
        image, plane, row = unravelled(line, gradients.shape[1:3])
        index = image, _source(planes, plane, i), _source(rows, row, j)
        if (index[1] < unsigned(images.shape[1])) & (index[2] < unsigned(images.shape[2])):
            for column in range(0, gradients.shape[3], stencil.strip):
                values = stencil.row(images, index, start + column * stencil.stride, output, unsigned(own))
                for pixel in kp.unroll(range(stencil.strip)):
                    if column + pixel < gradients.shape[3]:
                        at = image, plane, row, column + pixel
                        factors = [partials.dtype(gradients[(*at, output + k)]) for k in range(width)]
                        totals = tuple(_added(*pair, factors) for pair in zip(totals, values[pixel], strict=True))
    for tap in kp.unroll(range(stencil.taps)):
        for k in kp.unroll(range(width)):
            partials[kp.global_id(0), number * stencil.taps + tap, own, output + k] = totals[tap][k]


def _added(totals: Any, a: Any, b: Any) -> Any:
    return tuple(kp.fma(x, y, total) for total, x, y in zip(totals, a, b, strict=True))
