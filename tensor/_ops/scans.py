"""Running sums and products, and differences."""

from __future__ import annotations

import operator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from kernelpy import lib
from tensor._core import tape
from tensor._core.dtypes import working_dtype
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.autocasting import autocast_f32
from tensor._ops.creation import full
from tensor._ops.elementwise import chain
from tensor._ops.joining import concat
from tensor._ops.mapping import cast, conjugated, copy
from tensor._ops.reductions import accumulating
from tensor._ops.shaping import flip, sliced


@autocast_f32
@logged
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The sum of each prefix along an axis, with the dtype of `sum`; from the empty one, with `include_initial`."""
    along = _axis_of("cumulative_sum", x, axis)
    x, options = accumulating(x, dtype)
    out = tape.derive(Tensor(stored(lib.cumsum(x._array(), along, **options))), (x, _gradient_of_sums, along))
    return _preceded(out, 0, along) if include_initial else out


@autocast_f32
@logged
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The product of each prefix along an axis, as in `cumulative_sum`."""
    along = _axis_of("cumulative_prod", x, axis)
    x, options = accumulating(x, dtype)
    out = tape.derive(Tensor(stored(lib.cumprod(x._array(), along, **options))), (x, _gradient_of_products, x, along))
    return _preceded(out, 1, along) if include_initial else out


def _axis_of(name: str, x: Tensor, axis: int | None) -> int:
    require_tensors(name, x)
    if axis is None and x.ndim != 1:
        raise ValueError(f"{name} needs an axis for a tensor of shape {x.shape}")
    return normalize_axis_index(axis or 0, x.ndim)


def _preceded(x: Tensor, first: int, axis: int) -> Tensor:
    shape = *x.shape[:axis], 1, *x.shape[axis + 1 :]
    return concat([full(shape, first, dtype=x.dtype, device=x.device), x], axis=axis)


def _gradient_of_sums(grad: Tensor, axis: int) -> Tensor:
    return flip(cumulative_sum(flip(grad, axis=axis), axis=axis), axis=axis)


def _gradient_of_products(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    """The product before each element, times `after[i] = grad[i] + x[i + 1] * after[i + 1]`.

    The recurrence is solved by doubling. Nothing is divided, so zeros and underflow need no care.
    """
    after, x = (cast(each, working_dtype(x.dtype)) for each in (grad, conjugated(x)))
    factors, distance = sliced(x, axis, 1, None), 1
    while distance < x.shape[axis]:
        combined = sliced(after, axis, 0, -distance) + chain(sliced(after, axis, distance, None), factors)
        after = concat([combined, sliced(after, axis, -distance, None)], axis=axis)
        factors, distance = sliced(factors, axis, 0, -distance) * sliced(factors, axis, distance, None), 2 * distance
    return chain(after, sliced(cumulative_prod(x, axis=axis, include_initial=True), axis, 0, -1))


def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element less the one before it along an axis, `n` times over, after joining the ends on."""
    parts = [each for each in (prepend, x, append) if each is not None]
    require_tensors("diff", x, *parts)
    if operator.index(n) < 0:
        raise ValueError(f"diff cannot be taken {n} times")
    along = normalize_axis_index(axis, x.ndim)
    out = concat(parts, axis=along) if len(parts) > 1 else x
    for _ in range(min(n, out.shape[along])):
        out = sliced(out, along, 1, None) - sliced(out, along, 0, -1)
    return copy(x) if out is x else out
