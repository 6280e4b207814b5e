"""Functions of the directions of vectors."""

from __future__ import annotations

import math

from tensor import _ops as ops
from tensor._core.dtypes import promote
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import autocast_f32
from tensor._ops.mapping import cast
from tensor._ops.reductions import Axes
from tensor.nn._operands import require_floats, widened


@autocast_f32
def normalize(x: Tensor, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    """`x` over its `p`-norm along `axis`, or over `eps` where that is greater."""
    require_floats("normalize", x)
    if not p > 0:
        raise ValueError(f"normalize needs p > 0, but got {p}")
    wide = widened(x)
    if p == math.inf:
        norm = ops.max(abs(wide), axis=axis, keepdims=True)
    elif p == 2:
        norm = ops.sqrt(ops.sum(ops.square(wide), axis=axis, keepdims=True))
    else:
        norm = ops.sum(abs(wide) ** p, axis=axis, keepdims=True) ** (1 / p)
    return cast(wide / ops.clip(norm, eps), x.dtype)


@autocast_f32
def cosine_similarity(x1: Tensor, x2: Tensor, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `axis`. The operands broadcast."""
    require_floats("cosine_similarity", x1, x2)
    a, b = (normalize(widened(x), 2, axis, eps) for x in ops.broadcast_arrays(x1, x2))
    return cast(ops.sum(a * b, axis=axis), promote(x1.dtype, x2.dtype))
