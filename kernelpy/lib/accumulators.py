"""The dtype of a sum or a product, and the reducer that computes it with no overflow on the way.

One word is enough for a sum of floats, and for integers that are meant to wrap. The others carry a second word.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.operands import Place, as_dtype, require_real
from kernelpy.lib.pairs import Pair
from kernelpy.lib.reducers import Reducer, multiplying, summing, unchanged, working_dtype


def choose(
    place: Place, is_product: bool, given: kp.DType, length: int, wanted: Any, checked: bool
) -> tuple[Reducer, kp.DType]:
    """The reducer for `length` elements of the dtype `given`, and the dtype of its result."""
    if wanted is not None:
        dtype = as_dtype(wanted)
    elif given.is_inexact:
        dtype = given
    elif place.target.supports(kp.i64):
        dtype = kp.u64 if given.kind == "u" else kp.i64
    else:
        dtype, checked = working_dtype(given), True
    if dtype is kp.bool:
        raise TypeError("a sum or a product cannot give bools; max and min of bools are any and all")
    if not dtype.is_complex:
        require_real(f"a sum or a product in {dtype}", given)
    if dtype.is_inexact:
        return (_scaled_product if is_product else summing)(dtype), dtype
    if checked and not _always_fits(is_product, given, length, dtype):
        return (_checked_product if is_product else _checked_sum)(dtype), dtype
    return (multiplying if is_product else summing)(dtype), dtype


def _always_fits(is_product: bool, given: kp.DType, length: int, dtype: kp.DType) -> bool:
    if given is kp.bool:
        return is_product or length <= dtype.max
    return not is_product and dtype.min <= length * given.min and length * given.max <= dtype.max


@cache
def _checked_sum(dtype: kp.DType) -> Reducer:
    """The state is an integer of twice the width, as its low word and its high word."""
    working = working_dtype(dtype)
    low, high = working.unsigned, working.signed

    def state(value: Any, _: Any) -> Any:
        return Pair(low(dtype(value)), -high(dtype(value) < 0))

    def combine(a: Any, b: Any) -> Any:
        acc = a[0] + b[0]
        return Pair(acc, a[1] + b[1] + high(acc < a[0]))

    def fits(acc: Any) -> Any:
        wrapped = state(acc[0], None)
        return (wrapped[0] == acc[0]) & (wrapped[1] == acc[1])

    identity = Pair(low(0), high(0))
    return Reducer(low, identity, combine, None, state, second=high, finish=lambda acc: dtype(acc[0]), fits=fits)


@cache
def _checked_product(dtype: kp.DType) -> Reducer:
    """The state is the product that wraps, and an estimate in f32. They are far apart if it has wrapped."""
    working, modulus = working_dtype(dtype), kp.f32(2.0**dtype.bits)
    most = 4 * modulus  # the estimate stops here, since infinity times 0 would be NaN

    def state(value: Any, _: Any) -> Any:
        return Pair(working(dtype(value)), kp.f32(dtype(value)))

    def combine(a: Any, b: Any) -> Any:
        return Pair(a[0] * b[0], kp.clip(a[1] * b[1], -most, most))

    def fits(acc: Any) -> Any:
        return abs(kp.f32(dtype(acc[0])) - acc[1]) < modulus / 2

    identity = Pair(working(1), kp.f32(1))
    return Reducer(working, identity, combine, None, state, second=kp.f32, finish=lambda acc: dtype(acc[0]), fits=fits)


@cache
def _scaled_product(dtype: kp.DType) -> Reducer:
    """The state `(x, n)` stands for `x * radix**n`, so a part cannot overflow where the whole would not.

    The radix is a power of two, so scaling by it is exact. A real `x` is held as its bits, because an f64 array of
    partial results would change the default float of a `Mapped`'s function.
    """
    working = working_dtype(dtype)
    limit = working.real(2.0 ** (256 if working.real is kp.f64 else 32))
    radix = limit * limit
    word, recast = (working, unchanged) if working.is_complex else (working.unsigned, kp.bitcast)

    def scaled(x: Any, up: Any, down: Any) -> Any:
        if working.is_complex:
            return complex(scaled_part(x.real, up, down), scaled_part(x.imag, up, down))
        return scaled_part(x, up, down)

    def scaled_part(x: Any, up: Any, down: Any) -> Any:
        """It chooses among products, since a driver could multiply two chosen scales together and overflow."""
        return kp.where(up, x * radix, kp.where(down, x * (1 / radix), x))

    def rescaled(x: Any, n: Any) -> Any:
        size = max(abs(x.real), abs(x.imag)) if working.is_complex else abs(x)
        is_large, is_small = size >= limit, size < 1 / limit
        return scaled(x, is_small, is_large), n + kp.i32(is_large) - kp.i32(is_small)

    def packed(x: Any, n: Any) -> Any:
        x, n = rescaled(x, n)
        return Pair(recast(x, word), n)

    def state(value: Any, _: Any) -> Any:
        return packed(*rescaled(working(dtype(value)), kp.i32(0)))

    def combine(a: Any, b: Any) -> Any:
        return packed(recast(a[0], working) * recast(b[0], working), a[1] + b[1])

    def finish(acc: Any) -> Any:
        x, n = recast(acc[0], working), acc[1]
        for step in kp.unroll(range(3)):  # enough to reach 0 or infinity
            x = scaled(x, n > step, n < -step)
        return x

    identity = Pair(working(1).view(word.dtype), kp.i32(0))
    return Reducer(word, identity, combine, None, state, second=kp.i32, finish=finish)
