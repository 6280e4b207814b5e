"""Pooling along the last one, two or three axes of `(batch, channels, ...)`, or of one image without a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from tensor import _ops as ops
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import Shape
from tensor.nn._operands import require_floats
from tensor.nn._pool_kernels import Divisor
from tensor.nn._pool_ops import Axes, average, maximum
from tensor.nn._pool_windows import Adaptive, Sliding
from tensor.nn._windows import Sizes, Window, per_axis

P = ParamSpec("P")
R = TypeVar("R")
OutputSizes = int | Sequence[int | None] | None

_AXES = "length", "height, width", "depth, height, width"


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def pool(
        x: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The greatest of each window, or NaN if there is one. Among ties, the first gets the gradient.

        With `return_indices`, it also gives the position of each in its flattened image.
        """
        images = _batched(name, rank, x)
        axes, counts = _sliding(name, images, kernel_size, stride, padding, dilation, ceil_mode)
        return _like(x, maximum(images, axes, counts, return_indices))

    return _published(pool, name)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    def pool(
        x: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window. Padding counts as zeros, unless `count_include_pad` is false."""
        images = _batched(name, rank, x)
        if divisor_override == 0:
            raise ValueError(f"the divisor_override of {name} cannot be 0")
        axes, counts = _sliding(name, images, kernel_size, stride, padding, 1, ceil_mode)
        return _like(x, average(images, axes, counts, Divisor(bool(count_include_pad), divisor_override)))  # type: ignore[no-any-return]

    return _published(pool, name)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    def pool(x: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
        """The greatest of each of so many windows, which share the image evenly. A size of None keeps that axis."""
        images = _batched(name, rank, x)
        return _like(x, maximum(images, (Adaptive(),) * rank, _counts(images, output_size), return_indices))

    return _published(pool, name)


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    def pool(x: Tensor, output_size: OutputSizes) -> Tensor:
        """The mean of each of so many windows, which share the image evenly. A size of None keeps that axis."""
        images = _batched(name, rank, x)
        return _like(x, average(images, (Adaptive(),) * rank, _counts(images, output_size), Divisor()))  # type: ignore[no-any-return]

    return _published(pool, name)


def _published(pool: Callable[P, R], name: str) -> Callable[P, R]:
    pool.__name__ = pool.__qualname__ = name
    return logged(pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def _batched(name: str, rank: int, x: Tensor) -> Tensor:
    require_floats(name, x)
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"{name} takes (batch, channels, {_AXES[rank - 1]}), with or without the batch, not {x.shape}")
    if 0 in x.shape[-rank:]:
        raise ValueError(f"{name} cannot pool an image with no elements, in a tensor of shape {x.shape}")
    return x if x.ndim == rank + 2 else ops.expand_dims(x, 0)


def _like(x: Tensor, results: Any) -> Any:
    """Without a batch, if `x` has none."""
    if isinstance(results, tuple):
        return tuple([_like(x, result) for result in results])
    return results if results.ndim == x.ndim else ops.squeeze(results, 0)


def _sliding(
    name: str, x: Tensor, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Axes, Shape]:
    """The windows along each axis, and how many there are."""
    rank, lengths = x.ndim - 2, x.shape[2:]
    sizes = per_axis("kernel_size", size, rank)
    strides = sizes if stride is None else per_axis("stride", stride, rank)
    window = Window(sizes, strides, per_axis("padding", padding, rank, least=0), per_axis("dilation", dilation, rank))
    if any(2 * margin > length for margin, length in zip(window.padding, sizes, strict=True)):
        raise ValueError(f"{name} can pad by at most half its window, but got {padding} for a window of {size}")
    counts = window.counts(name, lengths, ceil_mode)
    axes = [
        Sliding(taps, step, margin, gap, overhangs=margin > 0 or (count - 1) * step + (taps - 1) * gap >= length)
        for length, count, taps, step, margin, gap in zip(lengths, counts, *window, strict=True)
    ]
    return tuple(axes), counts


def _counts(x: Tensor, given: OutputSizes) -> Shape:
    lengths = x.shape[2:]
    sizes = given if isinstance(given, Sequence) else (given,) * len(lengths)
    if len(sizes) != len(lengths):
        raise ValueError(f"output_size is one integer, or one for each of {len(lengths)} axes, but got {given}")
    return per_axis(
        "output_size", [n if size is None else size for n, size in zip(lengths, sizes, strict=True)], len(lengths)
    )
