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
class Reducer:
    """An associative and commutative operator on states, each of which is a number or a tuple of numbers.

    element -to_state-> state -combine-> state -to_partial-> partial result in memory -finish-> result
    """

    dtype: kp.DType  # of a partial result
    identity: Any
    combine: Function
    over_workgroup: Function | None  # `combine` over a workgroup, if the language has that as an intrinsic
    to_state: Function  # takes an element and its position
    to_partial: Function = unchanged
    from_partial: Function = unchanged  # for a later launch; it also takes a function from a position to its state
    rereads: bool = False  # whether `from_partial` calls that function
    second: kp.DType | None = None  # if given, a partial result is a pair of a `dtype` and one of these
    finish: Function = unchanged
    fits: Function | None = None  # whether `finish` is exact for a result; if not, it is an `OverflowError`


def require_fit(op: Reducer, results: tuple[Any, ...], dtype: kp.DType) -> None:
    """In a kernel."""
    if op.fits is not None:
        all_fit = op.fits(results[0])
        for result in results[1:]:
            all_fit &= op.fits(result)
        if not all_fit:
            raise OverflowError(f"the result does not fit in {dtype}; pass a wider dtype=, or {dtype} to let it wrap")


def working_dtype(dtype: kp.DType) -> kp.DType:
    """The dtype to compute in, which is at least 32 bits wide."""
    return dtype if dtype.bits >= 32 else kp.f32 if dtype.is_float else kp.u32 if dtype.kind == "u" else kp.i32


@cache
def summing(dtype: kp.DType) -> Reducer:
    """The sum of elements that are first cast to `dtype`."""
    working = working_dtype(dtype)
    return Reducer(working, working(0), lambda a, b: a + b, kp.group_sum, lambda value, _: working(dtype(value)))


@cache
def multiplying(dtype: kp.DType) -> Reducer:
    return replace(summing(dtype), identity=working_dtype(dtype)(1), combine=lambda a, b: a * b, over_workgroup=None)


@cache
def extreme(is_greatest: bool, dtype: kp.DType) -> Reducer:
    """Floats are compared as integers, since a `max` that minds NaN and -0 takes most processors many steps."""
    working = working_dtype(dtype)
    key = working.signed if working.is_float else working
    worst, best = (key.min, key.max) if is_greatest else (key.max, key.min)
    combine, over_group = (kp.max, kp.group_max) if is_greatest else (kp.min, kp.group_min)
    if not working.is_float:
        return Reducer(working, key(worst), combine, over_group, lambda value, _: working(value))

    def flipped(bits: Any) -> Any:
        """Turns a sign and a magnitude into two's complement, in the same order, and back."""
        return bits ^ ((bits >> (key.bits - 1)) & key.max)

    def state(value: Any, _: Any) -> Any:
        return kp.where(kp.isnan(value), best, flipped(kp.bitcast(working(value), key)))

    return Reducer(working, key(worst), combine, over_group, state, lambda x: kp.bitcast(flipped(x), working), state)


@cache
def first_with_greatest(key: Function, dtype: kp.DType, index: kp.DType) -> Reducer:
    """An argmax by `key`, which gives an unsigned integer. A partial result is only the position."""
    working = working_dtype(dtype)

    def combine(a: Any, b: Any) -> Any:
        a_wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return kp.max(a[0], b[0]), kp.where(a_wins, a[1], b[1])

    def over_group(state: Any) -> Any:
        best = kp.group_max(state[0])
        return best, kp.group_min(kp.where(state[0] == best, state[1], index.max))

    return Reducer(
        index,
        (working.unsigned(0), index(index.max)),
        combine,
        over_group,
        to_state=lambda value, position: (key(working(value)), index(position)),
        to_partial=lambda state: state[1],
        from_partial=lambda position, state_at: state_at(position),
        rereads=True,
    )


@cache
def of_partial_results(op: Reducer) -> Reducer:
    """The same sum or product, over states rather than elements, and left unfinished."""
    return replace(op, to_state=unchanged, finish=unchanged, fits=None)


@cache
def in_bits(op: Reducer) -> Reducer:
    """The same sum, with results that are held as unsigned integers."""
    working, word = op.dtype, op.dtype.unsigned

    def from_bits(bits: Any, *_: Any) -> Any:
        return kp.bitcast(bits, working)

    return replace(op, dtype=word, to_partial=lambda x: kp.bitcast(x, word), from_partial=from_bits, finish=from_bits)
