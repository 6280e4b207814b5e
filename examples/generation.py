"""Generates tokens with a cache of keys and values, for any model that predicts the next one.

All that changes from token to token lives on the device. So one frozen step serves every position, and the host can
start several steps before it reads their tokens.
"""

import math
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import kernelpy as kp
import tensor as T
from tensor import nn

CACHE_STEP = 256  # a cache has room for a multiple of this many tokens, so that it serves later texts too
STEPS_AHEAD = 8  # on a device that works while the host goes on
IDLE = weakref.WeakKeyDictionary()  # the last decoder of each model, since recording takes as long as many tokens


class Sampling(NamedTuple):
    temperature: float = 0  # at 0, the likeliest token is taken
    top_k: int | None = None
    top_p: float | None = None

    def choose(self, logits: T.Tensor) -> T.Tensor:
        if not self.temperature:
            return logits.argmax()
        return T.random.categorical(logits.astype(T.float32) / self.temperature, top_k=self.top_k, top_p=self.top_p)


class Cache(NamedTuple):
    """One layer's keys and values, as (1, heads, room, dim), and how many there are once the new ones are in."""

    keys: T.Tensor
    values: T.Tensor
    length: T.Tensor

    def attend(self, queries: T.Tensor, keys: T.Tensor, values: T.Tensor) -> T.Tensor:
        append[keys.shape[1:]](keys, values, self.length, self.keys, self.values)
        return nn.attention(queries, self.keys, self.values, causal=True, lengths=self.length)


@kp.kernel
def append(new_keys, new_values, length, keys, values):
    head, row, column = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    position = length[0] - new_keys.shape[2] + row
    keys[0, head, position, column] = new_keys[0, head, row, column]
    values[0, head, position, column] = new_values[0, head, row, column]


@kp.kernel
def advance(choice, text, token, position, length):
    at = length[0]
    text[at] = token[0, 0] = choice[()]
    position[0], length[0] = at, at + 1


class LanguageModel(nn.Module):
    """A subclass defines `states(tokens, positions, caches)`, and `logits(states)`."""

    def __init__(self, context: int, layers: int, cached_heads: int, head_dim: int) -> None:
        super().__init__()
        self.context, self._cache_shape = context, (layers, cached_heads, head_dim)

    def forward(self, tokens: T.Tensor) -> T.Tensor:
        """The logits of what follows each of a (batch, length) of tokens."""
        positions = T.arange(tokens.shape[1], device=tokens.device)
        return self.logits(self.states(tokens, positions, [None] * self._cache_shape[0]))

    def quantize(self, format: str) -> Self:
        """In place. The matrices of the vocabulary get 8 bits, since in 4 they triple the perplexity."""
        return nn.quantize(self, lambda name: format if re.search(r"\.\d+\.", name) else "int8")  # in a numbered layer

    def generate(
        self,
        prompt: Sequence[int],
        count: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Iterator[int]:
        """The next tokens; at a temperature of 0, the likeliest. A full context is cut to its later half."""
        if not prompt:
            raise ValueError("the prompt needs at least one token")
        history, end, weight = list(prompt), len(prompt) + count, next(iter(self.parameters()))
        room = min(self.context, math.ceil(end / CACHE_STEP) * CACHE_STEP)
        key = room, Sampling(temperature, top_k, top_p), weight.dtype, weight.device, self.training
        decoder = IDLE.pop(self, {}).get(key) or Decoder(self, *key[:4])
        try:
            while len(history) < end:
                for token in decoder.fill(
                    history if len(history) <= room else history[-room // 2 :], end - len(history)
                ):
                    history.append(token)
                    yield token
        finally:
            IDLE[self] = {key: decoder}


class Decoder:
    def __init__(self, model: LanguageModel, room: int, sampling: Sampling, dtype: kp.DType, device: kp.Device) -> None:
        layers, heads, dim = model._cache_shape
        model = weakref.proxy(model)  # or `IDLE` would keep it alive
        with T.default_device(device):
            text, token, position, length = (T.asarray(x) for x in ([0] * (room + 1), [[0]], [0], [0]))
            stores = [T.zeros((2, 1, heads, room, dim), dtype=dtype) for _ in range(layers)]
        caches = [Cache(*store, length) for store in stores]

        @T.no_grad()
        def predict(tokens: T.Tensor, positions: T.Tensor) -> None:
            choice = sampling.choose(model.logits(model.states(tokens, positions, caches)[0, -1]))
            advance[1](choice, text, token, position, length)

        @T.jit
        def start(tokens: T.Tensor) -> None:
            length[0] = tokens.shape[1]
            predict(tokens, T.arange(tokens.shape[1], device=device))

        self._text, self._start, self._step = (
            text,
            start,
            T.jit(lambda: predict(token, position), frozen=True, device=device),
        )

    def fill(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Up to `count` tokens, until the cache is full."""
        text, first = self._text, len(prompt)
        end, ahead = min(first + count, len(text)), 1 if text.device.capabilities.host_memory else STEPS_AHEAD
        self._start(T.asarray([prompt], device=text.device))
        yield text[first].item()
        for start in range(first + 1, end, ahead):
            for _ in range(start, stop := min(start + ahead, end)):
                self._step()
            yield from text[start:stop].tolist()
