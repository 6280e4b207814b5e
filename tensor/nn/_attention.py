"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import kernelpy as kp
import tensor as T
from kernelpy import lib
from tensor._core import tape
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.mapping import cast
from tensor.nn._activations import softmax
from tensor.nn._operands import widened


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """`softmax(q @ k.mT / sqrt(dim)) @ v` for `(..., length, dim)`, in memory that is linear in the length.

    The causal mask lets the last query see the last key.
    """
    require_tensors("attention", q, k, v)
    out = Tensor(stored(lib.attention(q._array(), k._array(), v._array(), causal)))
    tape.record(out, (q, k, v), _backward, q, k, v, out, causal)
    return out


def attention_weights(q: Tensor, k: Tensor, causal: bool, biases: Sequence[Tensor] = ()) -> Tensor:
    """The whole matrix of probabilities, with halves as f32. `biases` are added to the scores."""
    scores = widened(q) @ widened(k).mT * q.shape[-1] ** -0.5
    for bias in biases:
        scores = scores + cast(bias, scores.dtype)
    if causal:
        queries, keys = scores.shape[-2:]
        is_seen = T.tril(T.ones((queries, keys), dtype=kp.bool, device=q.device), k=keys - queries)
        scores = T.where(is_seen, scores, -math.inf)
    return softmax(scores)


def _backward(
    grad: Tensor, _: object, q: Tensor, k: Tensor, v: Tensor, out: Tensor, causal: bool
) -> Sequence[Tensor | None]:
    if not T.is_grad_enabled():
        arrays = q._array(), k._array(), v._array(), out._array(), grad._array()
        return [Tensor(stored(array)) for array in lib.attention_gradients(*arrays, causal)]
    blind = max(q.shape[-2] - k.shape[-2], 0) if causal else 0  # queries that see no key, and have no gradient
    seeing, grad = widened(q[..., blind:, :]), widened(grad[..., blind:, :])
    weights = attention_weights(seeing, k, causal)
    of_weights = grad @ widened(v).mT
    of_scores = weights * (of_weights - T.sum(weights * of_weights, axis=-1, keepdims=True)) * q.shape[-1] ** -0.5
    of_q = of_scores @ widened(k)
    if blind:
        of_blind = T.zeros((*of_q.shape[:-2], blind, q.shape[-1]), dtype=of_q.dtype, device=q.device)
        of_q = T.concat([of_blind, of_q], axis=-2)
    return of_q, of_scores.mT @ seeing, weights.mT @ grad
