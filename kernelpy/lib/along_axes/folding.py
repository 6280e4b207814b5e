"""The skeleton of every reduction: each team folds a segment, and further launches fold their results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import pairs, teams
from kernelpy.lib.along_axes.lines import with_length
from kernelpy.lib.folds import Fold, Function, require_fit, unchanged
from kernelpy.lib.operands import Operand, Place, contiguous_strides
from kernelpy.lib.teams import Schedule, Team


class Stage(NamedTuple):
    """One launch."""

    kernel: kp.Kernel
    grid: tuple[int, ...]
    segments: int
    trips: int
    shape: tuple[int, ...]  # of what it writes
    dtype: kp.DType
    second: kp.DType | None  # if it writes pairs
    reads_elements: bool


def _stored(lines: Any, index: Any, _: Any) -> Any:
    return pairs.load(lines, index)


def stages(
    is_cpu: bool,
    shape: tuple[int, ...],
    run: int,
    fold: Fold,
    dtype: kp.DType,
    element: Function = _stored,
    prologue: Function = unchanged,
    epilogue: Function = unchanged,
    fewest: int = 1,
) -> tuple[Stage, ...]:
    """They make lines of length 1, each `epilogue(result, length)` of a fold over `prologue(element, parameter)`."""
    planned: list[Stage] = []
    while True:
        team, segments, trips = teams.streaming(is_cpu, shape, run)
        is_first, is_last = not planned, segments == 1 and len(planned) + 1 >= fewest
        reads = is_first or fold.rereads
        source = (element, prologue) if reads else (_stored, unchanged)
        kernel = _kernel(team, fold, *source, epilogue if is_last else None, is_first)
        grid, shape = team.grid(shape, segments), with_length(shape, segments)
        dtypes = (dtype, None) if is_last else (fold.dtype, fold.second)
        planned.append(Stage(kernel, grid, segments, trips, shape, *dtypes, reads))
        if is_last:
            return tuple(planned)
        run = teams.run_length(shape, contiguous_strides(shape, fold.dtype.itemsize), fold.dtype.itemsize)


def run(
    place: Place, plan: Sequence[Stage], lines: Operand, parameters: Operand | None = None, operands: Sequence[Any] = ()
) -> Operand:
    """`parameters` has one element for each line, and `operands` are for the plan's `element`."""
    partials, parameters = lines, lines if parameters is None else parameters
    for kernel, grid, segments, trips, shape, dtype, second, reads_elements in plan:
        out, rest = pairs.empty(place, shape, dtype, second), operands if reads_elements else ()
        kernel[grid](partials, lines, parameters, out, segments, trips, *rest, device=place.device)
        partials = out
    return partials


def fold_segments(place: Place, lines: Any, fold: Fold, schedule: Schedule) -> Any:
    """The partial result of each segment."""
    team, segments, trips = schedule
    one = pairs.leading(lines)
    out = pairs.empty(place, with_length(one.shape, segments), fold.dtype, fold.second)
    kernel = _kernel(team, fold, _stored, unchanged, None, True)
    kernel[team.grid(one.shape, segments)](one, lines, one, out, segments, trips, device=place.device)
    return out


@lru_cache(1024)
def _kernel(
    team: Team, fold: Fold, element: Function, prologue: Function, epilogue: Function | None, is_first: bool
) -> kp.Kernel:
    """Without an epilogue, it writes partial results."""

    def reduce(partials: Any, lines: Any, parameters: Any, out: Any, segments: Any, trips: Any, *operands: Any) -> None:
        at, segment, start, left = team.locate(pairs.leading(partials), segments, trips)

        def state_at(j: Any) -> Any:
            return fold.state(prologue(element(lines, at(j), operands), parameters[at(0)]), j)

        def read(j: Any, _: int) -> Any:
            return state_at(j) if is_first else fold.resume(pairs.load(partials, at(j)), state_at)

        state = fold_segment(team, fold, read, start, left, trips)
        if team.thread() == 0 and left > 0:
            if epilogue is None:
                pairs.store(out, at(segment), fold.result(state))
            else:
                require_fit(fold, (state,), out.dtype)
                out[at(segment)] = epilogue(fold.finish(fold.result(state)), lines.shape[1])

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
    if team.threads <= kp.subgroup_size():
        return _over_lanes(team.threads, fold, state)
    if fold.over_group is not None:
        return fold.over_group(state)
    count = team.threads // kp.subgroup_size()
    states = pairs.each(lambda part: kp.shared(count, part.dtype), state)
    state = _over_lanes(kp.subgroup_size(), fold, state)
    if kp.subgroup_lane() == 0:
        pairs.store(states, team.thread() // kp.subgroup_size(), state)
    kp.barrier()
    return pairwise(fold, tuple(pairs.load(states, subgroup) for subgroup in range(count)))


def _over_lanes(lanes: int, fold: Fold, state: Any) -> Any:
    for power in kp.unroll(range(lanes.bit_length() - 1)):
        partner = kp.subgroup_lane() ^ (1 << power)
        if isinstance(fold.identity, tuple):
            state = fold.combine(state, tuple(kp.subgroup_shuffle(part, partner) for part in state))
        else:
            state = fold.combine(state, kp.subgroup_shuffle(state, partner))
    return state
