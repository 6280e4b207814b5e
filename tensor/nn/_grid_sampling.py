"""Reads an image at points between its pixels. Sampling and spreading are each other's gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import kernelpy as kp
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.dtypes import working_dtype
from tensor._core.layouts import as_shape
from tensor._core.modes import modes
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored
from tensor._ops.autocasting import autocast_widest
from tensor._ops.mapping import cast
from tensor.nn import _grid_kernels as kernels
from tensor.nn._grid_kernels import Sampling
from tensor.nn._operands import require_floats, require_one_dtype, widened

_PADDING_MODES = "zeros", "border", "reflection"
_ENOUGH_THREADS = 1 << 18
_MIN_CHANNELS = 4  # of a thread, which share the cost of finding its taps


@autocast_widest
def grid_sample(
    x: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """The values of `(batch, channels, *image)` at the points `(batch, *out, 2 or 3)`, as `(batch, channels, *out)`.

    A point has the coordinate of the last axis first, and the image spans -1 to 1. NaN counts as -1.
    """
    require_floats("grid_sample", x, grid)
    require_one_dtype("grid_sample", x, grid)
    for role, given, known in (("mode", mode, kernels.POLYNOMIALS), ("padding_mode", padding_mode, _PADDING_MODES)):
        if given not in known:
            raise ValueError(f"the {role} of grid_sample is one of {', '.join(map(repr, known))}, not {given!r}")
    if x.ndim not in (4, 5) or (grid.ndim, *grid.shape[:1], *grid.shape[-1:]) != (x.ndim, len(x), x.ndim - 2):
        raise ValueError(
            "grid_sample takes (batch, channels, height, width) with a grid (batch, rows, columns, 2), "
            f"or the same in three dimensions, but got the shapes {x.shape} and {grid.shape}"
        )
    if 0 in x.shape[2:]:
        raise ValueError(f"grid_sample needs an image with pixels, but got shape {x.shape}")
    if mode == "bicubic" and x.ndim == 5:
        raise ValueError(f"the mode 'bicubic' takes images of two dimensions, but got shape {x.shape}")
    return _sampled(x, grid, Sampling(mode, padding_mode, bool(align_corners), (0,) * (x.ndim - 2)))


@logged
def _sampled(image: Tensor, grid: Tensor, sampling: Sampling) -> Tensor:
    out = kp.empty((*image.shape[:2], *grid.shape[1:-1]), image.dtype, image.device)
    kernels.sample[_threads(out.shape, out.device)](image._array(), grid._array(), out, tuple(sampling))
    rules = (image, _spread, grid, sampling, image.shape), (grid, _grid_gradient, image, grid, sampling)
    return tape.derive(Tensor(stored(out)), *rules)


def _spread(samples: Tensor, grid: Tensor, sampling: Sampling, shape: Shape) -> Tensor:
    sums = kp.zeros(shape, working_dtype(samples.dtype), samples.device)
    kernels.spread[_threads(samples.shape, sums.device)](samples._array(), grid._array(), sums, tuple(sampling))
    rules = (samples, _sampled, grid, sampling), (grid, _grid_gradient_of_spread, samples, grid, sampling)
    return tape.derive(Tensor(stored(sums)), *rules)


def _grid_gradient(grad: Tensor, image: Tensor, grid: Tensor, sampling: Sampling) -> Tensor:
    if sampling.mode == "nearest":
        return ops.zeros_like(grid)
    slopes = [sampling.differentiated(axis) for axis in reversed(range(grid.shape[-1]))]
    if modes.tracks_gradients:
        return ops.stack([ops.sum(widened(grad) * _sampled(image, grid, each), axis=1) for each in slopes], axis=-1)
    threads, orders = _threads(grad.shape, grad.device), tuple(each.orders for each in slopes)
    parts = kp.empty((threads[1], *grid.shape), working_dtype(grid.dtype), grid.device)
    kernels.differentiate[threads](image._array(), grid._array(), grad._array(), parts, tuple(sampling), orders)
    return Tensor(stored(parts[0])) if len(parts) == 1 else ops.sum(Tensor(stored(parts)), axis=0)


def _grid_gradient_of_spread(grad: Tensor, samples: Tensor, grid: Tensor, sampling: Sampling) -> Tensor:
    return _grid_gradient(samples, grad, grid, sampling)


def _threads(shape: Shape, device: kp.Device) -> Shape:
    """Threads share the channels of a point only if there are few points."""
    batch, channels, points = *shape[:2], math.prod(shape[2:])
    wanted = _ENOUGH_THREADS // max(1, batch * points) if device.capabilities.hides_latency else 1
    return batch, max(1, min(wanted, channels // _MIN_CHANNELS)), points


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid by which `grid_sample` gives this size, for the matrices `(batch, 2, 3)` or `(batch, 3, 4)`."""
    device, size = require_floats("affine_grid", theta), as_shape(size)
    rank, wide = len(size) - 2, widened(theta)
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1) or 0 in size[2:]:
        raise ValueError(f"affine_grid cannot apply matrices of shape {theta.shape} to images of size {size}")
    columns = ops.unstack(ops.reshape(wide, (size[0], *[1] * rank, rank, rank + 1)), axis=-1)
    grid = columns[-1]
    for number, length in enumerate(size[:1:-1]):
        reach = 1 if align_corners and length > 1 else 1 - 1 / length
        steps = ops.linspace(-reach, reach, length, dtype=wide.dtype, device=device)
        grid = grid + ops.reshape(steps, (length, *[1] * (number + 1))) * columns[number]
    return cast(grid, theta.dtype)
