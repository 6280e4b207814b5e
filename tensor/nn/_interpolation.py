"""Resizing. Each axis has a table of weights, and the gradient is the same kernel with the tables transposed."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import working_dtype
from tensor._core.modes import unrecorded
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape
from tensor._ops.autocasting import autocast_f32
from tensor._ops.complex_numbers import complex, imag, real
from tensor._ops.gather_kernels import position_in, unsigned
from tensor.nn._filters import Resizing, taps_of
from tensor.nn._module import Module
from tensor.nn._operands import require_floats
from tensor.nn._separable import Sum, launch, nested_sum, replaced

# The filter of each mode, and how many axes it may resize.
_MODES = {
    "nearest": ("nearest", (1, 2, 3)),
    "nearest-exact": ("nearest-exact", (1, 2, 3)),
    "area": ("area", (1, 2, 3)),
    "linear": ("linear", (1,)),
    "bilinear": ("linear", (2,)),
    "trilinear": ("linear", (3,)),
    "bicubic": ("cubic", (2,)),
}
_FIRST, _COUNT, _WEIGHTS = range(3)  # the rows of a table
_MAX_CACHED_LENGTH = 1 << 16
_MAX_UNROLLED = 16  # terms of one output


@autocast_f32
def interpolate(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the one to three axes after the batch and the channels, to `size` or by `scale_factor`."""
    _check(x, mode, align_corners, antialias)
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("interpolate takes either size, or scale_factor with or without recompute_scale_factor")
    lengths = x.shape[2:]
    if scale_factor is None:
        sizes = tuple(map(operator.index, _for_each_axis("size", size, x.shape)))
    else:
        factors = tuple(map(float, _for_each_axis("scale_factor", scale_factor, x.shape)))
        sizes = tuple(math.floor(length * factor) for length, factor in zip(lengths, factors, strict=True))
    if min(*lengths, *sizes) < 1:
        raise ValueError(f"interpolate cannot resize {lengths} to {sizes}, since each length must be at least 1")
    if align_corners:
        steps = [(old - 1) / (new - 1) if new > 1 else 0.0 for old, new in zip(lengths, sizes, strict=True)]
    elif scale_factor is None or recompute_scale_factor:
        steps = [old / new for old, new in zip(lengths, sizes, strict=True)]
    else:
        steps = [1 / factor for factor in factors]
    if "linear" in mode or antialias:  # PyTorch then skips an axis whose length stays
        steps = [1.0 if old == new else step for old, new, step in zip(lengths, sizes, steps, strict=True)]
    options = bool(align_corners), bool(antialias)
    axes = tuple(Resizing(_MODES[mode][0], *each, *options) for each in zip(lengths, sizes, steps, strict=True))
    return _resized(x, axes, False)


class Upsample(Module):
    """`interpolate`, with these options."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Tensor) -> Tensor:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor)


def _check(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in _MODES:
        raise ValueError(f"the mode of interpolate is one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    filter, ranks = _MODES[mode]
    (require_tensors if filter.startswith("nearest") else require_floats)("interpolate", x)
    if x.ndim - 2 not in ranks:
        wanted = " or ".join(str(rank + 2) for rank in ranks)
        raise ValueError(f"the mode {mode!r} takes {wanted} axes, with the batch and the channels, but got {x.shape}")
    if align_corners is not None and filter not in ("linear", "cubic"):
        raise ValueError(f"the mode {mode!r} takes no align_corners")
    if antialias and filter not in ("linear", "cubic"):
        raise ValueError(f"the mode {mode!r} takes no antialias")


def _for_each_axis(role: str, given: Any, shape: Shape) -> Sequence[Any]:
    each = given if isinstance(given, Sequence) else (given,) * (len(shape) - 2)
    if len(each) != len(shape) - 2:
        raise ValueError(f"{role} is one number, or one for each axis after the channels, but got {given} for {shape}")
    return each


@logged
def _resized(x: Tensor, axes: tuple[Resizing, ...], is_transposed: bool) -> Tensor:
    if x.dtype.is_complex:
        return complex(*(_resized(part(x), axes, is_transposed) for part in (real, imag)))
    dtype = working_dtype(x.dtype) if x.dtype.is_float else kp.f32
    tables = [
        (_cached_table if max(axis.inputs, axis.outputs) <= _MAX_CACHED_LENGTH else _table)(
            axis, is_transposed, dtype, x.device
        )
        for axis in axes
    ]
    shape, along = (*x.shape[:2], *(table.shape[1] for table in tables)), tuple(range(2, x.ndim))
    if axes[0].filter.startswith("nearest") and not is_transposed:
        out = launch(_pick, x, shape, along, *tables)
    else:
        widths = tuple(len(table) - _WEIGHTS for table in tables)
        out = launch(_add_windows, x, shape, along, widths if math.prod(widths) <= _MAX_UNROLLED else None, *tables)
    return tape.derive(out, (x, _resized, axes, not is_transposed))


def _table(axis: Resizing, is_transposed: bool, dtype: kp.DType, device: kp.Device) -> kp.Array:
    """A column for each output. The weights are held as integers, so an axis takes only one of a kernel's arrays."""
    taps, word = taps_of(axis), dtype.signed.dtype
    firsts, counts, weights = taps.transposed().windows(axis.inputs) if is_transposed else taps.windows(axis.outputs)
    with unrecorded():
        return kp.asarray(
            np.vstack([firsts, counts, weights.astype(dtype.dtype).view(word)], dtype=word), device=device
        )


_cached_table = lru_cache(256)(_table)


@kp.kernel
def _pick(x: Any, out: Any, axes: kp.Const, *tables: Any) -> None:
    here = position_in(out.shape)
    out[here] = x[replaced(here, axes, [unsigned(tables[at][_FIRST, here[axis]]) for at, axis in enumerate(axes)])]


@kp.kernel(checked=False)  # the tables are made for these shapes
def _add_windows(x: Any, out: Any, axes: kp.Const, widths: kp.Const, *tables: Any) -> None:
    here, dtype = position_in(out.shape), working_dtype(out.dtype)
    sums = [_over_window(tables[at], here[axis], widths and widths[at], dtype) for at, axis in enumerate(axes)]
    out[here] = nested_sum(x, here, axes, sums, dtype)


def _over_window(table: Any, column: Any, width: int | None, dtype: kp.DType) -> Sum:
    """Given the greatest `width`, it has no loop. The taps beyond a window are left out, since they might be NaN."""
    first, count, weights = unsigned(table[_FIRST, column]), unsigned(table[_COUNT, column]), table[_WEIGHTS:, column]

    def summed(term: Callable[[Any], Any]) -> Any:
        total = dtype(0)
        for tap in range(count) if width is None else kp.unroll(range(width)):
            is_used = width is None or tap < count
            product = kp.bitcast(weights[tap], dtype) * term(first + kp.where(is_used, first.dtype(tap), 0))
            total += kp.where(is_used, product, 0)
        return total

    return summed
