"""The steps from a kernel's program to its backward program."""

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
from kernelpy.passes.vjp.activity import find_active
from kernelpy.passes.vjp.checks import check_indices
from kernelpy.passes.vjp.exits import single_exits
from kernelpy.passes.vjp.primal import prepare
from kernelpy.passes.vjp.replay import Replay
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.stencils import gather_stencils
from kernelpy.passes.vjp.sums import add_to_partial_sums
from kernelpy.passes.vjp.threads import ThreadReverse


def differentiate(
    forward: Program, request: Request, assumptions: Assumptions
) -> tuple[Program, Mapping[Buffer, float]]:
    """The backward program, and for each gradient the largest grid for which it needs no partial sums.

    The program has the grid and the arrays of `forward`, which must include those of the request.
    """
    if forward.workgroup is not None:
        check_collectives(remove_scopes(forward))
    parameters = buffers(forward.body, Space.GLOBAL)
    primal, records = single_exits(prepare(replace(forward, arrays=tuple(parameters))))
    active, replay = find_active(primal, request), Replay(primal)
    replay.refuse_lost_gradients(active)
    reverse = ThreadReverse(replay, request, active, records, assumptions)
    body = reverse.run()
    backward = remove_unused_work(simplify(remove_unused_work(replace(primal, body=body))))
    replay.refuse_lost_values(backward)
    backward = add_to_partial_sums(gather_stencils(backward), request.partial_sums, reverse.memory.private)
    return check_indices(replace(backward, arrays=forward.arrays, marks_derivatives=False)), reverse.memory.most_threads
