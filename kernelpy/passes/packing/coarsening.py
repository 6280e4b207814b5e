"""Thread coarsening: decides whether one GPU thread should do the work of several neighbours, and of how many.

    out[i] = f(x[i])   ->   if i to i + 3 are all in range: p = load_pack(x, i); store_pack(out, i, f(p[0]), ...)
                            else: run the original body for each of them

Any interleaving of threads between barriers is one that the hardware could have chosen, so only profit is in question.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from kernelpy.analysis.effects import accesses_by_buffer, memory_bytes, trip_count
from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, For, Instr, Loop, Program, Space
from kernelpy.ir.ops import SUBGROUP_SIZE, Effect
from kernelpy.ir.traversal import instructions, loops, with_controls
from kernelpy.ir.types import PACK_BYTES
from kernelpy.ir.updates import updated_shape
from kernelpy.passes.packing.jamming import Jam
from kernelpy.passes.packing.neighbours import Neighbours
from kernelpy.passes.packing.ownership import has_one_writer_for_each_pack
from kernelpy.passes.packing.plans import Planner
from kernelpy.passes.packing.rows import SMALLEST_PACK_BYTES, Places, element_bytes, indices_of, unwrapped
from kernelpy.passes.target import Target

_MAX_COST = 2000  # beyond this a kernel is bound by arithmetic, and copies only cost compile time
_MAX_ROWS = 8  # in a run of a loop; a thread with more has enough loads in flight, and no registers to spare
_LONG_LOOP = 16  # iterations, which is also the guess for a loop whose length is unknown
_ATOMIC_ACCESSES = 32  # what it costs if a warp's atomics no longer share cache lines, or can no longer be combined
_SHARED_BYTES_PER_THREAD = 100  # with more, shared memory limits how many threads a multiprocessor holds


def coarsen_threads(program: Program, target: Target) -> Program:
    most = PACK_BYTES if is_elementwise(program) else program.most_coarsening
    if most == 1 or _may_wait(program):
        return program
    neighbours = Neighbours(program)
    found = _places(neighbours)
    count = min(most, min((place.row.lanes_in_a_pack for place in found.values()), default=1))
    cost = sum(instr.op.cost for instr in instructions(program.body) if neighbours.steps.of(instr) != 0)
    while count > 1 and not is_elementwise(program):
        if cost * count <= _MAX_COST and _divides_workgroup(program, count):
            break
        count //= 2
    if count == 1 or cost * count > _MAX_COST or not neighbours.can_jam(count):
        return program
    widths = _widths(neighbours, found, count, target)
    # In a loop, an index that might be negative is usually a flat one that is not, and its check would stay inside.
    planner = Planner(neighbours.rows, count, neighbours.alignment(count), widths, True, not loops(program.body))
    plans = filter(None, map(planner.plan, neighbours.runs(program.body)))
    if not _pays(program, neighbours, {access: place for plan in plans for access, place in plan.places.items()}):
        return program
    return replace(Jam(neighbours, planner, target.shuffle_width).run(), coarsening=count)


def is_elementwise(program: Program) -> bool:
    """Such a kernel gains at any size. Any other needs a launch with threads to spare."""
    return program.workgroup is None and not loops(program.body)


def packable_accesses(program: Program) -> Collection[Instr]:
    """Those that coarsening might turn into packs."""
    return () if _may_wait(program) else _places(Neighbours(program))


def _may_wait(program: Program) -> bool:
    """A thread in a `while` loop may be waiting for its neighbour."""
    return any(isinstance(loop, Loop) for loop in loops(program.body))


def _places(neighbours: Neighbours) -> Places:
    """Those of every run, before their alignment is known."""
    program = neighbours.program
    found = [neighbours.rows.find(run) for run in neighbours.runs(program.body)]
    if not is_elementwise(program) and any(len({place.row for place in some.values()}) > _MAX_ROWS for some in found):
        return {}
    return {access: place for some in found for access, place in some.items()}


def _divides_workgroup(program: Program, count: int) -> bool:
    if program.workgroup is None:
        return True
    threads = math.prod(program.workgroup) // count
    is_roomy = memory_bytes(program.body, Space.SHARED) <= _SHARED_BYTES_PER_THREAD * threads
    return not (program.workgroup[-1] % count or threads % SUBGROUP_SIZE) and is_roomy


def _pays(program: Program, neighbours: Neighbours, places: Places) -> bool:
    for loop in loops(program.body):  # a long one without packs would only lose threads
        if _iterations(loop) >= _LONG_LOOP and not any(instr in places for instr in instructions(loop.body)):
            return False
    gained = lost = 0
    for instr, controls in with_controls(program.body):
        times = math.prod(_iterations(control) for control in controls if isinstance(control, For))
        if instr in places:
            gained += times
        elif isinstance(instr.target, Buffer):
            lost += times * _loss(instr, neighbours.steps, times > 1, instr.target in program.small_arrays)
    return 0 < gained >= lost


def _loss(access: Instr, steps: Steps, is_in_a_loop: bool, has_table: bool) -> int:
    """An access that is not in a row coalesces worse after coarsening. This is how many packs that cancels."""
    indices = indices_of(access)[: len(updated_shape(access.buffer, access.op))]
    is_shared = all(steps.of(index) == 0 for index in indices)
    is_dense = any(steps.of(unwrapped(index, access.buffer)) for index in indices[-1:])
    if access.op.effect is Effect.ATOMIC:
        return _ATOMIC_ACCESSES if (is_dense and not has_table) or (is_shared and is_in_a_loop) else 1
    return 0 if is_shared else 2 if is_dense and is_in_a_loop and access.op is ops.STORE else 1


def _iterations(loop: For | Loop) -> int:
    count = trip_count(loop)
    return _LONG_LOOP if count is None else count


def _widths(neighbours: Neighbours, found: Places, count: int, target: Target) -> dict[Buffer, int]:
    """The elements in a pack, for each array that may move in packs."""
    widths = {}
    for buffer, accesses in accesses_by_buffer(neighbours.program.body).items():
        steps = [found[access].row.step for access in accesses if access in found]
        width = min((count * (step & -step) for step in steps), default=0)
        most_bytes, writes = PACK_BYTES, [access for access in accesses if access.op is not ops.LOAD]
        if width and writes and not target.mixes_access_widths:
            if any(write.op is not ops.STORE for write in writes):
                continue
            if not has_one_writer_for_each_pack(neighbours, writes, found, count, width):
                most_bytes = SMALLEST_PACK_BYTES
        width = min(width, most_bytes // element_bytes(buffer))
        if width > 1 and width * element_bytes(buffer) >= SMALLEST_PACK_BYTES:
            widths[buffer] = width
    return widths
