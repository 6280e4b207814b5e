"""Chooses the tiles of an implicit product, and how a weight's gradient splits its sum over the pixels."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.convolving.geometry import Convolution
from kernelpy.lib.convolving.patches import Patches, plan_patches
from kernelpy.lib.schedules import ceil_div

_MIN_SPLIT, _MAX_SPLIT = 256, 1 << 15  # pixels. A split is summed in sequence, so the second bounds the rounding error.
_CPU_HEIGHTS = 258, 198, 132, 102, 66  # whole blocks of six rows. A gather takes as long for rows past the end.
_CPU_FEW_OUTPUTS = 4
_CPU_CACHED_BYTES = 512 << 10  # of a split's gradients, which each tile of a weight's gradient reads again
_GPU_TILES = 256  # enough to give each multiprocessor work


class Tiles(NamedTuple):
    pixels: int
    inputs: int  # elements of a window
    outputs: int
    is_transposed: bool = False  # the product's factors are swapped, since it is fastest with many columns


class Tiling(NamedTuple):
    patches: Patches
    numbers: tuple[np.generic, ...]
    tiles: Tiles
    split: int = 0  # pixels


class _Choices(NamedTuple):
    forward: list[Tiles]
    gradient: list[Tiles]
    # What an element costs, in multiplications: to gather it, to load it, and to store it.
    gather: int
    load: int
    store: int
    parallelism: int  # how many tiles keep the device busy


@lru_cache(1024)
def forward_tiling(convolution: Convolution) -> Tiling:
    """The tile that finishes first, counting its padding, the last wave, and the traffic that a small one adds."""
    patches, padded = plan_patches(convolution, few_inputs=32)
    choices = _choices(padded, patches.run)

    def time(tiles: Tiles) -> float:
        count = padded.groups * ceil_div(padded.pixels, tiles.pixels) * ceil_div(padded.outputs, tiles.outputs)
        step = tiles.pixels * (tiles.outputs + choices.gather) + choices.load * tiles.outputs
        return ceil_div(count, choices.parallelism) * step

    return Tiling(patches, patches.numbers(padded), min(choices.forward, key=time))


@lru_cache(1024)
def gradient_tiling(convolution: Convolution) -> Tiling:
    patches, padded = plan_patches(convolution, few_inputs=96)  # it reads both factors once for each tile
    choices, pixels = _choices(padded, patches.run), padded.pixels
    longest = _longest_split(padded)

    def blocks(tiles: Tiles) -> int:
        return (
            padded.groups
            * ceil_div(padded.outputs, tiles.outputs)
            * ceil_div(padded.taps * padded.inputs, tiles.inputs)
        )

    def tiling(tiles: Tiles, waves: int) -> Tiling:
        splits = max(waves * choices.parallelism // blocks(tiles), 1)
        split = min(max(ceil_div(pixels, splits), _MIN_SPLIT), longest)
        return Tiling(patches, patches.numbers(padded), tiles, ceil_div(split, tiles.pixels) * tiles.pixels)

    def time(tiling: Tiling) -> float:
        tiles, split = tiling.tiles, min(tiling.split, pixels)
        step = tiles.inputs * (tiles.outputs + choices.gather) + choices.load * tiles.outputs
        waves = ceil_div(blocks(tiles) * ceil_div(pixels, split), choices.parallelism)
        return waves * (split * step + choices.store * tiles.inputs * tiles.outputs)

    return min((tiling(tiles, waves) for tiles in choices.gradient for waves in (1, 2, 3, 4)), key=time)


def _longest_split(convolution: Convolution) -> int:
    """On a CPU its gradients stay in the cache, unless its partial sums would then be a large part of the traffic."""
    if convolution.place.capabilities.tiles_in_registers:
        return _MAX_SPLIT
    cached = _CPU_CACHED_BYTES // (convolution.outputs * convolution.dtype.itemsize)
    return min(max(cached, 4 * convolution.taps * convolution.inputs), _MAX_SPLIT)


def _choices(convolution: Convolution, run: int) -> _Choices:
    capabilities = convolution.place.capabilities
    if convolution.has_tensor_cores:
        depth, most = 128 // convolution.dtype.itemsize, capabilities.accumulator_bytes // 4
        most = most if convolution.dtype.is_half else 128 * 64
        shapes = [(128, 256), (192, 128), (128, 128), (128, 64), (64, 64)]
        forward = [Tiles(256, depth, 64, True), *(Tiles(m, depth, n) for m, n in shapes)]
        shapes = [(128, 256), (128, 192), (64, 256), (64, 192), (64, 64)]
        gradient = [Tiles(depth, n, m) for m, n in shapes]
        fitting = [[x for x in each if math.prod(x[:3]) <= most * depth] for each in (forward, gradient)]
        return _Choices(fitting[0], fitting[1], 96, 32, 512, capabilities.cores or _GPU_TILES)
    if capabilities.tiles_in_registers:
        shapes = [(64, 128), (128, 64), (64, 64), (32, 32), (128, 16), (256, 4)][2 * (convolution.dtype is kp.f64) :]
        return _Choices(
            [Tiles(m, 256, n) for m, n in shapes], [Tiles(256, m, n) for m, n in shapes], 32, 16, 64, _GPU_TILES
        )
    depth = run if run > 1 else 64
    forward = [Tiles(m, depth, n) for m in _CPU_HEIGHTS for n in (256, 128, 64, 32, 16)]
    if convolution.outputs <= _CPU_FEW_OUTPUTS and run > 1:  # they would fill little of a vector, so pixels do
        forward = [Tiles(32, depth, _CPU_FEW_OUTPUTS, True)]
    is_narrow = depth < 64 or convolution.outputs <= 64
    gradient = [Tiles(128, depth, n, is_narrow) for n in ((64, 32, 16) if is_narrow else _CPU_HEIGHTS)]
    return _Choices(forward, gradient, 16, 8, 32, capabilities.cores or 1)
