"""Tensors made of several others."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensor._core import fusion, orders, tape
from tensor._core.dtypes import common_dtype
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.mapping import cast, copy
from tensor._ops.shaping import expand_dims, reshape, sliced


@logged
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Joins tensors along an axis that they have, or flattened if it is None, in any memory order that they share."""
    device = require_tensors("concat", *arrays)
    parts = [reshape(x, -1) for x in arrays] if axis is None else list(arrays)
    along, dtype = normalize_axis_index(axis or 0, parts[0].ndim), common_dtype(x.dtype for x in parts)
    before, after = parts[0].shape[:along], parts[0].shape[along + 1 :]
    if any(x.ndim != parts[0].ndim or (x.shape[:along], x.shape[along + 1 :]) != (before, after) for x in parts):
        raise ValueError(f"cannot join the shapes {', '.join(str(x.shape) for x in parts)} along axis {axis}")
    edges = 0, *itertools.accumulate(x.shape[along] for x in parts)
    order, *others = {orders.order_of(x._value.descriptor) for x in parts if x.shape[along] > 1} or {()}
    out = Tensor(stored(orders.empty((*before, edges[-1], *after), dtype, device, () if others else order)))
    for place, x in zip(_split(out, None, along, edges), parts, strict=True):
        fusion.write(place._value, cast(x, dtype)._value)
    tape.record(out, parts, _split, along, edges)
    return out


def _split(x: Tensor, wanted: object, axis: int, edges: tuple[int, ...]) -> list[Tensor]:
    return [sliced(x, axis, start, stop) for start, stop in itertools.pairwise(edges)]


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    require_tensors("stack", *arrays)
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"stack takes tensors of one shape, not {', '.join(str(x.shape) for x in arrays)}")
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


def roll(x: Tensor, /, shift: int | tuple[int, ...], *, axis: int | tuple[int, ...] | None = None) -> Tensor:
    """A copy with the elements moved on along these axes, or in C order. Those that leave come in at the start."""
    require_tensors("roll", x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, axis=0), x.shape)
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    shifts = shift if isinstance(shift, Sequence) else (shift,) * len(axes)
    if len(shifts) != len(axes):
        raise ValueError(f"roll needs an axis for each shift, but got {axis} for {shift}")
    out = x
    for along, places in zip(axes, shifts, strict=True):
        if cut := -operator.index(places) % max(1, x.shape[along]):
            out = concat([sliced(out, along, cut, None), sliced(out, along, 0, cut)], axis=along)
    return copy(x) if out is x else out
