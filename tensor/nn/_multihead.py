"""Attention with several heads, and the projections around it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor import random
from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import get_autocast_dtype
from tensor._ops.mapping import cast
from tensor.nn._attention import Lengths, as_lengths, attention
from tensor.nn._attention_weights import Settings, Window, attention_weights, per_query_head
from tensor.nn._layers import Linear
from tensor.nn._linear import dropout, linear
from tensor.nn._module import Module, Parameter
from tensor.nn._operands import require_floats, require_shape, widened


class MultiheadAttention(Module):
    """It takes `(length, batch, embed_dim)`, or the batch first, or no batch. It gives the result and the weights.

    With `need_weights=False`, it never holds the scores. Keys and values have `num_kv_heads` heads, which groups of
    query heads share. `scale`, `window`, `lengths`, `score` and `operands` are those of `attention`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
        num_kv_heads: int | None = None,
        scale: float | None = None,
        window: Window | None = None,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide embed_dim={embed_dim}, and both be positive")
        if num_kv_heads is not None and (num_kv_heads < 1 or num_heads % num_kv_heads):
            raise ValueError(f"num_kv_heads={num_kv_heads} must be positive, and divide num_heads={num_heads}")
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.num_kv_heads, self.scale, self.window = num_kv_heads, scale, window
        outputs = self._parts()[-1].stop
        bound, options = math.sqrt(6 / (outputs + embed_dim)), {"device": device, "dtype": dtype}  # Glorot's
        self.in_proj_weight = Parameter(random.uniform((outputs, embed_dim), -bound, bound, **options))
        self.in_proj_bias = Parameter(ops.zeros(outputs, **options)) if bias else None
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
        *,
        lengths: Lengths | None = None,
        score: Callable[..., Any] | None = None,
        operands: Sequence[Tensor | float] = (),
    ) -> tuple[Tensor, Tensor | None]:
        """A mask of bools hides where it is true, and one of floats is added to the scores."""
        require_floats("MultiheadAttention", query, key, value, key_padding_mask, attn_mask)
        self._check(query, key, value)
        length_axis, head_dim = query.ndim - 2 if self.batch_first else 0, self.embed_dim // self.num_heads
        projected = self._projected(query, key, value)
        split = [ops.reshape(x, (*x.shape[:-1], x.shape[-1] // head_dim, head_dim)) for x in projected]
        q, k, v = (ops.moveaxis(x, length_axis, -2) for x in split)
        mask, weights = _joint_mask(q, k, key_padding_mask, attn_mask), None
        if key_padding_mask is not None:  # padding may hold NaN, which a weight of 0 would not stop
            is_padding = key_padding_mask if key_padding_mask.dtype is kp.bool else key_padding_mask == -math.inf
            k, v = (ops.where(is_padding[..., None, :, None], 0, x) for x in (k, v))
        if lengths is not None:
            lengths = as_lengths(lengths, q.device)
            require_shape("MultiheadAttention", q.shape[:-3] if lengths.ndim else (), lengths=lengths)
        causal = is_causal and attn_mask is None
        options: dict[str, Any]
        options = {"scale": self.scale, "window": self.window, "lengths": lengths, "score": score, "operands": operands}
        if need_weights or head_dim > kp.lib.MAX_ATTENTION_DIM:
            weights, sees_nothing = _weights(q, k, causal, mask, options)
            weights = dropout(weights, self.dropout, self.training)
            weights = weights if get_autocast_dtype() else cast(weights, v.dtype)
            heads = weights @ per_query_head(v, q.shape[:-2], lengths)
            heads = heads if sees_nothing is None else ops.where(sees_nothing, 0, heads)
        else:
            heads = attention(q, k, v, causal, mask=mask, dropout=self.dropout if self.training else 0.0, **options)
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

    def _parts(self) -> list[slice]:
        """The rows of the input projection for the query, the key and the value."""
        first, width = self.embed_dim, self.embed_dim // self.num_heads * (self.num_kv_heads or self.num_heads)
        return [slice(0, first), slice(first, first + width), slice(first + width, first + 2 * width)]

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if inputs[0] is inputs[1] is inputs[2]:
            joint = linear(inputs[0], weight, bias)
            return [joint[..., part] for part in self._parts()]
        pairs = zip(inputs, self._parts(), strict=True)
        return [linear(x, weight[part], None if bias is None else bias[part]) for x, part in pairs]


def _weights(
    q: Tensor, k: Tensor, causal: bool, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """As `attention_weights`, with the keywords of `attention`."""
    if options["score"] is None:
        _check_options(q, k, options)
        settings, lengths = Settings(causal, options["scale"], options["window"]), options["lengths"]
        return attention_weights(q, per_query_head(k, q.shape[:-2], lengths), settings, mask, lengths)
    # Only a kernel can call a score function. The weights are what it makes of values that form an identity matrix.
    key, parts = ops.arange(k.shape[-2], device=q.device), []
    for start in range(0, max(len(key), 1), kp.lib.MAX_ATTENTION_DIM):
        columns = cast(key[:, None] == key[start : start + kp.lib.MAX_ATTENTION_DIM], q.dtype)
        parts.append(attention(q, k, columns, causal, mask=mask, **options))
    weights = ops.concat(parts, axis=-1)
    return weights, ops.all(weights == 0, axis=-1, keepdims=True)


def _check_options(q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
    """Has `attention` refuse any bad ones. With no queries it launches nothing, so the lengths need a kernel here."""
    if len(options["operands"]) or any(options[name] is not None for name in ("scale", "window", "lengths")):
        attention(q[..., :0, :1], k[..., :1], k[..., :1], **options)
    if (lengths := options["lengths"]) is not None:
        _check_lengths[lengths.size](ops.reshape(lengths, -1), k.shape[-2])


@kp.kernel
def _check_lengths(lengths: Any, keys: int) -> None:
    length = lengths[kp.global_id()]
    if not 0 <= kp.i32(length) <= keys or length.dtype(kp.i32(length)) != length:
        raise ValueError(f"attention got a length of {length}, but there are {keys} keys")


def _joint_mask(q: Tensor, k: Tensor, key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> Tensor | None:
    """The one that `attention` takes in place of both."""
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
    hiding, biases = [x for x in masks if x.dtype is kp.bool], [x for x in masks if x.dtype is not kp.bool]
    if hiding and biases:
        return ops.where(hiding[0], -math.inf, biases[0])
    if hiding:
        return ~functools.reduce(operator.or_, hiding)
    return functools.reduce(operator.add, map(widened, biases)) if len(biases) > 1 else next(iter(biases), None)
