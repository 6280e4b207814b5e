"""Allocates shared memory: a ring of stages for each shared tile, as deep as there is room for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import Program, SharedLayout
from kernelpy.ir.traversal import instructions, loops
from kernelpy.passes.tiles.indices import round_up

ALIGNMENT = 1024  # the swizzle takes bits of the address, and repeats after this many bytes
BARRIER_BYTES = 8
_USUAL_DEPTH, _MOST_DEPTH = 4, 6
# Outside a loop and inside one. A second copy outside serves the next thread of the grid. A converted tile has a stage
# that is being written, and two that products may still read.
_MAX_STAGES = {ops.WAIT: (2, _MOST_DEPTH), ops.CONVERT_LAYOUT: (1, 3)}
_MIN_PANELS = 2  # with one, a store would wait for each before it wrote the next


class Ring(NamedTuple):
    stages: int
    start: int
    stage_bytes: int
    barriers: int | None  # if a producer fills it: where each stage has one that says "full", and then one for "empty"


class Allocation(NamedTuple):
    rings: dict[SharedLayout, Ring]
    nbytes: int  # with room to align the start


def single_stages(program: Program, *, has_producer: bool) -> Allocation:
    return _laid_out(program, 1, {}, has_producer)


def allocate(program: Program, room: int, panels: Mapping[SharedLayout, int], *, fills_core: bool) -> Allocation:
    """For a program with a producer. Loads come first, and then the stores, each of which has so many `panels`.

    Rings are deeper than usual only if no other workgroup could use the room.
    """

    def fits(depth: int, stores: Mapping[SharedLayout, int]) -> bool:
        return _laid_out(program, depth, stores, True).nbytes <= room

    depth = next(depth for depth in range(_USUAL_DEPTH, 0, -1) if fits(depth, {}))
    limits = range(max([_MIN_PANELS, *panels.values()]), _MIN_PANELS - 1, -1)
    options = ({layout: min(count, limit) for layout, count in panels.items()} for limit in limits)
    stores = next((option for option in options if fits(depth, option)), {})
    while fills_core and depth < _MOST_DEPTH and fits(depth + 1, stores):
        depth += 1
    return _laid_out(program, depth, stores, True)


def _laid_out(program: Program, depth: int, stores: Mapping[SharedLayout, int], has_producer: bool) -> Allocation:
    repeated = {instr for loop in loops(program.body) for instr in instructions(loop.body)}
    made = {x.layout: x for x in instructions(program.body) if x.layout and x.op in _MAX_STAGES}
    counts = {layout: min(depth, _MAX_STAGES[instr.op][instr in repeated]) for layout, instr in made.items()}
    rings, end = {}, 0
    for layout, stages in {**counts, **stores}.items():
        stage_bytes = round_up(math.prod(layout.shape) * layout.dtype.itemsize, ALIGNMENT)
        rings[layout], end = Ring(stages, end, stage_bytes, None), end + stages * stage_bytes
    for layout, instr in made.items():
        if has_producer and instr.op is ops.WAIT:
            rings[layout], end = rings[layout]._replace(barriers=end), end + 2 * BARRIER_BYTES * rings[layout].stages
    return Allocation(rings, end + ALIGNMENT)
