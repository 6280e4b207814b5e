"""Which of attention's probabilities dropout keeps: a function of the seed and the position, and not of the tiles."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.operands import DeviceOption, Place, dtype_of


class Dropout(NamedTuple):
    seed: Any  # an integer, or a vector of one
    threshold: np.uint32  # a probability is kept if its 32 random bits come to this or more
    gain: float  # of those that are kept


def checked_dropout(name: str, place: Place, probability: Any, seed: Any) -> Dropout | None:
    if not isinstance(probability, numbers.Real):
        raise TypeError(f"the dropout of {name} is a number, not {type(probability).__name__}")
    if not 0 <= (p := float(probability)) <= 1:
        raise ValueError(f"the probability of dropout is from 0 to 1, but got {probability}")
    if p == 0:
        return None
    if seed is None or isinstance(seed, float):
        raise TypeError(f"{name} needs an integer seed= for its dropout, but got {seed}")
    if isinstance(seed, numbers.Integral):
        if not kp.i64.min <= (seed := int(seed)) <= kp.i64.max:
            raise ValueError(f"the seed of {name} must fit i64, but is {seed}")
    else:
        seed = place.to_device(seed)
        if not dtype_of(seed).is_integer:
            raise TypeError(f"the seed of {name} is an integer, not {dtype_of(seed)}")
        if seed.size != 1:
            raise ValueError(f"the seed of {name} is one integer, but this array has the shape {seed.shape}")
        seed = seed.reshape(1)
    return Dropout(seed, np.uint32(min(round(p * 2**32), kp.u32.max)), 1 / (1 - p) if p < 1 else 0.0)


def attention_dropout_mask(shape: Sequence[int], dropout: float, seed: Any, *, device: DeviceOption = None) -> Any:
    """Bools of the shape `(..., queries, keys)`, true where `attention` with this dropout keeps a probability."""
    place, shape = Place.of(device, seed), tuple(map(operator.index, shape))
    if len(shape) < 2:
        raise ValueError(f"attention_dropout_mask takes the shape (..., queries, keys), but got {shape}")
    seed, threshold, gain = checked_dropout("attention_dropout_mask", place, dropout, seed) or (0, np.uint32(0), 1)
    out, grid = place.empty(shape, kp.bool), (math.prod(shape[:-2]), *shape[-2:])
    _fill[grid](out.reshape(grid), seed, threshold, gain > 0, device=place.device)
    return place.to_caller(out)


def row_words(seed: Any, number: Any, query: Any) -> tuple[Any, Any]:
    """In a kernel: 64 random bits for this query of the matrix with this number."""
    stream = kp.random.bits(seed[0] if seed.ndim else seed, number)
    return kp.random.bits(stream, query), kp.random.bits(~stream, query)


def is_kept(words: Any, key: Any, threshold: Any) -> Any:
    """In a kernel: hashes the key with its row's words. `kp.random` for each score would cost more than the softmax.

    The shifts and the last two factors are those of MurmurHash3's finaliser.
    """
    bits = words[0] + kp.u32(key) * 0x9E3779B9
    bits = (bits ^ bits >> 16) * 0x85EBCA6B + words[1]
    return (bits ^ bits >> 13) * 0xC2B2AE35 >= threshold


@kp.kernel
def _fill(out: Any, seed: Any, threshold: Any, keeps_any: bool) -> None:
    number, query, key = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    out[number, query, key] = keeps_any & is_kept(row_words(seed, number, query), key, threshold)
