"""Attention from tensor ops on the whole matrix of scores, for its weights and for its second derivatives."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import lib
from tensor import _ops as ops
from tensor._core.tensor import Tensor
from tensor._core.values import stored
from tensor._ops.mapping import cast
from tensor.nn._activations import softmax
from tensor.nn._operands import widened

Window = tuple[int | None, int | None]


class Settings(NamedTuple):
    """The options of `attention` that are not tensors."""

    causal: bool
    scale: float | None
    window: Window | None
    dropout: float = 0.0
    score: Callable[..., Any] | None = None


def attention_weights(
    q: Tensor, k: Tensor, settings: Settings, mask: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The probabilities before dropout, with 16-bit floats as f32. `k` comes from `per_query_head`.

    A query that sees no key has a row of zeros. If there can be such rows, it also gives a mask of them.
    """
    scores = widened(q) @ widened(k).mT * _scale(q, settings)
    hidden = _out_of_reach(scores, settings, lengths)
    if mask is not None and mask.dtype is kp.bool:
        hidden.append(~mask)
    elif mask is not None:
        scores = scores + cast(mask, scores.dtype)
        hidden.append(mask == -math.inf)
    if not hidden:
        return softmax(scores), None
    is_hidden = functools.reduce(operator.or_, hidden)
    scores, (queries, keys) = ops.where(is_hidden, -math.inf, scores), scores.shape[-2:]
    if mask is None and lengths is None and queries <= keys:  # each query sees its own key
        return softmax(scores), None
    sees_nothing = ops.all(ops.broadcast_to(is_hidden, (*is_hidden.shape[:-1], keys)), axis=-1, keepdims=True)
    return ops.where(sees_nothing, 0, softmax(ops.where(sees_nothing, 0, scores))), sees_nothing


def per_query_head(x: Tensor, batch: Sequence[int], lengths: Tensor | None) -> Tensor:
    """Keys or values with grouped heads repeated, and with zeros past the lengths, where there may be NaN."""
    if is_grouped(x, batch):
        *outer, heads, keys, dim = x.shape
        x = ops.broadcast_to(x[..., None, :, :], (*outer, heads, batch[-1] // heads, keys, dim))
        x = ops.reshape(x, (*outer, batch[-1], keys, dim))
    if lengths is None:
        return x
    return ops.where(ops.arange(x.shape[-2], device=x.device)[:, None] < _counts(lengths, len(batch) + 2), x, 0)


def taped_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    settings: Settings,
    mask: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of `q`, `k`, `v` and the mask, with the whole batch."""
    batch, grad = grad.shape[:-2], widened(grad)
    q = ops.broadcast_to(widened(q), (*batch, *q.shape[-2:]))
    keys, values = (per_query_head(widened(x), batch, lengths) for x in (k, v))
    weights, sees_nothing = attention_weights(q, keys, settings, mask, lengths)

    def if_seeing(x: Tensor) -> Tensor:
        return x if sees_nothing is None else ops.where(sees_nothing, 0, x)

    q, grad = if_seeing(q), if_seeing(grad)
    kept, of_weights = weights, if_seeing(grad @ values.mT)
    if seed is not None:
        is_kept = Tensor(stored(lib.attention_dropout_mask(weights.shape, settings.dropout, seed._array())))
        gain = 1 / (1 - settings.dropout) if settings.dropout < 1 else 0
        kept, of_weights = (ops.where(is_kept, x * gain, 0) for x in (weights, of_weights))
    of_scores = weights * (of_weights - ops.sum(weights * of_weights, axis=-1, keepdims=True))
    of_products = of_scores * _scale(q, settings)
    return if_seeing(of_products @ keys), _by_group(of_products.mT @ q, k), _by_group(kept.mT @ grad, v), of_scores


def _scale(q: Tensor, settings: Settings) -> float:
    return float(q.shape[-1] ** -0.5 if settings.scale is None else settings.scale)


def _out_of_reach(scores: Tensor, settings: Settings, lengths: Tensor | None) -> list[Tensor]:
    """Masks of the scores that their positions hide. The last query lines up with the last key that counts."""
    before, after = (None if side == -1 else side for side in settings.window or (None, None))
    after = 0 if settings.causal else after
    if before is None and after is None and lengths is None:
        return []
    queries, keys = scores.shape[-2:]
    key, query = ops.arange(keys, device=scores.device), ops.arange(queries, device=scores.device)[:, None]
    count = keys if lengths is None else _counts(lengths, scores.ndim)
    own = query + (count - queries)
    hidden = [] if lengths is None else [key >= count]
    if before is not None:
        hidden.append(key < own - min(before, keys))
    if after is not None:
        hidden.append(key > own + min(after, queries))
    return hidden


def _counts(lengths: Tensor, rank: int) -> Tensor:
    return ops.reshape(cast(lengths, kp.i32), lengths.shape + (1,) * (rank - lengths.ndim))


def is_grouped(x: Tensor, batch: Sequence[int]) -> bool:
    return x.ndim > 2 and 1 < x.shape[-3] < batch[-1]


def _by_group(gradient: Tensor, x: Tensor) -> Tensor:
    """Adds up the gradients of the copies of each head of `x`."""
    if not is_grouped(x, gradient.shape[:-2]):
        return gradient
    *outer, heads, keys, dim = gradient.shape
    return ops.sum(ops.reshape(gradient, (*outer, x.shape[-3], heads // x.shape[-3], keys, dim)), axis=-3)
