"""Padding. Its gradient has a thread for each element of the input, so it needs no atomics and repeats exactly."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import scalar, working_dtype
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape
from tensor._ops.gather_kernels import position_in, unsigned
from tensor.nn._module import Module
from tensor.nn._separable import Sum, launch, nested_sum, replaced

_MODES = "constant", "reflect", "replicate", "circular"
_MAX_COPYING_AXES = 3


def pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` has the widths before and after the last axis, then the one before it, and so on. A negative one crops.

    The new elements are `value` or 0, or with the modes "reflect", "replicate" and "circular", copies of others.
    """
    require_tensors("pad", x)
    widths = tuple(map(operator.index, pad))
    if mode not in _MODES:
        raise ValueError(f"the mode of pad is one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ValueError(f"pad takes two widths for each of the last axes, but got {widths} for shape {x.shape}")
    if mode != "constant" and (value or len(widths) > 2 * _MAX_COPYING_AXES):
        raise ValueError(f"pad takes no value and at most {_MAX_COPYING_AXES} axes in the mode {mode!r}")
    befores, afters = widths[-2::-2], widths[::-2]
    first = x.ndim - len(befores)
    sides = list(zip(befores, x.shape[first:], afters, strict=True))
    for axis, (before, length, after) in enumerate(sides, first):
        if not _can_pad(mode, before, length, after):
            raise ValueError(f"cannot pad axis {axis} of shape {x.shape} by {before} and {after} in the mode {mode!r}")
    if mode == "circular" and min(widths, default=0) < 0:  # it wraps what is left after cropping
        x = x[..., *(slice(max(0, -before), length + min(0, after)) for before, length, after in sides)]
        befores = tuple(max(0, before) for before in befores)
    return _padded(x, mode, befores, (*x.shape[:first], *map(sum, sides)), value or 0)


class _Pad2d(Module):
    _mode: ClassVar[str]

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4

    def forward(self, x: Tensor) -> Tensor:
        return pad(x, self.padding, self._mode)


class ZeroPad2d(_Pad2d):
    """`pad` with zeros, by one width or by `(left, right, top, bottom)`."""

    _mode = "constant"


class ReflectionPad2d(_Pad2d):
    """As `ZeroPad2d`, with the image mirrored about its outermost pixels."""

    _mode = "reflect"


class ReplicationPad2d(_Pad2d):
    """As `ZeroPad2d`, with the outermost pixels repeated."""

    _mode = "replicate"


def _can_pad(mode: str, before: int, length: int, after: int) -> bool:
    kept = length + min(0, before) + min(0, after)
    if mode == "constant":
        return kept >= 0
    if mode == "circular":
        return max(0, before, after) <= kept
    return length > 0 and before + length + after > 0 and (mode == "replicate" or max(before, after) < length)


@logged
def _padded(x: Tensor, mode: str, befores: Shape, shape: Shape, value: float = 0) -> Tensor:
    axes = tuple(range(x.ndim - len(befores), x.ndim))
    out = launch(_pad, x, shape, axes, mode, scalar(value, x.dtype), *befores)
    return tape.derive(out, (x, _unpadded, mode, befores, x.shape))


def _unpadded(grad: Tensor, mode: str, befores: Shape, shape: Shape) -> Tensor:
    if mode == "constant":
        return _padded(grad, mode, tuple(-before for before in befores), shape)
    axes = tuple(range(grad.ndim - len(befores), grad.ndim))
    out = launch(_add_copies, grad, shape, axes, mode, *befores)
    return tape.derive(out, (grad, _padded, mode, befores, grad.shape))


@kp.kernel
def _pad(x: Any, out: Any, axes: kp.Const, mode: kp.Const, value: Any, *befores: Any) -> None:
    here = position_in(out.shape)
    indices = [unsigned(_source(mode, here[axis] - befores[at], x.shape[axis])) for at, axis in enumerate(axes)]
    is_inside = mode != "constant" or all(indices[at] < unsigned(x.shape[axis]) for at, axis in enumerate(axes))
    out[here] = x[replaced(here, axes, indices)] if is_inside else value


def _source(mode: str, index: Any, length: Any) -> Any:
    last = length - 1
    if mode == "reflect":
        return last - abs(last - abs(index))
    if mode == "replicate":
        return min(max(index, 0), last)
    if mode == "circular":
        return index + (length if index < 0 else -length if index > last else 0)
    return index


@kp.kernel
def _add_copies(padded: Any, out: Any, axes: kp.Const, mode: kp.Const, *befores: Any) -> None:
    here, dtype = position_in(out.shape), working_dtype(out.dtype)
    sums = [
        _over_copies(mode, here[axis], befores[at], out.shape[axis] - 1, padded.shape[axis], dtype)
        for at, axis in enumerate(axes)
    ]
    out[here] = nested_sum(padded, here, axes, sums, dtype)


def _over_copies(mode: str, index: Any, before: Any, last: Any, padded_length: Any, dtype: kp.DType) -> Sum:
    def summed(term: Callable[[Any], Any]) -> Any:
        total = dtype(0)
        for copy, exists in _copies(mode, index, last):
            if exists & (unsigned(copy + before) < unsigned(padded_length)):
                total += term(unsigned(copy + before))
        if mode == "replicate" and ((index == 0) | (index == last)):
            start = 0 if index == 0 else max(0, before + index)
            for place in range(start, padded_length if index == last else min(before + 1, padded_length)):
                if place != before + index:
                    total += term(unsigned(place))
        return total

    return summed


def _copies(mode: str, index: Any, last: Any) -> Any:
    """The positions, on the axis extended both ways, of an element and its copies; and whether each exists."""
    if mode == "reflect":
        return (index, True), (-index, index > 0), (2 * last - index, index < last)
    if mode == "circular":
        return (index, True), (index - last - 1, True), (index + last + 1, True)
    return ((index, True),)
