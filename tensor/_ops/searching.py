"""Where elements are, and where they would go."""

from __future__ import annotations

from typing import Any, Literal

import kernelpy as kp
from kernelpy import lib
from tensor._core.dtypes import index_dtype, promote, require_real
from tensor._core.modes import refuse_if_frozen
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.gather_kernels import unravelled
from tensor._ops.gathering import take
from tensor._ops.mapping import cast
from tensor._ops.shaping import reshape


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero, in C order. It reads their number back."""
    require_tensors("nonzero", x)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    return true_positions("nonzero", cast(x, kp.bool))


def true_positions(name: str, mask: Tensor) -> tuple[Tensor, ...]:
    refuse_if_frozen(f"{name}, whose result's size depends on the data", "keep the shape, and choose with T.where")
    dtype = index_dtype(mask.size)
    counts = lib.cumsum(mask._array(), dtype=dtype)
    found = int(counts[-1].numpy()) if mask.size else 0
    positions = [kp.empty(found, dtype, mask.device) for _ in mask.shape]
    _compact[mask.size](mask._array(), counts, *positions)
    return tuple([Tensor(stored(each)) for each in positions])


@kp.kernel
def _compact(mask: Any, counts: Any, *positions: Any) -> None:
    here = unravelled(kp.global_id(), mask.shape)
    if mask[here]:
        for out, position in zip(positions, here):  # noqa: B905
            out[counts[kp.global_id()] - 1] = position


@logged
def searchsorted(
    x1: Tensor, x2: Tensor, /, *, side: Literal["left", "right"] = "left", sorter: Tensor | None = None
) -> Tensor:
    """Where each of `x2` would go in the ascending `x1`, or `x1[sorter]`: before its equals, or after. NaN is last."""
    device = require_tensors("searchsorted", x1, x2)
    require_real("searchsorted", x1.dtype, x2.dtype)
    if x1.ndim != 1:
        raise ValueError(f"searchsorted looks in a tensor with one axis, not in one of shape {x1.shape}")
    if side not in ("left", "right"):
        raise ValueError(f"side is 'left' or 'right', not {side!r}")
    ordered = x1 if sorter is None else take(x1, sorter)
    if ordered.shape != x1.shape:
        raise ValueError(f"a sorter of shape {ordered.shape} cannot order a tensor of shape {x1.shape}")
    dtype, out = promote(x1.dtype, x2.dtype), kp.empty(x2.size, index_dtype(x1.size), device)
    _bisect[x2.size](out, cast(ordered, dtype)._array(), reshape(cast(x2, dtype), -1)._array(), side == "right")
    return Tensor(stored(out.reshape(x2.shape)))


@kp.kernel
def _bisect(out: Any, ordered: Any, sought: Any, goes_after: kp.Const) -> None:
    value, low, high = sought[kp.global_id()], 0, len(ordered)
    while low < high:
        middle = low + (high - low) // 2
        if not _precedes(value, ordered[middle]) if goes_after else _precedes(ordered[middle], value):
            low = middle + 1
        else:
            high = middle
    out[kp.global_id()] = low


def _precedes(a: Any, b: Any) -> Any:
    return a < b or (kp.isnan(b) and not kp.isnan(a))
