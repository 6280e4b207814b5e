"""The steps from a tile kernel's program to the plan of its backward pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.effects import buffers
from kernelpy.ir.nodes import Buffer, Program, Space
from kernelpy.passes.dead_code import remove_unused_work
from kernelpy.passes.jumps import remove_scopes
from kernelpy.passes.simplify import simplify
from kernelpy.passes.tiles.rules import check_tiles
from kernelpy.passes.vjp.activity import find_active
from kernelpy.passes.vjp.checks import check_indices
from kernelpy.passes.vjp.exits import single_exits
from kernelpy.passes.vjp.plan import Plan
from kernelpy.passes.vjp.primal import prepare
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.tiles.additions import Additions, find_read_once, lower_additions, refuse_narrow_sums
from kernelpy.passes.vjp.tiles.cells import coalesce_cells
from kernelpy.passes.vjp.tiles.claims import Claim, Outputs
from kernelpy.passes.vjp.tiles.footprints import Footprints
from kernelpy.passes.vjp.tiles.interchange import interchange
from kernelpy.passes.vjp.tiles.results import ReplayFromSaved
from kernelpy.passes.vjp.tiles.reverse import TileReverse
from kernelpy.passes.vjp.tiles.running_maxima import fix_running_maxima
from kernelpy.passes.vjp.tiles.scratch import move_local_arrays
from kernelpy.passes.vjp.tiles.shapes import drop_spreading
from kernelpy.passes.vjp.tiles.turns import sum_in_turns


class Reversed(NamedTuple):
    primal: Program
    backward: Program  # all of it, before it is split into stages
    outputs: Outputs
    read_once: set[Buffer]


def differentiate_tiles(
    forward: Program, request: Request, assumptions: Assumptions
) -> tuple[Plan, Mapping[Buffer, float]]:
    """The plan, and for each gradient the largest grid for which it needs no partial sums."""
    plan = Plan(forward)
    primal, backward, outputs, read_once = reverse_tiles(forward, request, plan, assumptions)
    stages = interchange(backward, request.inputs.values(), plan, assumptions, read_once)
    if outputs.overwritten:
        claim = Claim(primal, request, outputs.overwritten)
        stages.insert(0, plan.on_forward_grid(_tidy(claim.run())))
        claim.refuse_lost_values(stages[0].program)
    stages = [stage._replace(program=_tidy(stage.program)) for stage in stages]
    stages = [stage for stage in stages if stage.program.body] or stages[-1:]

    additions = [Additions(x.program, request, Footprints(x, plan, assumptions), read_once) for x in stages]
    refuse_narrow_sums(request, additions, read_once)
    most_threads: dict[Buffer, float] = {}
    for stage, adding in zip(stages, additions, strict=True):
        for gradient, sharing in adding.sharing.items():
            most_threads[gradient] = min(sharing.most_threads, most_threads.get(gradient, math.inf))
        summed = sum_in_turns(stage, plan, assumptions)
        program = lower_additions(summed.program, request, adding.sharing)
        program = check_indices(replace(program, arrays=forward.arrays, marks_derivatives=False))
        plan.stages.append(move_local_arrays(summed._replace(program=program), plan))
    plan.drop_unused_temporaries()
    return plan, most_threads


def reverse_tiles(forward: Program, request: Request, plan: Plan, assumptions: Assumptions) -> Reversed:
    check_tiles(remove_scopes(forward))
    primal = prepare(replace(forward, arrays=tuple(buffers(forward.body, Space.GLOBAL))))
    primal, records = single_exits(fix_running_maxima(coalesce_cells(primal), request))
    active, replay = find_active(primal, request), ReplayFromSaved(primal)
    replay.refuse_lost_gradients(active)
    footprints = Footprints(plan.on_forward_grid(primal), plan, assumptions)
    outputs, read_once = Outputs(primal, request, footprints), find_read_once(primal, request, active, footprints)
    reverse = TileReverse(replay, outputs, active, records, footprints.iterations)
    backward = _tidy(replace(primal, body=reverse.run()))
    replay.refuse_lost_values(backward)
    return Reversed(primal, backward, outputs, read_once)


def _tidy(program: Program) -> Program:
    return remove_unused_work(simplify(drop_spreading(simplify(remove_unused_work(program)))))
