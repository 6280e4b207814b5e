"""Copies images and weights into the layouts that the kernels read, and a weight's gradient out of theirs."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from kernelpy.lib.along_axes import reductions
from kernelpy.lib.convolving.geometry import Axis, Convolution
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.operands import Place, contiguous_strides, is_contiguous
from kernelpy.lib.schedules import VECTOR_BYTES, ceil_div, unravelled, unsigned

_MAX_SPLITS_IN_TURN = 64


def dense(place: Place, images: kp.Array, groups: int = 1, multiple: int = 1) -> kp.Array:
    """Images of the shape `(batch, *axes, channels)` in C order, with zeros that pad each group to a `multiple`."""
    *outer, channels = images.shape
    if (own := channels // groups) % multiple:
        padded = kp.empty((*outer, groups, ceil_div(own, multiple) * multiple), images.dtype, place.device)
        width = multiple if place.capabilities.hides_latency else 1
        grid = outer[0] * outer[1], outer[2], outer[3] * groups * (padded.shape[-1] // width)
        _pad[grid](images.reshape(*outer, groups, own), padded, width)
        return padded.reshape(*outer, -1)
    if not is_contiguous(images):
        return kp.asarray(contiguous_copy(place, images))
    return images.as_strided(images.shape, contiguous_strides(images.shape, images.dtype.itemsize))


@kp.kernel(checked=False)
def _pad(images: Any, padded: Any, width: kp.Const) -> None:
    """Each thread writes so many channels."""
    image, plane = divmod(unsigned(kp.global_id(0)), unsigned(images.shape[1]))
    rest, part = divmod(unsigned(kp.global_id(2)), unsigned(padded.shape[-1] // width))
    index = image, plane, kp.global_id(1), *divmod(rest, unsigned(images.shape[-2]))
    channels = [part * width + k for k in range(width)]
    values = [images[(*index, c)] if c < unsigned(images.shape[-1]) else images.dtype(0) for c in channels]
    for k in kp.unroll(range(width)):
        padded[(*index, channels[k])] = values[k]


def with_margins(place: Place, images: kp.Array, last: Axis) -> kp.Array:
    """A copy in C order, with all that the windows read along the last axis, padding included."""
    *_, length, channels = images.shape
    rows = dense(place, images).reshape(-1, length * channels)
    out = kp.empty((len(rows), last.span * channels), images.dtype, place.device)
    _shift[out.shape](rows, out, last.start * channels)
    return out


@kp.kernel(checked=False)
def _shift(rows: Any, out: Any, start: int) -> None:
    row, column = kp.global_id(0), kp.global_id(1)
    out[row, column] = rows[row, column + start] if 0 <= column + start < rows.shape[1] else rows.dtype(0)


def arranged(convolution: Convolution, weights: kp.Array, inputs: int) -> kp.Array:
    """From `(groups, *window, inputs, *phases, outputs)`, gives `(groups, taps * inputs, phases * outputs)`.

    They get the convolution's dtype. Zeros pad the inputs to this number, and each row starts a whole vector.
    """
    place, dtype = convolution.place, convolution.dtype
    (groups, *window), outputs = weights.shape[:4], weights.shape[-1]
    phases, vector = math.prod(weights.shape[5:-1]), VECTOR_BYTES // dtype.itemsize
    out = kp.empty((groups, *window, inputs, ceil_div(phases * outputs, vector) * vector), dtype, place.device)
    width, taps = 1 if outputs % vector else vector, math.prod(window)
    if place.capabilities.hides_latency:
        is_along_inputs = abs(weights.strides[4]) < abs(weights.strides[-1])
        slow, fast = (outputs // width, inputs) if is_along_inputs else (inputs, outputs // width)
        _arrange[groups * phases, slow, fast * taps](weights, out, is_along_inputs, width)
    else:
        _arrange_windows[groups * phases, inputs, outputs](weights, out)
    return out.reshape(groups, -1, out.shape[-1])[:, :, : phases * outputs]


@kp.kernel(checked=False)
def _arrange(weights: Any, out: Any, is_along_inputs: bool, width: kp.Const) -> None:
    """Neighbouring threads read neighbouring weights, and each writes a vector of outputs."""
    fast, *tap = unravelled(kp.global_id(2), weights.shape[1:4])
    slow = unsigned(kp.global_id(1))
    channel, vector = (fast, slow) if is_along_inputs else (slow, fast)
    _move(weights, out, tap, channel, vector, width)


@kp.kernel(checked=False)
def _arrange_windows(weights: Any, out: Any) -> None:
    """A thread moves one window, which is where the weights usually lie together."""
    for i in range(weights.shape[1]):
        for j in range(weights.shape[2]):
            for k in range(weights.shape[3]):
                _move(weights, out, (i, j, k), unsigned(kp.global_id(1)), unsigned(kp.global_id(2)), 1)


def _move(weights: Any, out: Any, tap: Any, channel: Any, vector: Any, width: int) -> None:
    inputs, *phases, outputs = weights.shape[4:]
    group, *phase = unravelled(kp.global_id(0), phases)
    first = (unsigned(kp.global_id(0) % math.prod(phases) * (outputs // width)) + vector) * width
    values = (weights.dtype(0),) * width
    if channel < unsigned(inputs):
        values = tuple(weights[(group, *tap, channel, *phase, vector * width + k)] for k in range(width))
    for k in kp.unroll(range(width)):
        out[(group, *tap, channel, first + k)] = values[k]


def summed(place: Place, partials: kp.Array, axes: tuple[int, ...], inputs: int, dtype: kp.DType) -> kp.Array:
    """Adds up a weight's gradient. Transposed by `axes`, its parts are `(splits, groups, outputs, taps, inputs)`."""
    if len(partials) > _MAX_SPLITS_IN_TURN:
        partials = reductions.sum(partials, axis=0, keepdims=True)
    partials = partials.transpose(axes)
    _, groups, outputs, taps, _ = partials.shape
    out = kp.empty((groups, outputs, inputs, taps), dtype, place.device)
    if place.capabilities.hides_latency:
        _add_splits[groups, outputs, inputs * taps](partials, out, True)
    else:
        _add_splits[groups, outputs * taps, inputs](partials, out, False)
    return out


@kp.kernel(checked=False)
def _add_splits(partials: Any, out: Any, writes_neighbours: kp.Const) -> None:
    """Neighbouring threads write neighbouring elements, or else they read them."""
    group, output, channel, total = kp.global_id(0), kp.global_id(1), kp.global_id(2), partials.dtype(0)
    if writes_neighbours:
        channel, tap = unravelled(channel, out.shape[-1:])
    else:
        output, tap = unravelled(output, out.shape[-1:])
    for split in partials:
        total += split[group, output, tap, channel]
    out[group, output, channel, tap] = total
