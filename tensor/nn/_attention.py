"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import kernelpy as kp
from kernelpy import lib
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.modes import is_grad_enabled
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.mapping import cast
from tensor.nn._activations import softmax
from tensor.nn._operands import widened


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """`softmax(q @ k.mT / sqrt(dim)) @ v` for `(..., length, dim)`, in memory that is linear in the length.

    The causal mask lets the last query see the last key. A query that sees no key gives zeros.
    """
    require_tensors("attention", q, k, v)
    out = Tensor(stored(lib.attention(q._array(), k._array(), v._array(), causal)))
    tape.record(out, (q, k, v), _backward, q, k, v, out, causal)
    return out


def attention_weights(q: Tensor, k: Tensor, causal: bool, biases: Sequence[Tensor] = ()) -> Tensor:
    """The whole matrix of probabilities, with 16-bit floats as f32. `biases` are added to the scores.

    A query that sees no key has a row of zeros.
    """
    scores = widened(q) @ widened(k).mT * q.shape[-1] ** -0.5
    for bias in biases:
        scores = scores + cast(bias, scores.dtype)
    if causal:
        queries, keys = scores.shape[-2:]
        is_seen = ops.tril(ops.ones((queries, keys), dtype=kp.bool, device=q.device), k=keys - queries)
        scores = ops.where(is_seen, scores, -math.inf)
    if not (biases or (causal and q.shape[-2] > k.shape[-2])):
        return softmax(scores)
    sees_nothing = ops.all(scores == -math.inf, axis=-1, keepdims=True)
    return ops.where(sees_nothing, 0, softmax(ops.where(sees_nothing, 0, scores)))


def _backward(
    grad: Tensor, _: object, q: Tensor, k: Tensor, v: Tensor, out: Tensor, causal: bool
) -> Sequence[Tensor | None]:
    if not is_grad_enabled():
        arrays = q._array(), k._array(), v._array(), out._array(), grad._array()
        return [Tensor(stored(array)) for array in lib.attention_gradients(*arrays, causal)]
    weights, grad = attention_weights(q, k, causal), widened(grad)
    of_weights = grad @ widened(v).mT
    of_scores = weights * (of_weights - ops.sum(weights * of_weights, axis=-1, keepdims=True)) * q.shape[-1] ** -0.5
    return of_scores @ widened(k), of_scores.mT @ widened(q), weights.mT @ grad
