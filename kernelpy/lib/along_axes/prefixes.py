"""Prefix sums and products within a tile."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib import folds
from kernelpy.lib.folds import Fold, Function
from kernelpy.lib.teams import Team


@dataclass(frozen=True, eq=False)
class Scan:
    fold: Fold
    nothing: Any  # combining with it keeps even the sign of a zero
    over_subgroup: Function


@cache
def sums(working: kp.DType) -> Scan:
    return Scan(folds.summing(working), working(-0.0), kp.subgroup_scan)


@cache
def products(working: kp.DType) -> Scan:
    return Scan(folds.multiplying(working), working(1), _subgroup_products)


def _subgroup_products(value: Any) -> Any:
    lane = kp.subgroup_lane()
    for power in kp.unroll(range(kp.subgroup_size().bit_length() - 1)):
        earlier = kp.subgroup_shuffle(value, lane - (1 << power))
        value = kp.where(lane >= 1 << power, earlier * value, value)
    return value


def scan_tile(team: Team, scan: Scan, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """In a kernel, for one thread or a subgroup: this thread's prefixes within the tile, and the tile's total."""
    prefixes: tuple[Any, ...] = ()
    total, combine = scan.nothing, scan.fold.combine
    for first in kp.unroll(range(0, len(values), team.run)):
        own = values[first : first + 1]
        for value in values[first + 1 : first + team.run]:
            own += (combine(own[-1], value),)
        before, through = total, own[-1]
        if team.threads > 1:
            through = scan.over_subgroup(through)
            earlier = kp.where(team.thread() > 0, kp.subgroup_shuffle(through, team.thread() - 1), scan.nothing)
            before, through = combine(before, earlier), kp.subgroup_shuffle(through, team.threads - 1)
        prefixes += tuple(combine(before, value) for value in own)
        total = combine(total, through)
    return prefixes, total
