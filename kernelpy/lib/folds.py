"""What a reduction computes, apart from its schedule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import kernelpy as kp

Function = Callable[..., Any]


def unchanged(value: Any, *_: Any) -> Any:
    return value


@dataclass(frozen=True, eq=False)
class Fold:
    """An associative and commutative way to combine states, each a number or a tuple of them."""

    dtype: kp.DType  # of a result, whether partial or whole
    identity: Any
    combine: Function
    over_group: Function | None  # `combine` over a workgroup, if the language has it
    state: Function  # of an element and its position
    result: Function = unchanged  # of a state
    resume: Function = unchanged  # the state for a partial result, given the state at each position
    rereads: bool = False  # whether `resume` asks for such a state
    second: kp.DType | None = None  # if so, a partial result is a pair of a `dtype` and one of these
    finish: Function = unchanged  # turns the whole result into what the caller gets
    fits: Function | None = None  # whether `finish` is exact for that result; if not, it is an `OverflowError`


def require_fit(fold: Fold, results: tuple[Any, ...], dtype: kp.DType) -> None:
    """In a kernel."""
    if fold.fits is not None:
        all_fit = fold.fits(results[0])
        for result in results[1:]:
            all_fit &= fold.fits(result)
        if not all_fit:
            raise OverflowError(f"the result does not fit in {dtype}; pass a wider dtype=, or {dtype} to let it wrap")


def working_dtype(dtype: kp.DType) -> kp.DType:
    """At least 32 bits wide."""
    return dtype if dtype.bits >= 32 else kp.f32 if dtype.is_float else kp.u32 if dtype.kind == "u" else kp.i32


@cache
def summing(dtype: kp.DType) -> Fold:
    """Of elements that are cast to `dtype`."""
    working = working_dtype(dtype)
    return Fold(working, working(0), lambda a, b: a + b, kp.group_sum, lambda value, _: working(dtype(value)))


@cache
def multiplying(dtype: kp.DType) -> Fold:
    return replace(summing(dtype), identity=working_dtype(dtype)(1), combine=lambda a, b: a * b, over_group=None)


@cache
def extreme(is_greatest: bool, dtype: kp.DType) -> Fold:
    """Floats are compared as integers, since a `max` that minds NaN and -0 takes most processors many steps."""
    working = working_dtype(dtype)
    key = working.signed if working.is_float else working
    loser, winner = (key.min, key.max) if is_greatest else (key.max, key.min)
    combine, over_group = (kp.max, kp.group_max) if is_greatest else (kp.min, kp.group_min)
    if not working.is_float:
        return Fold(working, key(loser), combine, over_group, lambda value, _: working(value))

    def flipped(bits: Any) -> Any:
        """Turns a sign and a magnitude into two's complement, in the same order, and back."""
        return bits ^ ((bits >> (key.bits - 1)) & key.max)

    def state(value: Any, _: Any) -> Any:
        return kp.where(kp.isnan(value), winner, flipped(kp.bitcast(working(value), key)))

    return Fold(working, key(loser), combine, over_group, state, lambda best: kp.bitcast(flipped(best), working), state)


@cache
def first_with_greatest(key: Function, dtype: kp.DType, index: kp.DType) -> Fold:
    """Finds a position. `key` gives an unsigned integer."""
    working = working_dtype(dtype)

    def combine(a: Any, b: Any) -> Any:
        a_wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return kp.max(a[0], b[0]), kp.where(a_wins, a[1], b[1])

    def over_group(state: Any) -> Any:
        best = kp.group_max(state[0])
        return best, kp.group_min(kp.where(state[0] == best, state[1], index.max))

    return Fold(
        index,
        (working.unsigned(0), index(index.max)),
        combine,
        over_group,
        state=lambda value, position: (key(working(value)), index(position)),
        result=lambda state: state[1],
        resume=lambda position, state_at: state_at(position),
        rereads=True,
    )


@cache
def of_partial_results(fold: Fold) -> Fold:
    """The same sum or product, over states rather than elements, and left unfinished."""
    return replace(fold, state=unchanged, finish=unchanged, fits=None)


@cache
def in_bits(fold: Fold) -> Fold:
    """The same sum, with results that are held as unsigned integers."""
    working, word = fold.dtype, fold.dtype.unsigned

    def from_bits(bits: Any, *_: Any) -> Any:
        return kp.bitcast(bits, working)

    return replace(fold, dtype=word, result=lambda state: kp.bitcast(state, word), resume=from_bits, finish=from_bits)
