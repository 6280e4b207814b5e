"""The kernels of `T.random`. A state is two u32: the first of a draw's keys, and the counter of its first element."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from tensor._core.dtypes import working_dtype

_KEYS_PER_DRAW = 4  # each gives an element 32 bits
_COUNTER_STEP = 0x9E3779B9  # so that counters differ when the keys come round again


@kp.kernel
def draw(distribution: kp.Const, state: Any, out: Any, *parameters: Any) -> None:
    i = kp.global_id()
    out[i] = distribution(state[0], i.dtype.unsigned(i) + state[1], out.dtype, *parameters)


@kp.kernel
def advance(state: Any) -> None:
    if kp.global_id() == 0:  # it is the only thread, which spares the updates from being atomic
        state[0] += _KEYS_PER_DRAW
        state[1] += _COUNTER_STEP


def word(key: Any, counter: Any, dtype: kp.DType) -> Any:
    """A u32 from one key, or a u64 from two."""
    low = kp.random.bits(key, counter)
    return low if dtype is kp.u32 else kp.u64(kp.random.bits(key + 1, counter)) << 32 | low


def uniform(key: Any, counter: Any, dtype: kp.DType, low: Any, high: Any, greatest: Any) -> Any:
    """`greatest` is the last float of the dtype below `high`, which rounding could otherwise pass."""
    return min(low + (high - low) * _fraction(key, counter, working_dtype(dtype)), greatest)


def normal(key: Any, counter: Any, dtype: kp.DType, mean: Any, std: Any) -> Any:
    if dtype is not kp.f64:
        return mean + std * kp.random.normal(key, counter)
    radius = kp.sqrt(-2 * kp.log(1 - _fraction(key, counter, dtype)))
    return mean + std * radius * kp.sin(2 * math.pi * _fraction(key + 2, counter, dtype))


def bernoulli(key: Any, counter: Any, dtype: kp.DType, p: Any) -> Any:
    return kp.random.uniform(key, counter) < p


def gumbel(key: Any, counter: Any, dtype: kp.DType) -> Any:
    """Its large values, which let an unlikely class win, come from fractions near 0, where floats are dense."""
    fraction = min((kp.f32(kp.random.bits(key, counter)) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -kp.log(-kp.log1p(-fraction))


def integer(key: Any, counter: Any, dtype: kp.DType, low: Any, most: Any) -> Any:
    """Scales a fraction of two words, since one would favour some values of a wide range."""
    upper, lower, count = word(key, counter, most.dtype), word(key + 2, counter, most.dtype), most + 1
    middle = upper * count + _high_product(lower, count)
    scaled = _high_product(upper, count) + most.dtype(middle < upper * count)
    return low + dtype(kp.where(count == 0, upper, scaled))  # the count of all words wraps to 0


def _fraction(key: Any, counter: Any, dtype: kp.DType) -> Any:
    coarse = kp.random.uniform(key, counter)
    return coarse if dtype is kp.f32 else kp.f64(coarse) + kp.f64(kp.random.bits(key + 1, counter) >> 3) * 2.0**-53


def _high_product(a: Any, b: Any) -> Any:
    """The upper word of `a * b`, with no wider type."""
    half = a.dtype.bits // 2
    mask = (1 << half) - 1
    first = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    second = (a & mask) * (b >> half) + (first & mask)
    return (a >> half) * (b >> half) + (first >> half) + (second >> half)
