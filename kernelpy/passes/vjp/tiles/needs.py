"""Finds the results of loops that are worth saving: those that a backward pass for every float would load."""

from __future__ import annotations

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.effects import buffers, params_used, written_arrays
from kernelpy.ir.nodes import Buffer, Param, Program, Space
from kernelpy.ir.types import DType, u32
from kernelpy.passes.vjp.plan import Plan
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.saving import stored_shape
from kernelpy.passes.vjp.terms import gradient_type
from kernelpy.passes.vjp.tiles.backward import reverse_tiles
from kernelpy.passes.vjp.tiles.results import SavedArray, list_results, store_results


def needed_results(forward: Program, assumptions: Assumptions) -> tuple[int, ...]:
    plan, written = Plan(forward), written_arrays(forward.body)

    def like(source: Buffer | Param, dtype: DType) -> Buffer:
        shape = source.shape if isinstance(source, Buffer) else ()
        return plan.temporary(source.name, dtype, [*map(plan.length, shape)])

    arrays = {
        at: SavedArray.of(plan.temporary(result.name, result.dtype, (plan.threads(), *stored_shape(result.shape))))
        for at, result in enumerate(list_results(forward))
    }
    sources: list[Buffer | Param] = [*forward.arrays, *params_used(forward.body)]
    gradients = {x: like(x, gradient_type(x.dtype)) for x in sources if x.dtype.is_float}
    inputs = {x: gradient for x, gradient in gradients.items() if x not in written}
    outputs = {x: gradients[x] for x in forward.arrays if x in written and x in gradients}
    request = Request(inputs, outputs, {x: like(x, u32) for x in outputs}, {})
    backward = reverse_tiles(store_results(forward, arrays), request, plan, assumptions).backward
    loaded = buffers(backward.body, Space.GLOBAL)
    return tuple(at for at, array in arrays.items() if array in loaded)
