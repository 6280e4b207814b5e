"""NumPy's transforms, each of which is a series of those along one axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

import kernelpy as kp
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.fourier import plans, tables
from kernelpy.lib.operands import DeviceOption, Place, Shape, contiguous_strides, dtype_of

Integers = Sequence[int] | None
Norm = str | None

_NORMS = {
    None: 0,
    "backward": 0,
    "ortho": 0.5,
    "forward": 1,
}  # the power of `n` that divides a forward transform


class _Kind(NamedTuple):
    is_inverse: bool = False
    reads_half: bool = False  # along the last of the axes
    writes_half: bool = False


def _define(name: str, kind: _Kind, gives: str) -> tuple[Any, Any]:
    def along_one(
        x: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, device: DeviceOption = None
    ) -> Any:
        if n is not None:
            _require_points(operator.index(n), axis)
        return along_several(x, None if n is None else (n,), (axis,), norm, device=device)

    def along_several(
        x: Any, s: Integers = None, axes: Integers = None, norm: Norm = None, *, device: DeviceOption = None
    ) -> Any:
        place = Place.of(device, x)
        x = place.to_device(x)
        s, axes = (None if each is None else tuple(map(operator.index, each)) for each in (s, axes))
        call = _call(kind, x.shape, x.strides, dtype_of(x), s, axes, norm, place)
        x = x.transpose(call.order)
        flat = (contiguous_copy(place, x) if call.needs_copy else x).reshape(x.size)
        return place.to_caller(plans.run(place, flat, call.launches).reshape(call.shape).transpose(call.restoring))

    along_one.__name__ = along_one.__qualname__ = name
    along_one.__doc__ = f"{gives}, along an axis that is padded with zeros or cut to suit the length `n`."
    along_several.__name__ = along_several.__qualname__ = f"{name}n"
    along_several.__doc__ = f"`{name}` along the last of `axes`, and a complex transform along the others."
    return along_one, along_several


fft, fftn = _define("fft", _Kind(), "The discrete Fourier transform")
ifft, ifftn = _define("ifft", _Kind(is_inverse=True), "The inverse of `fft`")
rfft, rfftn = _define("rfft", _Kind(writes_half=True), "The first `n // 2 + 1` elements of `fft` of real numbers")
irfft, irfftn = _define("irfft", _Kind(is_inverse=True, reads_half=True), "The inverse of `rfft`")
hfft, hfftn = _define("hfft", _Kind(reads_half=True), "The real `fft` of a Hermitian sequence, from its first half")
ihfft, ihfftn = _define("ihfft", _Kind(is_inverse=True, writes_half=True), "The inverse of `hfft`")


class _Call(NamedTuple):
    order: Shape  # of the axes, from the outermost in memory
    needs_copy: bool
    launches: tuple[plans.Launch, ...]
    shape: Shape  # of the result, in that order
    restoring: Shape


@lru_cache(tables.RECENT)  # since each keeps its tables alive
def _call(
    kind: _Kind,
    shape: Shape,
    strides: Shape,
    dtype: kp.DType,
    s: Shape | None,
    axes: Shape | None,
    norm: Norm,
    place: Place,
) -> _Call:
    if norm not in _NORMS:
        raise ValueError(f'norm is "backward", "ortho" or "forward", not {norm!r}')
    if kind.writes_half and dtype.is_complex:
        raise TypeError(f"this transform takes real numbers, not {dtype}; use the full one, or take the real part")
    lengths = _lengths(kind, shape, s, axes)
    power = 1 - _NORMS[norm] if kind.is_inverse else _NORMS[norm]
    scale = math.prod(lengths.values()) ** -power
    order, needs_copy = _memory_order(shape, strides, dtype.itemsize)
    current = [shape[axis] for axis in order]
    launches: list[plans.Launch] = []
    dtype = kp.c128 if dtype.real is kp.f64 else kp.c64
    if not lengths:  # a transform of length 1 is a copy
        launches += plans.plan(plans.Transform(1, 1, math.prod(shape), 1, dtype), place)
    # A real transform is the one that takes or gives the real numbers.
    for number, axis in enumerate(lengths if kind.reads_half else reversed(lengths)):
        at, is_halved = order.index(axis), axis == list(lengths)[-1]
        transform = plans.Transform(
            *(math.prod(current[:at]), current[at], math.prod(current[at + 1 :]), lengths[axis], dtype),
            is_inverse=kind.is_inverse,
            reads_half=is_halved and kind.reads_half,
            writes_half=is_halved and kind.writes_half,
            scale=1 if number else scale,
        )
        launches += plans.plan(transform, place)
        current[at] = transform.outputs
    return _Call(order, needs_copy, tuple(launches), tuple(current), tuple(map(order.index, range(len(order)))))


def _lengths(kind: _Kind, shape: Shape, s: Shape | None, axes: Shape | None) -> dict[int, int]:
    """Of the transform along each axis."""
    if axes is None:
        axes = tuple(range(-len(shape if s is None else s), 0))
    axes = normalize_axis_tuple(axes, len(shape))
    if not axes and (kind.reads_half or kind.writes_half):
        raise ValueError("a real transform needs at least one axis")
    if s is None:
        s = tuple(2 * (shape[axis] - 1) if kind.reads_half and axis == axes[-1] else -1 for axis in axes)
    if len(s) != len(axes):
        raise ValueError(f"a transform needs a length for each axis, but got {s} for the axes {axes}")
    return {axis: _require_points(shape[axis] if n == -1 else n, axis) for axis, n in zip(axes, s, strict=True)}


def _require_points(n: int, axis: int) -> int:
    if n < 1:
        raise ValueError(f"a transform needs at least 1 point, but that along axis {axis} would have {n}")
    return n


def _memory_order(shape: Shape, strides: Shape, itemsize: int) -> tuple[Shape, bool]:
    """The axes from the outermost in memory, and whether the elements have gaps or repeats in that order."""
    long = sorted((axis for axis, n in enumerate(shape) if n > 1), key=lambda axis: -abs(strides[axis] or math.inf))
    dense = contiguous_strides(tuple(shape[axis] for axis in long), itemsize)
    placed = iter(long)
    order = tuple(next(placed) if n > 1 else axis for axis, n in enumerate(shape))
    return order, 0 not in shape and dense != tuple(strides[axis] for axis in long)
