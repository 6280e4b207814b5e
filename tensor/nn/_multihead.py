"""Attention with several heads, and the projections around it."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor import random
from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor._ops.mapping import cast
from tensor.nn._attention import attention, attention_weights
from tensor.nn._layers import Linear
from tensor.nn._linear import dropout, linear
from tensor.nn._module import Module, Parameter
from tensor.nn._operands import require_floats, require_shape


class MultiheadAttention(Module):
    """It takes `(length, batch, embed_dim)`, or the batch first, or no batch. It gives the result and the weights.

    With `need_weights=False`, no masks and no dropout, memory is linear in the length.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide embed_dim={embed_dim}, and both be positive")
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        bound, options = math.sqrt(6 / (4 * embed_dim)), {"device": device, "dtype": dtype}  # Glorot's
        self.in_proj_weight = Parameter(random.uniform((3 * embed_dim, embed_dim), -bound, bound, **options))
        self.in_proj_bias = Parameter(ops.zeros(3 * embed_dim, **options)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, **options)
        self.out_proj.bias = Parameter(ops.zeros(embed_dim, **options)) if bias else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """A mask of bools hides where it is true, and one of floats is added to the scores."""
        require_floats("MultiheadAttention", query, key, value, key_padding_mask, attn_mask)
        self._check(query, key, value)
        length_axis, head_dim = query.ndim - 2 if self.batch_first else 0, self.embed_dim // self.num_heads
        split = [ops.reshape(x, (*x.shape[:-1], self.num_heads, head_dim)) for x in self._projected(query, key, value)]
        q, k, v = (ops.moveaxis(x, length_axis, -2) for x in split)
        biases, weights = _biases(q, k, key_padding_mask, attn_mask), None
        if key_padding_mask is not None:  # padding may hold NaN, which a weight of 0 would not stop
            is_padding = key_padding_mask if key_padding_mask.dtype is kp.bool else key_padding_mask == -math.inf
            k, v = (ops.where(is_padding[..., None, :, None], 0, x) for x in (k, v))
        if need_weights or biases or (self.training and self.dropout):
            weights, sees_nothing = attention_weights(q, k, is_causal and attn_mask is None, biases)
            weights = cast(dropout(weights, self.dropout, self.training), v.dtype)
            heads = weights @ v if sees_nothing is None else ops.where(sees_nothing, 0, weights @ v)
        else:
            heads = attention(q, k, v, is_causal)
        out = self.out_proj(ops.reshape(ops.moveaxis(heads, -2, length_axis), query.shape))
        if weights is None or not need_weights:
            return out, None
        return out, ops.mean(weights, axis=-3) if average_attn_weights else weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch_axis, axes = (0, "batch, length") if self.batch_first else (1, "length, batch")
        if not (
            query.ndim == key.ndim in (2, 3)
            and key.shape == value.shape
            and query.shape[-1] == key.shape[-1] == self.embed_dim
            and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
        ):
            raise ValueError(
                f"this MultiheadAttention takes a query, key and value of shape ({axes}, {self.embed_dim}), "
                f"but got {query.shape}, {key.shape} and {value.shape}"
            )

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        thirds = [slice(number * self.embed_dim, (number + 1) * self.embed_dim) for number in range(3)]
        if inputs[0] is inputs[1] is inputs[2]:
            joint = linear(inputs[0], weight, bias)
            return [joint[..., third] for third in thirds]
        pairs = zip(inputs, thirds, strict=True)
        return [linear(x, weight[third], None if bias is None else bias[third]) for x, third in pairs]


def _biases(q: Tensor, k: Tensor, key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> list[Tensor]:
    """The masks as floats that broadcast against the scores."""
    masks, lengths = [], (q.shape[-2], k.shape[-2])
    if key_padding_mask is not None:
        require_shape("MultiheadAttention", (*q.shape[:-3], lengths[1]), key_padding_mask=key_padding_mask)
        masks.append(key_padding_mask[..., None, None, :])
    if attn_mask is not None:
        is_shared = attn_mask.ndim != 3
        shape = lengths if is_shared else (math.prod(q.shape[:-2]), *lengths)
        require_shape("MultiheadAttention", shape, attn_mask=attn_mask)
        masks.append(attn_mask if is_shared else ops.reshape(attn_mask, (*q.shape[:-2], *lengths)))
    if any(mask.dtype.is_integer for mask in masks):
        raise TypeError("a mask has bools or floats, not integers; cast with astype")
    return [
        ops.where(mask, -math.inf, ops.zeros((), device=q.device)) if mask.dtype is kp.bool else mask for mask in masks
    ]
