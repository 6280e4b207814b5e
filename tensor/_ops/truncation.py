"""Rules out the unlikely classes before a draw, as transformers' `TopKLogitsWarper` and `TopPLogitsWarper` do."""

from __future__ import annotations

import math
import operator

from tensor._core.tensor import Tensor
from tensor._ops.elementwise import exp, where
from tensor._ops.reductions import min, sum
from tensor._ops.scans import cumulative_sum
from tensor._ops.sorting import sort, topk


def truncated(logits: Tensor, axis: int, top_k: int | None, top_p: float | None) -> Tensor:
    """`logits`, whose greatest is 0, with `-inf` for all but the `top_k` greatest, and then for all but the `top_p`."""
    if top_k is not None and operator.index(top_k) < 0:
        raise ValueError(f"top_k cannot be negative, but got {top_k}")
    if top_p is not None and not 0 <= top_p <= 1:
        raise ValueError(f"top_p is from 0 to 1, but got {top_p}")
    ordered = None
    if top_k and top_k < logits.shape[axis]:
        ordered = topk(logits, top_k, axis=axis).values
        logits = where(logits < min(ordered, axis=axis, keepdims=True), -math.inf, logits)
    if top_p is None or top_p == 1:
        return logits
    return _nucleus(logits, sort(logits, axis=axis, descending=True) if ordered is None else ordered, axis, top_p)


def _nucleus(logits: Tensor, ordered: Tensor, axis: int, top_p: float) -> Tensor:
    """Keeps a class if those before it in `ordered` hold less than `top_p`. Among equals, the first comes first."""
    wanted, weights = sum(exp(logits), axis=axis, keepdims=True) * top_p, exp(ordered)
    is_kept = cumulative_sum(weights, axis=axis) - weights < wanted
    least = min(where(is_kept, ordered, 0), axis=axis, keepdims=True)
    above = sum(where(ordered > least, weights, 0), axis=axis, keepdims=True)
    ties_before = cumulative_sum(logits == least, axis=axis, dtype=logits.dtype) - 1
    is_late = (ties_before > 0) & (above + ties_before * exp(least) >= wanted)
    return where((logits < least) | ((logits == least) & is_late), -math.inf, logits)
