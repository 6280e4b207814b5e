"""Prefix sums and products within one tile."""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from kernelpy.lib import pairs
from kernelpy.lib.reducers import Reducer
from kernelpy.lib.schedules import ThreadGroup


def is_plain_sum(op: Reducer) -> bool:
    return op.over_workgroup is kp.group_sum


def exact_identity(op: Reducer) -> Any:
    """For a sum of floats it is -0, since adding +0 would lose the sign of a zero."""
    return -op.dtype(0) if op.dtype.is_inexact and is_plain_sum(op) else op.identity


def scan_tile(group: ThreadGroup, op: Reducer, identity: Any, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """In a kernel, for one thread or a subgroup: this thread's inclusive prefixes in the tile, and the tile's total."""
    prefixes: tuple[Any, ...] = ()
    total, combine = identity, op.combine
    for first in kp.unroll(range(0, len(values), group.width)):
        vector = values[first : first + 1]
        for value in values[first + 1 : first + group.width]:
            vector += (combine(vector[-1], value),)
        before, inclusive = total, vector[-1]
        if group.threads > 1:
            inclusive = _scan_subgroup(op, inclusive)
            exclusive = pairs.where(group.thread() > 0, pairs.shuffle(inclusive, group.thread() - 1), identity)
            before, inclusive = combine(before, exclusive), pairs.shuffle(inclusive, group.threads - 1)
        prefixes += tuple(combine(before, value) for value in vector)
        total = combine(total, inclusive)
    return prefixes, total


def _scan_subgroup(op: Reducer, state: Any) -> Any:
    """A Kogge-Stone scan: `[a, b, c, d]` becomes `[a, ab, bc, cd]`, and then `[a, ab, abc, abcd]`."""
    if is_plain_sum(op):
        return kp.subgroup_scan(state)
    lane = kp.subgroup_lane()
    for power in kp.unroll(range(kp.subgroup_size().bit_length() - 1)):
        earlier = pairs.shuffle(state, lane - (1 << power))
        state = pairs.where(lane >= 1 << power, op.combine(earlier, state), state)
    return state
