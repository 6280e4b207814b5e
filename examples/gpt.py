"""GPT-2's architecture, with its parameter names and layouts, and decoding with a cache of keys and values."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import tensor as T
from tensor import nn

INITIAL_SCALE = 0.02
CACHE_STEP = 64  # attention sees a multiple of this many positions, so one recording serves as many tokens


class Config(NamedTuple):
    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float = 1e-5


class Cache(NamedTuple):
    """One layer's keys and values, and where those of the new tokens go."""

    context: T.Tensor
    positions: T.Tensor

    def attend(self, queries: T.Tensor, context: T.Tensor) -> T.Tensor:
        self.context[..., self.positions, :] = context
        scores = queries @ self.context[0].mT * queries.shape[-1] ** -0.5
        is_seen = T.arange(scores.shape[-1], device=scores.device) <= self.positions[:, None]
        return nn.softmax(T.where(is_seen, scores, -math.inf)) @ self.context[1]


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
        queries, context = parts[0], parts[1:]
        attended = cache.attend(queries, context) if cache else nn.attention(queries, *context, causal=True)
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
        return self.logits(self.states(tokens, T.arange(tokens.shape[1], device=tokens.device)))

    def states(self, tokens: T.Tensor, positions: T.Tensor, contexts: Sequence[T.Tensor] = ()) -> T.Tensor:
        x = self.wte(tokens) + self.wpe(positions)
        for layer, block in enumerate(self.h):
            x = block(x, Cache(contexts[layer], positions) if contexts else None)
        return x

    def logits(self, states: T.Tensor) -> T.Tensor:
        return self.ln_f(states) @ self.wte.weight.T

    def generate(self, prompt: Sequence[int], count: int, temperature: float = 0) -> Iterator[int]:
        """The next tokens; at a temperature of 0, the likeliest. A full context is cut to its later half."""
        config, device, history, cached = self.config, self.wte.weight.device, list(prompt), 0
        room = min(config.n_positions, len(prompt) + count)
        shape = 2, 1, config.n_head, room, config.n_embd // config.n_head
        T.evaluate(*(contexts := [T.zeros(shape, device=device) for _ in self.h]))

        @T.no_grad()
        def next_token(tokens: T.Tensor, positions: T.Tensor, seen: int) -> T.Tensor:
            logits = self.logits(self.states(tokens, positions, [x[..., :seen, :] for x in contexts])[0, -1])
            return T.random.categorical(logits / temperature) if temperature else logits.argmax()

        replayed = T.jit(next_token, frozen=True)
        for _ in range(count):
            if len(history) > room:
                history, cached = history[-room // 2 :], 0
            tokens, positions = (
                T.asarray([history[cached:]], device=device),
                T.arange(cached, len(history), device=device),
            )
            seen = math.ceil(len(history) / CACHE_STEP) * CACHE_STEP
            token = (replayed if cached else next_token)(tokens, positions, seen)
            cached = len(history)
            history.append(token.item())
            yield history[-1]
