"""A convolution as an implicit matrix product: patches times weights. A weight's gradient sums over the patches."""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.convolving import layouts, tilings
from kernelpy.lib.convolving.geometry import Convolution
from kernelpy.lib.products.matmul import matmul
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import VECTOR_BYTES, ceil_div


def convolve(convolution: Convolution, images: kp.Array, weights: kp.Array) -> Any:
    """Gives the pixels in C order, each with all its outputs. `weights` is as `layouts.arranged` takes it."""
    place, groups, outputs, pixels = convolution.place, convolution.groups, convolution.outputs, convolution.pixels
    if convolution.is_matrix_product:
        matrix = weights[0, 0, 0, 0, :, 0, 0, 0]
        is_whole = matrix.shape[1] == outputs and matrix.dtype is convolution.dtype
        is_ready = is_whole and matrix.dtype.itemsize in matrix.strides
        matrix = matrix if is_ready else layouts.arranged(convolution, weights, len(matrix))[0]
        return matmul(layouts.dense(place, images).reshape(pixels, -1), matrix)
    patches, numbers, tiles, _ = tilings.forward_tiling(convolution)
    images, inputs = patches.flattened(convolution, images), patches.inputs(convolution)
    weights = layouts.arranged(convolution, weights, inputs)
    out = kp.empty((pixels, groups, outputs), convolution.dtype, place.device)
    grid = groups, ceil_div(pixels, tiles.pixels), ceil_div(outputs, tiles.outputs)
    _convolve[grid](images, weights, out.transpose(1, 0, 2), patches, tiles, *numbers)
    return out


@kp.kernel(checked=False)
def _convolve(images: Any, weights: Any, out: Any, patches: kp.Const, tiles: kp.Const, *numbers: Any) -> None:
    pixels, inputs, outputs, is_transposed = tiles
    group, i, j = kp.global_id(0), kp.global_id(1) * pixels, kp.global_id(2) * outputs
    rows = patches.rows(numbers, group, i, pixels)
    total = tile.zeros((outputs, pixels) if is_transposed else (pixels, outputs), working_dtype(images.dtype))
    for k in range(0, weights.shape[1], inputs):
        left = patches.load(images, numbers, rows, patches.columns(numbers, k, inputs), inputs)
        right = tile.load(weights[group], (k, j), (inputs, outputs))
        total += right.T @ left.T if is_transposed else left @ right
    tile.store(out[group], (i, j), total.T if is_transposed else total)


def weight_gradient(convolution: Convolution, images: kp.Array, gradients: kp.Array, dtype: kp.DType) -> Any:
    """Gives `(groups, outputs, inputs, taps)`, in C order."""
    place, groups, outputs, pixels = convolution.place, convolution.groups, convolution.outputs, convolution.pixels
    if convolution.is_matrix_product and dtype is convolution.dtype:
        right, left = (layouts.dense(place, x).reshape(pixels, -1) for x in (images, gradients))
        return matmul(left.T, right)
    patches, numbers, tiles, split = tilings.gradient_tiling(convolution)
    images, inputs = patches.flattened(convolution, images), patches.inputs(convolution)
    multiple = VECTOR_BYTES // convolution.dtype.itemsize if convolution.has_tensor_cores else 1
    gradients = layouts.dense(place, gradients, groups, multiple).reshape(pixels, groups, -1)[:, :, :outputs]
    splits, width = ceil_div(pixels, split), convolution.taps * inputs
    partials = kp.empty((splits * groups, outputs, width), working_dtype(convolution.dtype), place.device)
    grid = len(partials), ceil_div(outputs, tiles.outputs), ceil_div(width, tiles.inputs)
    _sum_over_patches[grid](images, gradients.transpose(1, 0, 2), partials, split, patches, tiles, *numbers)
    partials = partials.reshape(splits, groups, outputs, convolution.taps, inputs)
    return layouts.summed(place, partials, (0, 1, 2, 3, 4), convolution.inputs, dtype)


@kp.kernel(checked=False)
def _sum_over_patches(
    images: Any, gradients: Any, partials: Any, split: int, patches: kp.Const, tiles: kp.Const, *numbers: Any
) -> None:
    """The first axis of the grid counts the splits of the pixels, and within each the groups."""
    (pixels, inputs, outputs, is_transposed), (number, group) = tiles, divmod(kp.global_id(0), len(gradients))
    i, j = kp.global_id(1) * outputs, kp.global_id(2) * inputs
    columns = patches.columns(numbers, j, inputs)
    total = tile.zeros((inputs, outputs) if is_transposed else (outputs, inputs), partials.dtype)
    for step in range(0, split, pixels):
        k = number * split + step
        left = tile.load(gradients[group], (k, i), (pixels, outputs))
        right = patches.load(images, numbers, patches.rows(numbers, group, k, pixels), columns, inputs)
        total += right.T @ left if is_transposed else left.T @ right
    tile.store(partials[kp.global_id(0)], (i, j), total.T if is_transposed else total)
