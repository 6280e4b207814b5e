"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import kernelpy as kp
from kernelpy import lib
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.modes import is_grad_enabled
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.mapping import cast
from tensor.nn._activations import softmax
from tensor.nn._operands import widened


@logged
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """`softmax(q @ k.mT / sqrt(dim)) @ v` for `(..., length, dim)`, in memory that is linear in the length.

    The causal mask lets the last query see the last key. A query that sees no key gives zeros.
    """
    require_tensors("attention", q, k, v)
    out = Tensor(stored(lib.attention(q._array(), k._array(), v._array(), causal)))
    tape.record(out, (q, k, v), _backward, q, k, v, out, causal)
    return out


def attention_weights(
    q: Tensor, k: Tensor, causal: bool, biases: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor | None]:
    """The whole matrix of probabilities, with 16-bit floats as f32. `biases` are added to the scores.

    A query that sees no key has a row of zeros. If there can be such rows, it also gives a mask of them.
    """
    scores = widened(q) @ widened(k).mT * q.shape[-1] ** -0.5
    blocked = []
    for bias in biases:
        scores = scores + cast(bias, scores.dtype)
        blocked.append(bias == -math.inf)
    queries, keys = scores.shape[-2:]
    if causal:
        blocked.append(ops.triu(ops.ones((queries, keys), dtype=kp.bool, device=q.device), k=keys - queries + 1))
        scores = ops.where(blocked[-1], -math.inf, scores)
    if not (biases or (causal and queries > keys)):
        return softmax(scores), None
    sees_nothing = ops.all(functools.reduce(operator.or_, blocked), axis=-1, keepdims=True)
    return ops.where(sees_nothing, 0, softmax(ops.where(sees_nothing, 0, scores))), sees_nothing


def _backward(
    grad: Tensor, _: object, q: Tensor, k: Tensor, v: Tensor, out: Tensor, causal: bool
) -> Sequence[Tensor | None]:
    if not is_grad_enabled():
        arrays = q._array(), k._array(), v._array(), out._array(), grad._array()
        return [Tensor(stored(array)) for array in lib.attention_gradients(*arrays, causal)]
    masked = max(q.shape[-2] - k.shape[-2], 0) if causal else 0  # queries that see no key, and have no gradient
    unmasked, grad = widened(q[..., masked:, :]), widened(grad[..., masked:, :])
    weights = attention_weights(unmasked, k, causal)[0]
    of_weights = grad @ widened(v).mT
    of_scores = weights * (of_weights - ops.sum(weights * of_weights, axis=-1, keepdims=True)) * q.shape[-1] ** -0.5
    of_q = of_scores @ widened(k)
    if masked:
        of_masked = ops.zeros((*of_q.shape[:-2], masked, q.shape[-1]), dtype=of_q.dtype, device=q.device)
        of_q = ops.concat([of_masked, of_q], axis=-2)
    return of_q, of_scores.mT @ unmasked, weights.mT @ grad
