"""How much work a launch is, and so how the workers share it. Work is counted in additions, as an op's cost is."""

from __future__ import annotations

import math
from collections.abc import Callable

from kernelpy.analysis.effects import trip_count
from kernelpy.backends.cpu.polling import WORK_BETWEEN_POLLS
from kernelpy.ir.nodes import Block, For, Instr, Loop
from kernelpy.ir.traversal import blocks

MIN_SHARED_WORK = 1_000_000  # less is over before other workers could help
_MIN_GRAIN_WORK = 50_000
_GRAINS_PER_WORKER = 64


def work_per_thread(block: Block, iterations: Callable[[For | Loop], int | None] = trip_count) -> float:
    """It is infinite if a loop's length is unknown."""
    total = 0.0
    for statement in block:
        if isinstance(statement, Instr):
            total += statement.op.cost
        elif (count := iterations(statement) if isinstance(statement, For | Loop) else 1) != 0:
            total += (math.inf if count is None else count) * (
                1 + sum(work_per_thread(b, iterations) for b in blocks(statement))
            )
    return total


def largest_grain(unpolled_work_per_unit: int) -> int:
    """The pool polls between grains, so even a lone worker needs it for a grid that takes long."""
    return max(1, WORK_BETWEEN_POLLS // unpolled_work_per_unit)


def grain(units: int, work_per_unit: float, unpolled_work_per_unit: int, workers: int) -> int:
    """How many units a worker takes at a time."""
    least = max(1, int(_MIN_GRAIN_WORK / max(1.0, work_per_unit)))
    return min(max(least, units // (workers * _GRAINS_PER_WORKER)), largest_grain(unpolled_work_per_unit))
