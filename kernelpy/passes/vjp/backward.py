"""The steps from a kernel's program to the plan of its backward pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.effects import buffers
from kernelpy.analysis.uniformity import check_collectives
from kernelpy.ir.nodes import Buffer, Program, Space
from kernelpy.passes.dead_code import remove_unused_work
from kernelpy.passes.jumps import remove_scopes
from kernelpy.passes.simplify import simplify
from kernelpy.passes.vjp.activity import answer_questions, find_active
from kernelpy.passes.vjp.checks import check_indices
from kernelpy.passes.vjp.exits import single_exits
from kernelpy.passes.vjp.in_place.driver import InPlace
from kernelpy.passes.vjp.plan import Plan
from kernelpy.passes.vjp.primal import prepare
from kernelpy.passes.vjp.replay import Replay
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.stencils import gather_stencils
from kernelpy.passes.vjp.sums import add_to_partial_sums
from kernelpy.passes.vjp.threads import ThreadReverse


def differentiate(forward: Program, request: Request, assumptions: Assumptions) -> tuple[Plan, Mapping[Buffer, float]]:
    """The plan, and for each gradient the largest grid for which it needs no partial sums.

    Its last stage, usually the only one, has the grid and the arrays of `forward`, which must include the request's.
    """
    if forward.workgroup is not None:
        check_collectives(remove_scopes(forward))
    plan, parameters = Plan(forward), buffers(forward.body, Space.GLOBAL)
    in_place = InPlace(prepare(replace(forward, arrays=tuple(parameters))), request, plan, assumptions)
    primal, records = single_exits(in_place.primal)
    active, replay = find_active(primal, request), Replay(primal, has_old_values=True)
    answer_questions(primal, active)
    replay.refuse_lost_gradients(active)
    reverse = ThreadReverse(replay, in_place.with_gradients(active), active, records, assumptions)
    body = reverse.run()
    backward = remove_unused_work(simplify(remove_unused_work(replace(primal, body=body))))
    replay.refuse_lost_values(backward)
    in_place.add_stages(backward)
    if not any(array in request.updated for array in reverse.request.outputs):  # no neighbour's work can be repeated
        backward = gather_stencils(backward)
    backward = add_to_partial_sums(backward, request.partial_sums, reverse.memory.private)
    backward = check_indices(replace(backward, arrays=forward.arrays, marks_derivatives=False))
    plan.stages.append(plan.on_forward_grid(backward))
    plan.drop_unused_temporaries()
    return plan, reverse.memory.most_threads
