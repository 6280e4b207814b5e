"""The architecture of Llama and its kin, with the parameter names and layouts of `transformers`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
import tensor as T
from generation import Cache, LanguageModel
from tensor import nn

Rotation = tuple[T.Tensor, T.Tensor]  # cosines and signed sines, as (length, 2, head_dim / 2)


class Config(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # by default, as many as for the queries
    head_dim: int = 0  # by default, the heads share the hidden size
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] = {}


def frequencies(config: Config) -> np.ndarray:
    """The angle by which each pair of a head's elements turns, for each position."""
    plain, scaling = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim), config.rope_scaling
    match scaling.get("rope_type", scaling.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return plain / scaling["factor"]
        case "llama3":  # slows the pairs that turn only a few times in the context that it was trained on
            turns = plain * scaling["original_max_position_embeddings"] / (2 * math.pi)
            kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
            return plain * (kept + (1 - kept) / scaling["factor"])
        case other:
            raise ValueError(f"its rope scaling is {other!r}, and only 'default', 'linear' and 'llama3' are supported")


def rotated(x: T.Tensor, rotation: Rotation) -> T.Tensor:
    """Each element of the first half of a head makes a pair with that of the second."""
    halves, (cos, sin) = x.reshape(*x.shape[:-1], 2, -1), rotation
    return (halves * cos + T.flip(halves, axis=-2) * sin).reshape(x.shape)


class Attention(nn.Module):
    def __init__(self, config: Config, dtype: kp.DType) -> None:
        super().__init__()
        self.head_dim, width, bias = config.head_dim, config.hidden_size, config.attention_bias
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, n, bias, dtype=dtype) for n in (queries, keys, keys))
        self.o_proj = nn.Linear(queries, width, bias, dtype=dtype)

    def forward(self, x: T.Tensor, rotation: Rotation, cache: Cache | None) -> T.Tensor:
        batch, length, _ = x.shape
        projected = (layer(x) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (each.reshape(batch, length, -1, self.head_dim).transpose(0, 2, 1, 3) for each in projected)
        q, k = rotated(q, rotation), rotated(k, rotation)
        attended = cache.attend(q, k, v) if cache else nn.attention(q, k, v, causal=True)
        return self.o_proj(attended.transpose(0, 2, 1, 3).reshape(batch, length, -1))


class MLP(nn.Module):
    def __init__(self, config: Config, dtype: kp.DType) -> None:
        super().__init__()
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias, dtype=dtype) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias, dtype=dtype)

    def forward(self, x: T.Tensor) -> T.Tensor:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: Config, dtype: kp.DType) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config, dtype), MLP(config, dtype)
        norms = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps, dtype=dtype) for _ in range(2))
        self.input_layernorm, self.post_attention_layernorm = norms

    def forward(self, x: T.Tensor, rotation: Rotation, cache: Cache | None) -> T.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(LanguageModel):
    def __init__(self, config: Config, dtype: kp.DType = T.float32) -> None:
        heads, width, layers = config.num_attention_heads, config.hidden_size, config.num_hidden_layers
        config = config._replace(num_key_value_heads=config.num_key_value_heads or heads)
        config = config._replace(head_dim=config.head_dim or width // heads)
        super().__init__(config.max_position_embeddings, layers, config.num_key_value_heads, config.head_dim)
        self.frequencies = np.outer([-1, 1], frequencies(config)).tolist()  # as a buffer, `to(dtype)` would round them
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, width, dtype=dtype)
        self.model.layers = nn.ModuleList([Block(config, dtype) for _ in range(layers)])
        self.model.norm = nn.RMSNorm(width, config.rms_norm_eps, dtype=dtype)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False, dtype=dtype)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def states(self, tokens: T.Tensor, positions: T.Tensor, caches: Sequence[Cache | None]) -> T.Tensor:
        x = self.model.embed_tokens(tokens)
        angles = positions[:, None, None] * T.asarray(self.frequencies, device=x.device)
        T.evaluate(*(rotation := (T.cos(angles).astype(x.dtype), T.sin(angles).astype(x.dtype))))  # once for all layers
        for block, cache in zip(self.model.layers, caches, strict=True):
            x = block(x, rotation, cache)
        return x

    def logits(self, states: T.Tensor) -> T.Tensor:
        return self.lm_head(self.model.norm(states))
