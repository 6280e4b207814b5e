"""GPT-2's architecture, with its parameter names and layouts."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import tensor as T
from generation import Cache, LanguageModel
from tensor import nn

INITIAL_SCALE = 0.02


class Config(NamedTuple):
    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float = 1e-5


class Projection(nn.Module):
    """A linear layer whose weight is (inputs, outputs)."""

    quantizable: ClassVar = {"weight": 0}

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(T.randn((inputs, outputs)) * INITIAL_SCALE)
        self.bias = nn.Parameter(T.zeros(outputs))

    def forward(self, x: T.Tensor) -> T.Tensor:
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.n_head
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd)
        self.c_proj = Projection(config.n_embd, config.n_embd)

    def forward(self, x: T.Tensor, cache: Cache | None) -> T.Tensor:
        batch, length, width = x.shape
        parts = self.c_attn(x).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        attended = cache.attend(*parts) if cache else nn.attention(*parts, causal=True)
        return self.c_proj(attended.transpose(0, 2, 1, 3).reshape(batch, length, width))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc, self.c_proj = Projection(width, 4 * width), Projection(4 * width, width)

    def forward(self, x: T.Tensor) -> T.Tensor:
        return self.c_proj(nn.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon), Attention(config)
        self.ln_2, self.mlp = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon), MLP(config.n_embd)

    def forward(self, x: T.Tensor, cache: Cache | None) -> T.Tensor:
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))


class GPT(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config.n_positions, config.n_layer, config.n_head, config.n_embd // config.n_head)
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList([Block(config) for _ in range(config.n_layer)])
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        with T.no_grad():
            self.wte.weight *= INITIAL_SCALE
            self.wpe.weight *= INITIAL_SCALE

    def states(self, tokens: T.Tensor, positions: T.Tensor, caches: Sequence[Cache | None]) -> T.Tensor:
        x = self.wte(tokens) + self.wpe(positions)
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, cache)
        return x

    def logits(self, states: T.Tensor) -> T.Tensor:
        return self.ln_f(states) @ self.wte.weight.T
