"""A transformer with the sizes of GPT-2 124M. Its head has weights of its own, and it has no embedding of positions."""

from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

import tensor as T
from benchmarks.models.steps import Model

_HEAD_DIM = 64


def transformer(sequences: int, length: int, *, layers: int = 12, width: int = 768, words: int = 50304) -> Model:
    def batch() -> tuple[np.ndarray, np.ndarray]:
        tokens = np.random.default_rng(0).integers(words, size=(sequences, length + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].flatten()

    return Model(f"{sequences}x{length}", partial(_build, layers=layers, width=width, words=words), batch)


def _build(nn: ModuleType, layers: int, width: int, words: int) -> Any:
    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.after_attention = nn.Linear(width, width)
            hidden = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.mlp = nn.Sequential(nn.LayerNorm(width), *hidden)

        def forward(self, x: Any) -> Any:
            heads = self.before_attention(x).reshape(*x.shape[:2], 3, -1, _HEAD_DIM)
            x = x + self.after_attention(_attended(nn, heads).reshape(x.shape))
            return x + self.mlp(x)

    head = nn.LayerNorm(width), nn.Linear(width, words, bias=False), nn.Flatten(0, 1)
    return nn.Sequential(nn.Embedding(words, width), *(Block() for _ in range(layers)), *head)


def _attended(nn: ModuleType, heads: Any) -> Any:
    if nn is T.nn:
        return nn.attention(*heads.transpose(2, 0, 3, 1, 4), causal=True).transpose(0, 2, 1, 3)
    q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


GPT2 = transformer(16, 1024)
