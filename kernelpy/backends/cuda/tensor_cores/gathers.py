"""Recognises the gathers that a producer can copy to a stage, a pack at a time.

x[rows, k + tile.columns(64)]
kp.where(is_inside, x[rows, k + tile.columns(64)], 0)      the copy fills in the zeros, as a convolution needs
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kernelpy.analysis.contiguity import Contiguity
from kernelpy.analysis.effects import use_counts, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import MaskedGather
from kernelpy.ir.traversal import computed_from, instructions
from kernelpy.ir.types import bool_
from kernelpy.passes.tiles.thread_local import is_thread_local


def conjuncts(mask: Value) -> list[Value]:
    """The tests that `&` joins in it. A test of rows and one of columns are far fewer values than their product."""
    if isinstance(mask, Instr) and mask.op is ops.AND and mask.shape:
        return [test for side in mask.args for test in conjuncts(side)]
    return [mask]


def needless_selects(program: Program, gathers: Iterable[MaskedGather]) -> Mapping[Value, Value]:
    """Those that keep an index in range where a copy reads nothing, each with the index that it has elsewhere."""
    uses, found = use_counts(program.body), dict[Value, Value]()
    for gather in gathers:
        pending = list(gather.load.indices)
        for value in pending:
            if isinstance(value, Instr) and value.shape and uses[value] == 1 and value.op.effect is Effect.NONE:
                pending += value.args if value.op in (ops.ADD, ops.MUL, ops.CAST) else ()
                if value.op is ops.SELECT and _is_implied(value.args[0], gather):
                    found[value] = value.args[1 if gather.keeps else 2]
    return found


def _is_implied(test: Value, gather: MaskedGather) -> bool:
    return test is gather.mask or (gather.keeps and set(conjuncts(test)) <= set(conjuncts(gather.mask)))


def copyable_gathers(program: Program) -> Mapping[Value, MaskedGather]:
    """Those whose last index alone changes within a pack, so that a pack may be a run of the array's elements."""
    found = {x: gather for x in instructions(program.body) if (gather := MaskedGather.of(x))}
    if not found:
        return {}
    written, uses = written_arrays(program.body), use_counts(program.body)
    analyses = {run: Contiguity(program, run) for run in {gather.run for gather in found.values()}}

    def can_copy(tile: Instr, gather: MaskedGather) -> bool:
        load, (*outer, last) = gather.load, gather.load.indices
        sources = (x for x in computed_from(load.indices, program.body) if isinstance(x, Instr))
        # Indices that come from a loaded matrix are the codes of a lookup table, and make no runs.
        is_lookup = any(x.op.effect is Effect.LOAD and min(x.shape, default=1) > 1 for x in sources)
        has_packs = load.buffer.has_aligned_rows and load.shape[1] % gather.run == 0 and load.dtype is not bool_
        has_runs = bool(last.shape) and all(map(analyses[gather.run].is_constant, outer)) and not is_lookup
        return has_packs and has_runs and (tile is load or uses[load] == 1) and is_thread_local(tile, written)

    return {tile: gather for tile, gather in found.items() if can_copy(tile, gather)}
