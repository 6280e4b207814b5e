"""Tensors made of several others."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from tensor._core import fusion, tape
from tensor._core.dtypes import common_dtype
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.creation import empty
from tensor._ops.mapping import cast
from tensor._ops.shaping import expand_dims, moveaxis, reshape


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Joins tensors along an axis that they have, or flattened if it is None."""
    device = require_tensors("concat", *arrays)
    parts = [reshape(x, -1) for x in arrays] if axis is None else list(arrays)
    along, dtype = normalize_axis_index(axis or 0, parts[0].ndim), common_dtype(x.dtype for x in parts)
    before, after = parts[0].shape[:along], parts[0].shape[along + 1 :]
    if any(x.ndim != parts[0].ndim or (x.shape[:along], x.shape[along + 1 :]) != (before, after) for x in parts):
        raise ValueError(f"cannot join the shapes {', '.join(str(x.shape) for x in parts)} along axis {axis}")
    edges = [0, *itertools.accumulate(x.shape[along] for x in parts)]
    keys = [(*[slice(None)] * along, slice(start, stop)) for start, stop in itertools.pairwise(edges)]
    out = empty((*before, edges[-1], *after), dtype=dtype, device=device)
    for key, x in zip(keys, parts, strict=True):
        fusion.write(out[key]._value, cast(x, dtype)._value)
    tape.record(out, parts, lambda grad, _: [grad[key] for key in keys])
    return out


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    require_tensors("stack", *arrays)
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"stack takes tensors of one shape, not {', '.join(str(x.shape) for x in arrays)}")
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along an axis."""
    require_tensors("unstack", x)
    return tuple(moveaxis(x, axis, 0))
