"""Allocates shared memory: a ring of stages for each shared tile, as deep as there is room for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Mapping
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import For, Instr, Program, SharedLayout
from kernelpy.ir.traversal import instructions, loops, repeated_instructions
from kernelpy.ir.types import PACK_BYTES
from kernelpy.passes.tiles.indices import round_up

ALIGNMENT = 1024  # the swizzle takes bits of the address, and repeats after this many bytes
BARRIER_BYTES = 8
_USUAL_DEPTH, _MOST_DEPTH = 4, 6
# Outside a loop and inside one. A second copy outside serves the next thread of the grid. A converted tile has a stage
# that is being written, and two that products may still read.
_MAX_STAGES = {ops.WAIT: (2, _MOST_DEPTH), ops.CONVERT_LAYOUT: (1, 3)}
_MIN_PANELS = 2  # with one, a store would wait for each before it wrote the next

Hosts = Mapping[SharedLayout, SharedLayout]  # for each tile without a ring of its own, the one whose ring it uses


class Ring(NamedTuple):
    stages: int
    start: int
    stage_bytes: int
    barriers: int | None  # if a producer fills it: where each stage has one that says "full", and then one for "empty"


class Allocation(NamedTuple):
    rings: dict[SharedLayout, Ring]
    nbytes: int  # with room to align the start


def share_rings(program: Program, tiles: Container[SharedLayout]) -> Hosts:
    """The tiles of a later loop or an epilogue pass through the first loop's rings, which are idle by then."""
    outermost = (x for x in program.body if isinstance(x, For))
    copied = ([x.layout for x in instructions(loop.body) if x.op is ops.WAIT] for loop in outermost)
    first, *later = [own for each in copied if (own := [x for x in each if x and x in tiles])] or [[]]
    hosts = {guest: host for own in later for guest, host in zip(own, first, strict=False)}
    return hosts | {guest: first[0] for guest in _after_the_loops(program) if first and guest in tiles}


def _after_the_loops(program: Program) -> list[SharedLayout]:
    """The parts of an epilogue's operands: tiles of several rows that are copied after the last product."""
    tail = itertools.takewhile(lambda x: all(y.op is not ops.MMA for y in instructions([x])), reversed(program.body))
    waits = [x.layout for x in tail if isinstance(x, Instr) and x.op is ops.WAIT]
    return [layout for layout in reversed(waits) if layout and layout.shape[0] > 1]


def single_stages(program: Program, hosts: Hosts, *, has_producer: bool) -> Allocation:
    filled = {x.layout for x in instructions(program.body) if has_producer and x.op is ops.WAIT}
    return _laid_out(dict.fromkeys(_most_stages(program), 1), filled, hosts)


def usual_bytes(program: Program) -> int:
    """With rings of the usual depth in loops, and single stages outside."""
    stages = {layout: min(most, _USUAL_DEPTH) if most > 2 else 1 for layout, most in _most_stages(program).items()}
    guests = _after_the_loops(program)
    own = {layout: count for layout, count in stages.items() if layout not in guests}
    return _laid_out(own, own, {}).nbytes


def allocate(
    program: Program,
    room: int,
    panels: Mapping[SharedLayout, int],
    hosts: Hosts,
    *,
    fills_core: bool,
    is_persistent: bool,
) -> Allocation:
    """For a program with a producer. Each store has so many `panels`. Rings grow in the order of what they gain.

    Rings are deeper than usual only if no other workgroup could use the room.
    """
    most, filled = _most_stages(program), {x.layout for x in instructions(program.body) if x.op is ops.WAIT}
    most = {
        layout: count if count > 2 or (is_persistent and layout.shape[0] > 1) else 1 for layout, count in most.items()
    }
    stages = dict.fromkeys(most, 1)

    def grow(wanted: Mapping[SharedLayout, int]) -> bool:
        if fits := _laid_out({**stages, **wanted}, filled, hosts).nbytes <= room:
            stages.update(wanted)
        return fits

    def deepen(depth: int) -> bool:
        return grow({layout: max(stages[layout], min(depth, count)) for layout, count in most.items()})

    def stage_stores(limit: int) -> bool:
        return grow({layout: min(count, limit) for layout, count in panels.items()})

    grow({layout: 2 for layout, count in most.items() if count > 2})
    grow({hosts.get(layout, layout): 3 for layout in _held_longest(program) if layout in filled and most[layout] > 2})
    deepen(2)
    stage_stores(_MIN_PANELS)
    for depth in range(3, _USUAL_DEPTH + 1):
        deepen(depth)
    for limit in range(_MIN_PANELS, max(panels.values(), default=0)):
        stage_stores(limit + 1)
    for depth in range(_USUAL_DEPTH + 1, _MOST_DEPTH + 1) if fills_core else ():
        deepen(depth)
    return _laid_out(stages, filled, hosts)


def _held_longest(program: Program) -> list[SharedLayout]:
    """The tiles that both the first and the last product of a loop read, which need a stage more."""
    each = ([x for x in loop.body if isinstance(x, Instr) and x.op is ops.MMA] for loop in loops(program.body))
    return [x.layout for own in each if len(own) > 1 for x in own[0].args if x.layout and x in own[-1].args]


def _most_stages(program: Program) -> dict[SharedLayout, int]:
    repeated, made = repeated_instructions(program.body), instructions(program.body)
    return {x.layout: _MAX_STAGES[x.op][x in repeated] for x in made if x.layout and x.op in _MAX_STAGES}


def _laid_out(stages: Mapping[SharedLayout, int], filled: Container[SharedLayout | None], hosts: Hosts) -> Allocation:
    """The rings that a producer fills have barriers."""
    rings, end = {}, 0
    for layout in sorted((x for x in stages if x not in hosts), key=lambda x: x.shape[0] == 1):
        tiles = [layout, *(guest for guest, host in hosts.items() if host is layout)]
        alignment = ALIGNMENT if layout.shape[0] > 1 else PACK_BYTES  # a single row has no swizzle
        stage_bytes = round_up(max(math.prod(x.shape) * x.dtype.itemsize for x in tiles), alignment)
        rings[layout], end = Ring(stages[layout], end, stage_bytes, None), end + stages[layout] * stage_bytes
    for layout, ring in rings.items():
        if layout in filled:
            rings[layout], end = ring._replace(barriers=end), end + 2 * BARRIER_BYTES * ring.stages
    return Allocation(rings | {guest: rings[host] for guest, host in hosts.items()}, end + ALIGNMENT)
