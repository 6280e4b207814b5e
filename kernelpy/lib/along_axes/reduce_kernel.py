"""The kernel of every reduction. Each thread group reduces a segment, and further launches reduce their results.

[1 2 3 4 | 5 6 7 8]  ->  [10 26]  ->  [36]
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import pairs, schedules
from kernelpy.lib.along_axes.rows import with_length
from kernelpy.lib.operands import Operand, Place, Shape, contiguous_strides
from kernelpy.lib.reducers import Function, Reducer, require_fit, unchanged
from kernelpy.lib.schedules import Schedule, ThreadGroup


class Stage(NamedTuple):
    """One launch."""

    kernel: kp.Kernel
    grid: Shape
    segments: int
    iterations: int
    shape: Shape  # of what it writes
    dtype: kp.DType
    second: kp.DType | None  # if it writes pairs
    reads_elements: bool


def _load(rows: Any, index: Any, _: Any) -> Any:
    return pairs.load(rows, index)


def stages(
    capabilities: kp.Capabilities,
    shape: Shape,
    width: int,
    reducer: Reducer,
    dtype: kp.DType,
    element: Function = _load,
    prologue: Function = unchanged,
    epilogue: Function = unchanged,
    min_stages: int = 1,
) -> tuple[Stage, ...]:
    """The launches that reduce `prologue(element, parameter)` over each row, and store `epilogue(result, length)`."""
    planned: list[Stage] = []
    while True:
        group, segments, iterations = schedules.streaming(capabilities, shape, width)
        is_first, is_last = not planned, segments == 1 and len(planned) + 1 >= min_stages
        reads = is_first or reducer.rereads
        source = (element, prologue) if reads else (_load, unchanged)
        kernel = _kernel(group, reducer, *source, epilogue if is_last else None, is_first)
        grid, shape = group.grid(shape, segments), with_length(shape, segments)
        dtypes = (dtype, None) if is_last else (reducer.dtype, reducer.second)
        planned.append(Stage(kernel, grid, segments, iterations, shape, *dtypes, reads))
        if is_last:
            return tuple(planned)
        width = schedules.vector_width(shape, contiguous_strides(shape, reducer.dtype.itemsize), reducer.dtype.itemsize)


def launch(
    place: Place, plan: Sequence[Stage], rows: Operand, parameters: Operand | None = None, operands: Sequence[Any] = ()
) -> Operand:
    """`parameters` has one element for each row, and `operands` are for the plan's `element`."""
    partials, parameters = rows, rows if parameters is None else parameters
    for kernel, grid, segments, iterations, shape, dtype, second, reads_elements in plan:
        out, rest = pairs.empty(place, shape, dtype, second), operands if reads_elements else ()
        kernel[grid](partials, rows, parameters, out, segments, iterations, *rest, device=place.device)
        partials = out
    return partials


def reduce_segments(place: Place, rows: Any, reducer: Reducer, schedule: Schedule) -> Any:
    """The partial result of each segment."""
    (group, segments, iterations), first = schedule, pairs.first(rows)
    out = pairs.empty(place, with_length(first.shape, segments), reducer.dtype, reducer.second)
    kernel = _kernel(group, reducer, _load, unchanged, None, True)
    kernel[group.grid(first.shape, segments)](first, rows, first, out, segments, iterations, device=place.device)
    return out


@lru_cache(1024)
def _kernel(
    group: ThreadGroup, op: Reducer, element: Function, prologue: Function, epilogue: Function | None, is_first: bool
) -> kp.Kernel:
    """Without an epilogue, it writes partial results."""

    def reduce(partials: Any, rows: Any, parameters: Any, out: Any, segments: Any, iterations: Any, *rest: Any) -> None:
        at, segment, start, remaining = group.locate(pairs.first(partials), segments, iterations)

        def state_at(j: Any) -> Any:
            return op.to_state(prologue(element(rows, at(j), rest), parameters[at(0)]), j)

        def read(j: Any, _: int) -> Any:
            return state_at(j) if is_first else op.from_partial(pairs.load(partials, at(j)), state_at)

        state = over_segment(group, op, read, start, remaining, iterations)
        if group.thread() == 0 and remaining > 0:
            if epilogue is None:
                pairs.store(out, at(segment), op.to_partial(state))
            else:
                require_fit(op, (state,), out.dtype)
                out[at(segment)] = epilogue(op.finish(op.to_partial(state)), rows.shape[1])

    return group.kernel(reduce)


# The rest runs in kernels.


def over_segment(group: ThreadGroup, op: Reducer, read: Function, start: Any, remaining: Any, iterations: Any) -> Any:
    """Reduces `read(position, slot)` over the group's segment. Each of its threads gets the result."""
    state, over_tile = op.identity, _in_sequence if group.reads_in_order else pairwise
    for iteration in range(iterations):
        done = iteration * group.tile
        of_tile = group.each(read, start + done, remaining - done, op.identity, lambda states: over_tile(op, states))
        state = op.combine(state, of_tile)
    return over_group(group, op, state)


def _in_sequence(op: Reducer, states: tuple[Any, ...]) -> Any:
    result = states[0]
    for state in states[1:]:
        result = op.combine(result, state)
    return result


def pairwise(op: Reducer, states: tuple[Any, ...]) -> Any:
    """Reduces a power of two of states as a tree: `(a + b) + (c + d)`."""
    for _ in kp.unroll(range(len(states).bit_length() - 1)):
        states = tuple(op.combine(a, b) for a, b in zip(states[::2], states[1::2], strict=True))
    return states[0]


def over_group(group: ThreadGroup, op: Reducer, state: Any) -> Any:
    """Reduces one state from each of the group's threads. Each of them gets the result."""
    if group.threads <= kp.subgroup_size():
        return _butterfly(group.threads, op, state)
    if op.over_workgroup is not None:
        return op.over_workgroup(state)
    count = group.threads // kp.subgroup_size()
    states = pairs.each(lambda part: kp.shared(count, part.dtype), state)
    state = _butterfly(kp.subgroup_size(), op, state)
    if kp.subgroup_lane() == 0:
        pairs.store(states, group.thread() // kp.subgroup_size(), state)
    kp.barrier()
    return pairwise(op, tuple(pairs.load(states, subgroup) for subgroup in range(count)))


def _butterfly(lanes: int, op: Reducer, state: Any) -> Any:
    for power in kp.unroll(range(lanes.bit_length() - 1)):
        partner = kp.subgroup_lane() ^ (1 << power)
        if isinstance(op.identity, tuple):
            state = op.combine(state, tuple(kp.subgroup_shuffle(part, partner) for part in state))
        else:
            state = op.combine(state, kp.subgroup_shuffle(state, partner))
    return state
