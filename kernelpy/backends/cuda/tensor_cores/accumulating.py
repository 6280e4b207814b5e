"""Leaves it to memory to add a tile to an array, so that no thread waits for the old values or holds them.

store y, cast(cast(load y) + x)   ->   atomic_add y, cast(x)

That rounds `x` by itself, and flushes subnormals, so the addition must be one of fast maths.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelpy.analysis.effects import accesses_by_buffer, use_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot
from kernelpy.ir.traversal import all_blocks, instructions, loops
from kernelpy.ir.types import f32, void
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.tiles.window import is_masked, is_of_whole_matrix


def add_in_memory(program: Program) -> Program:
    uses, blocks, rewriter = use_counts(program.body), all_blocks(program.body), _AddInMemory(program)
    # Beside a loop's products, the addresses would take too many registers.
    busy = (x.body for x in loops(program.body) if any(isinstance(y, Instr) and y.op is ops.TILE_DOT for y in x.body))
    crowded = {instr for body in busy for instr in instructions(body)}
    for array, accesses in accesses_by_buffer(program.body).items():
        if [x.op for x in accesses] != [ops.TILE_LOAD, ops.TILE_STORE] or not array.has_aligned_rows:
            continue
        load, store = accesses
        read, written = Access.of(load.args), Access.of(store.args)
        is_plain = is_of_whole_matrix(store) and not is_masked(store) and (array.dtype is f32 or array.dtype.is_half)
        is_same = replace(read, value=written.value) == written and any(load in x and store in x for x in blocks)
        total = _uncast(written.value)
        old = next((x for x in _terms(total, program) if _uncast(x) is load), None)
        is_only_use = old and all(uses[x] == 1 for x in (load, old, total, written.value))
        if old and is_only_use and is_plain and is_same and store not in crowded:
            rewriter.dropped.add(old)
            rewriter.stores.add(store)
    return remove_dead_code(rewriter.run()) if rewriter.stores else program


def _terms(total: Value, program: Program) -> Sequence[Value]:
    """Those that fast maths allows to be added last."""
    if not isinstance(total, Instr) or total.dtype is not f32:
        return ()
    if total.op is ops.TILE_DOT and program.fast_math:
        return [Dot.of(total.args).addend]
    return total.args if total.op is ops.ADD and total.fast and len({x.shape for x in total.args}) == 1 else ()


def _uncast(value: Value) -> Value:
    """The f32 that a half is rounded from, or the reverse."""
    source = value.args[0] if isinstance(value, Instr) and value.op is ops.CAST else value
    pairs = (value.dtype, source.dtype), (source.dtype, value.dtype)
    return source if any(wide is f32 and narrow.is_half for wide, narrow in pairs) else value


class _AddInMemory(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.dropped: set[Value] = set()  # the old values
        self.stores: set[Instr] = set()

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.stores:
            return self.b.instruction(ops.TILE_ATOMIC_ADD, args, void, instr.buffer)
        if self.dropped.isdisjoint(instr.args):
            return super().instr(instr, args)
        if instr.op is ops.ADD:
            return args[instr.args[0] in self.dropped]
        return super().instr(instr, replace(Dot.of(args), addend=const(f32, 0)).args())
