"""Copies in which elements repeat."""

from __future__ import annotations

import itertools
import operator

from numpy.lib.array_utils import normalize_axis_index

import kernelpy as kp
from tensor._core.layouts import as_shape
from tensor._core.modes import refuse_if_frozen
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape
from tensor._ops.elementwise import where
from tensor._ops.gathering import take
from tensor._ops.mapping import cast, copy
from tensor._ops.ranges import arange
from tensor._ops.scans import cumulative_sum
from tensor._ops.searching import searchsorted
from tensor._ops.shaping import broadcast_to, reshape


def tile(x: Tensor, repetitions: tuple[int, ...], /) -> Tensor:
    """The whole tensor, so many times along each of the last axes."""
    require_tensors("tile", x)
    times = as_shape(repetitions)
    times, lengths = (1,) * (x.ndim - len(times)) + times, (1,) * (len(times) - x.ndim) + x.shape
    tiles = copy(reshape(x, _interleaved((1,) * len(times), lengths)), shape=_interleaved(times, lengths))
    return reshape(tiles, tuple(map(operator.mul, times, lengths)))


def _interleaved(outer: Shape, inner: Shape) -> Shape:
    return tuple(itertools.chain(*zip(outer, inner, strict=True)))


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each element along an axis, or of the flattened tensor, so many times. The sum of a tensor is read back."""
    require_tensors("repeat", x)
    x = reshape(x, -1) if axis is None else x
    along = normalize_axis_index(axis or 0, x.ndim)
    before, length, after = x.shape[:along], x.shape[along], x.shape[along + 1 :]
    if isinstance(repeats, Tensor):
        require_tensors("repeat", x, repeats)
        return take(x, _sources(repeats, length), axis=along)
    if (times := operator.index(repeats)) < 0:
        raise ValueError(f"an element cannot be repeated {times} times")
    repeated = copy(reshape(x, (*before, length, 1, *after)), shape=(*before, length, times, *after))
    return reshape(repeated, (*before, length * times, *after))


def _sources(repeats: Tensor, length: int) -> Tensor:
    """The position that each element of the result comes from."""
    refuse_if_frozen("repeat by a tensor, whose result's size depends on the data", "repeat by a number, or use take")
    if not repeats.dtype.is_integer:
        raise TypeError(f"repeat takes integers as counts, not {repeats.dtype}")
    if repeats.shape not in ((), (1,), (length,)):
        raise ValueError(f"repeat needs one count or {length}, not a tensor of shape {repeats.shape}")
    counts = broadcast_to(cast(repeats, kp.i64 if repeats.dtype.bits == 64 else kp.i32), (length,))
    ends = cumulative_sum(counts, dtype=counts.dtype)
    total = int(where(((counts < 0) | (ends < 0)).any(), -1, ends[-1])) if length else 0
    if total < 0:
        raise ValueError(f"the counts of repeat cannot be negative, and their sum must fit {counts.dtype}")
    return searchsorted(ends, arange(total, dtype=ends.dtype, device=ends.device), side="right")
