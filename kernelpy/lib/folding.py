"""The skeleton of every reduction: each team folds a segment, and further launches fold their results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.lines import with_length
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.teams import Schedule, Team, streaming

Function = Callable[..., Any]


def unchanged(value: Any, *_: Any) -> Any:
    return value


@dataclass(frozen=True, eq=False)
class Fold:
    """An associative and commutative way to combine states, each a number or a tuple of them."""

    dtype: kp.DType  # of a result, whether partial or whole
    identity: Any
    combine: Function
    over_group: Function  # `combine`, over a workgroup
    state: Function  # of an element and its position
    result: Function = unchanged  # of a state
    resume: Function = unchanged  # the state for a partial result, given the state at each position


def working_dtype(dtype: kp.DType) -> kp.DType:
    """At least 32 bits wide."""
    return dtype if dtype.bits >= 32 else kp.f32 if dtype.is_float else kp.u32 if dtype.kind == "u" else kp.i32


@cache
def summing(dtype: kp.DType) -> Fold:
    working = working_dtype(dtype)
    return Fold(working, working(0), lambda a, b: a + b, kp.group_sum, lambda value, _: working(value))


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
    )


def fold_lines(
    place: Place,
    lines: Operand,
    fold: Fold,
    dtype: kp.DType,
    prologue: Function = unchanged,
    parameters: Operand | None = None,
    epilogue: Function = unchanged,
) -> Operand:
    """Lines of length 1, each `epilogue(result, length)` of a fold over `prologue(element, parameter)`.

    `parameters` has one element for each line.
    """
    partials = lines
    while True:
        schedule = streaming(place, partials)
        is_last = schedule.segments == 1
        out = place.empty(with_length(lines.shape, schedule.segments), dtype if is_last else fold.dtype)
        kernel = _kernel(schedule.team, fold, prologue, epilogue if is_last else unchanged, partials is lines)
        schedule.launch(kernel, place, partials, lines, lines if parameters is None else parameters, out)
        if is_last:
            return out
        partials = out


def fold_segments(place: Place, lines: Operand, fold: Fold, schedule: Schedule) -> Operand:
    out = place.empty(with_length(lines.shape, schedule.segments), fold.dtype)
    schedule.launch(_kernel(schedule.team, fold, unchanged, unchanged, True), place, lines, lines, lines, out)
    return out


@lru_cache(1024)
def _kernel(team: Team, fold: Fold, prologue: Function, epilogue: Function, is_first: bool) -> kp.Kernel:
    def reduce(partials: Any, lines: Any, parameters: Any, out: Any, segments: Any, trips: Any) -> None:
        at, segment, start, left = team.locate(partials, segments, trips)

        def state_at(j: Any) -> Any:
            return fold.state(prologue(lines[at(j)], parameters[at(0)]), j)

        def read(j: Any, _: int) -> Any:
            return state_at(j) if is_first else fold.resume(partials[at(j)], state_at)

        state = fold_segment(team, fold, read, start, left, trips)
        if team.thread() == 0 and left > 0:
            out[at(segment)] = epilogue(fold.result(state), lines.shape[1])

    return team.kernel(reduce)


def fold_segment(team: Team, fold: Fold, read: Function, start: Any, left: Any, trips: Any) -> Any:
    """In a kernel: the fold of `read(position, slot)` over the team's segment, in each of its threads."""
    state, fold_tile = fold.identity, in_sequence if team.reads_in_order else pairwise
    for trip in range(trips):
        done = trip * team.tile
        of_tile = team.each(read, start + done, left - done, fold.identity, lambda states: fold_tile(fold, states))
        state = fold.combine(state, of_tile)
    return over_team(team, fold, state)


def in_sequence(fold: Fold, states: tuple[Any, ...]) -> Any:
    """In a kernel: the fold of a few states, from the first to the last."""
    folded = states[0]
    for state in states[1:]:
        folded = fold.combine(folded, state)
    return folded


def pairwise(fold: Fold, states: tuple[Any, ...]) -> Any:
    """In a kernel: the fold of a power of two of states."""
    for _ in kp.unroll(range(len(states).bit_length() - 1)):
        states = tuple(fold.combine(a, b) for a, b in zip(states[::2], states[1::2], strict=True))
    return states[0]


def over_team(team: Team, fold: Fold, state: Any) -> Any:
    """In a kernel: the fold of a state from each of the team's threads, in each of them."""
    if team.threads > kp.subgroup_size():
        return fold.over_group(state)
    for power in kp.unroll(range(team.threads.bit_length() - 1)):
        partner = kp.subgroup_lane() ^ (1 << power)
        if isinstance(fold.identity, tuple):
            state = fold.combine(state, tuple(kp.subgroup_shuffle(part, partner) for part in state))
        else:
            state = fold.combine(state, kp.subgroup_shuffle(state, partner))
    return state
