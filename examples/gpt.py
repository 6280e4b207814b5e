"""GPT-2's architecture, with its parameter names and layouts, and decoding with a cache of keys and values."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import tensor as T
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

    def forward(self, x: T.Tensor, cache: T.Tensor | None) -> T.Tensor:
        """`cache` has the keys and values so far, and room at its end for those of `x`."""
        batch, length, width = x.shape
        parts = self.c_attn(x).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        queries, context = parts[0], parts[1:]
        if cache is not None:
            cache[..., -length:, :] = context
            context = cache
        attended = nn.attention(queries, context[0], context[1], causal=True)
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

    def forward(self, x: T.Tensor, cache: T.Tensor | None) -> T.Tensor:
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList([Block(config) for _ in range(config.n_layer)])
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        with T.no_grad():
            self.wte.weight *= INITIAL_SCALE
            self.wpe.weight *= INITIAL_SCALE

    def forward(self, tokens: T.Tensor) -> T.Tensor:
        """The logits of what follows each of a (batch, length) of tokens."""
        return self.logits(self.states(tokens))

    def states(self, tokens: T.Tensor, start: int = 0, caches: Sequence[T.Tensor] = ()) -> T.Tensor:
        end = start + tokens.shape[1]
        x = self.wte(tokens) + self.wpe(T.arange(start, end, device=tokens.device))
        for layer, block in enumerate(self.h):
            x = block(x, caches[layer][..., :end, :] if caches else None)
        return x

    def logits(self, states: T.Tensor) -> T.Tensor:
        return self.ln_f(states) @ self.wte.weight.T

    def generate(self, prompt: Sequence[int], count: int, temperature: float = 0) -> Iterator[int]:
        """The next tokens; at a temperature of 0, the likeliest. A full context is cut to its later half."""
        config, device, history, cached = self.config, self.wte.weight.device, list(prompt), 0
        room = min(config.n_positions, len(prompt) + count)
        shape = 2, 1, config.n_head, room, config.n_embd // config.n_head
        caches = [T.empty(shape, device=device) for _ in self.h]
        for _ in range(count):
            if len(history) > room:
                history, cached = history[-room // 2 :], 0
            with T.no_grad():
                states = self.states(T.asarray([history[cached:]], device=device), cached, caches)
                logits = self.logits(states[0, -1])
                token = T.random.categorical(logits / temperature) if temperature else logits.argmax()
            cached = len(history)
            history.append(token.item())
            yield history[-1]
