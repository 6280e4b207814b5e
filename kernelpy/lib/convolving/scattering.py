"""A strided transposed convolution with all its phases in one launch, which scatters their pixels to the result.

Here a phase is the outputs whose positions leave one remainder. Each thread finds the taps of its own, and reads them
from one arrangement of the weights.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.convolving import layouts, tilings
from kernelpy.lib.convolving.geometry import Axis, Convolution
from kernelpy.lib.convolving.tilings import Tiling
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import ceil_div, unravelled

_MIN_DEPTH = 32


@lru_cache(1024)
def plan(forward: Convolution) -> tuple[Convolution, Tiling] | None:
    """The phase with the most taps, and the tiles of all. None unless each tile can lie within one tap."""
    if any(axis.stride > axis.length or axis.dilation > 1 for axis in forward.axes):
        return None
    axes = tuple(_phase(axis, axis.start % axis.stride)[0] for axis in forward.axes)
    largest = forward._replace(inputs=forward.outputs, outputs=forward.inputs, axes=axes)
    every = largest._replace(batch=forward.batch * _phases(forward))
    patches, _, tiles, _ = tilings.forward_tiling(every)
    inputs = patches.inputs(largest)
    if patches.unit != patches.run or (depth := math.gcd(inputs, tiles.inputs)) < _MIN_DEPTH:
        return None
    patches = patches._replace(rank=forward.rank)
    _, *sizes = patches.numbers(every._replace(inputs=inputs))  # in a type that counts the pixels of the result too
    return largest, Tiling(patches, (type(sizes[0])(forward.batch), *sizes), tiles._replace(inputs=depth))


def transposed(forward: Convolution, largest: Convolution, tiling: Tiling, images: kp.Array, weights: kp.Array) -> Any:
    """`weights` is `(groups, inputs, outputs, *window)`. The channels of the result come last."""
    (patches, numbers, tiles, _), groups, outputs = tiling, largest.groups, largest.outputs
    images, inputs = patches.flattened(largest, images), patches.inputs(largest)
    weights = weights.transpose(0, 3, 4, 5, 1, 2)[:, :, :, :, :, None, None, None]
    weights = layouts.arranged(largest, weights, inputs)
    shape = forward.batch, *(axis.length for axis in forward.axes)
    out = kp.empty((math.prod(shape) + 1, groups, outputs), forward.dtype, forward.place.device)  # one is spare
    grid = groups, ceil_div(largest.pixels, tiles.pixels), _phases(forward) * ceil_div(outputs, tiles.outputs)
    is_whole = outputs % tiles.outputs == 0
    _convolve_phases[grid](images, weights, out, patches, tiles, is_whole, *forward.axes, *numbers)
    return out[:-1].reshape(*shape, -1)


def _phases(forward: Convolution) -> int:
    return math.prod(axis.stride for axis in forward.axes)


def _phase(forward: Axis, remainder: Any) -> tuple[Axis, Any]:
    """The ordinary convolution that gives these outputs, and its first tap, from which the others run backwards."""
    tap = (remainder - forward.start) % forward.stride
    taps = ceil_div(forward.taps - tap, forward.stride)
    tap += (taps - 1) * forward.stride
    start = (remainder - forward.start - tap) // forward.stride
    return Axis(forward.outputs, ceil_div(forward.length, forward.stride), taps, 1, start), tap


@kp.kernel(checked=False)
def _convolve_phases(
    images: Any,
    weights: Any,
    out: Any,
    patches: kp.Const,
    tiles: kp.Const,
    is_whole: kp.Const,
    z: Any,
    y: Any,
    x: Any,
    *numbers: Any,
) -> None:
    """The last axis of the grid counts the phases, and within each the tiles of outputs."""
    (pixels, inputs, outputs, is_transposed), axes, index = tiles, (z, y, x)[-patches.rank :], numbers[0].dtype
    *remainders, block = unravelled(kp.global_id(2), [*(a.stride for a in axes[1:]), ceil_div(out.shape[2], outputs)])
    group, i, j = kp.global_id(0), kp.global_id(1) * pixels, block * outputs
    own = [_phase(axis, kp.i32(remainder)) for axis, remainder in zip(axes, remainders, strict=True)]
    numbers = patches.with_windows(numbers, [phase for phase, _ in own])
    rows, channels = patches.rows(numbers, group, i, pixels), numbers[2] * patches.run
    total = tile.zeros((outputs, pixels) if is_transposed else (pixels, outputs), working_dtype(images.dtype))
    for step in range(index(math.prod(phase.taps for phase, _ in own)) * channels // inputs):
        k, tap = index(step) * inputs, index(0)
        columns = patches.columns_of_a_tap(numbers, k, inputs)
        for axis, (_, first), position in zip(axes, own, columns.positions[::-1], strict=True):
            tap = tap * index(axis.taps) + index(first) - position * index(axis.stride)
        left = patches.load(images, numbers, rows, columns, inputs)
        right = tile.load(weights[group], (tap * channels + k % channels, j), (inputs, outputs))
        total += right.T @ left.T if is_transposed else left @ right
    pixel, is_real = _pixels(index(i + tile.rows(pixels)), numbers[0], axes, remainders)
    channel, count = j + j.dtype(tile.columns(outputs)), j.dtype(out.shape[2])
    if not is_whole:
        is_real, channel = is_real & (channel < count), min(channel, count - 1)
    out[kp.where(is_real, pixel, index(len(out) - 1)), group, channel] = total.T if is_transposed else total


def _pixels(numbers: Any, batch: Any, axes: Any, remainders: Any) -> tuple[Any, Any]:
    """Which of the result's pixels those of a phase are, and whether it has them."""
    index = batch.dtype
    image, *counts = unravelled(numbers, [index(ceil_div(axis.length, axis.stride)) for axis in axes])
    pixel, is_real = image, image < batch
    for axis, count, remainder in zip(axes, counts, remainders, strict=True):
        position = count * index(axis.stride) + remainder
        pixel, is_real = pixel * index(axis.length) + position, is_real & (position < index(axis.length))
    return pixel, is_real
