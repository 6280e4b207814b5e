"""Prefix sums and products within a tile."""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from kernelpy.lib import pairs
from kernelpy.lib.folds import Fold
from kernelpy.lib.teams import Team


def is_plain_sum(fold: Fold) -> bool:
    return fold.over_group is kp.group_sum


def nothing_of(fold: Fold) -> Any:
    """The identity, but such that combining with it keeps even the sign of a zero."""
    return fold.dtype(-0.0) if is_plain_sum(fold) else fold.identity


def scan_tile(team: Team, fold: Fold, nothing: Any, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """In a kernel, for one thread or a subgroup: this thread's prefixes within the tile, and the tile's total."""
    prefixes: tuple[Any, ...] = ()
    total, combine = nothing, fold.combine
    for first in kp.unroll(range(0, len(values), team.run)):
        own = values[first : first + 1]
        for value in values[first + 1 : first + team.run]:
            own += (combine(own[-1], value),)
        before, through = total, own[-1]
        if team.threads > 1:
            through = _over_subgroup(fold, through)
            earlier = pairs.where(team.thread() > 0, pairs.shuffle(through, team.thread() - 1), nothing)
            before, through = combine(before, earlier), pairs.shuffle(through, team.threads - 1)
        prefixes += tuple(combine(before, value) for value in own)
        total = combine(total, through)
    return prefixes, total


def _over_subgroup(fold: Fold, state: Any) -> Any:
    if is_plain_sum(fold):
        return kp.subgroup_scan(state)
    lane = kp.subgroup_lane()
    for power in kp.unroll(range(kp.subgroup_size().bit_length() - 1)):
        earlier = pairs.shuffle(state, lane - (1 << power))
        state = pairs.where(lane >= 1 << power, fold.combine(earlier, state), state)
    return state
