"""Allocates shared memory: a ring of stages for each shared tile, as deep as there is room for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import Program, SharedLayout
from kernelpy.ir.traversal import instructions, loops
from kernelpy.passes.tiles.indices import round_up

ALIGNMENT = 1024  # the swizzle takes bits of the address, and repeats after this many bytes
BARRIER_BYTES = 8
# Outside a loop and inside one. A second copy outside serves the next thread of the grid. A converted tile has a stage
# that is being written, and two that products may still read.
_MAX_STAGES = {ops.WAIT: (2, 4), ops.CONVERT_LAYOUT: (1, 3)}
_DEPTHS_BESIDE_PANELS, _MIN_PANELS = (4, 3), 2


class Ring(NamedTuple):
    stages: int
    start: int
    stage_bytes: int
    barriers: int | None  # if a producer fills it: where each stage has one that says "full", and then one for "empty"


class Allocation(NamedTuple):
    rings: dict[SharedLayout, Ring]
    nbytes: int  # with room to align the start


def allocate(program: Program, room: int, *, has_producer: bool) -> Allocation:
    """The deepest rings that fit, or else single stages, which then take more than `room`."""
    options = (
        _with_depth(program, depth, has_producer) for depth in range(_MAX_STAGES[ops.WAIT][1], 1, -1) if has_producer
    )
    return next((option for option in options if option.nbytes <= room), _with_depth(program, 1, has_producer))


def allocate_with_panels(program: Program, room: int, panels: Mapping[SharedLayout, int]) -> Allocation | None:
    """As `allocate`, with rings for stores too, which would like so many panels. None if that starves the loads."""
    most = max(panels.values(), default=0)
    for depth, limit in itertools.product(_DEPTHS_BESIDE_PANELS, range(most, min(most, _MIN_PANELS) - 1, -1)):
        rings, end = {}, 0
        for layout, count in panels.items():
            rings[layout] = Ring(min(count, limit), end, math.prod(layout.shape) * layout.dtype.itemsize, None)
            end += rings[layout].stages * rings[layout].stage_bytes
        option = _with_depth(program, depth, True, end)
        if panels and option.nbytes <= room:
            return option._replace(rings=option.rings | rings)
    return None


def _with_depth(program: Program, depth: int, has_producer: bool, end: int = 0) -> Allocation:
    repeated = {instr for loop in loops(program.body) for instr in instructions(loop.body)}
    rings = {}
    made = {x.layout: x for x in instructions(program.body) if x.layout and x.op in (ops.WAIT, ops.CONVERT_LAYOUT)}
    for layout, instr in made.items():
        stages = min(depth, _MAX_STAGES[instr.op][instr in repeated])
        stage_bytes = round_up(math.prod(layout.shape) * layout.dtype.itemsize, ALIGNMENT)
        rings[layout], end = Ring(stages, end, stage_bytes, None), end + stages * stage_bytes
    for layout, instr in made.items():
        if has_producer and instr.op is ops.WAIT:
            rings[layout], end = rings[layout]._replace(barriers=end), end + 2 * BARRIER_BYTES * rings[layout].stages
    return Allocation(rings, end + ALIGNMENT)
