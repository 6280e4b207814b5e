"""Sums of numbers that are held as their logarithms."""

from __future__ import annotations

from tensor._core.dtypes import DEFAULT_FLOAT, working_dtype
from tensor._core.modes import no_grad
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import autocast_f32
from tensor._ops.complex_numbers import real
from tensor._ops.elementwise import exp, isfinite, log, where
from tensor._ops.mapping import cast
from tensor._ops.reductions import Axes, axes_of, max, sum
from tensor._ops.shaping import reshape


@autocast_f32
def logsumexp(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow. It is `-inf` for no elements."""
    axes, dtype = axes_of("logsumexp", x, axis), x.dtype if x.dtype.is_inexact else DEFAULT_FLOAT
    x = cast(x, working_dtype(dtype))
    if not x.size:
        return cast(log(sum(x, axis=axes, keepdims=keepdims)), dtype)
    with no_grad():  # the result does not depend on the shift
        greatest = max(real(x) if dtype.is_complex else x, axis=axes, keepdims=True)
        shift = where(isfinite(greatest), greatest, 0)
    total = sum(exp(x - shift), axis=axes, keepdims=keepdims)
    return cast(log(total) + reshape(shift, total.shape), dtype)
