"""Leaves it to memory to add a tile to an array, so that no thread waits for the old values or holds them.

store y, cast(cast(load y) + x)   ->   atomic_add y, cast(x)

That rounds `x` by itself, and flushes subnormals, so the addition must be one of fast maths.
"""

from __future__ import annotations

from dataclasses import replace

from kernelpy.analysis.effects import accesses_by_buffer, use_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import all_blocks
from kernelpy.ir.types import f32, void
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.tiles.window import is_masked, is_of_whole_matrix


def add_in_memory(program: Program) -> Program:
    amounts, uses, blocks = {}, use_counts(program.body), all_blocks(program.body)
    for array, accesses in accesses_by_buffer(program.body).items():
        if [x.op for x in accesses] != [ops.TILE_LOAD, ops.TILE_STORE] or not array.has_aligned_rows:
            continue
        load, store = accesses
        read, written = Access.of(load.args), Access.of(store.args)
        is_plain = is_of_whole_matrix(store) and not is_masked(store) and (array.dtype is f32 or array.dtype.is_half)
        is_same = replace(read, value=written.value) == written and any(load in x and store in x for x in blocks)
        total = _uncast(written.value)
        if (
            is_plain
            and is_same
            and isinstance(total, Instr)
            and total.op is ops.ADD
            and total.fast
            and total.dtype is f32
        ):
            for old, amount in (total.args, total.args[::-1]):
                if _uncast(old) is load and all(uses[x] == 1 for x in (load, old, total, written.value)):
                    amounts[store] = amount
    return remove_dead_code(_AddInMemory(program, amounts).run()) if amounts else program


def _uncast(value: Value) -> Value:
    """The f32 that a half is rounded from, or the reverse."""
    source = value.args[0] if isinstance(value, Instr) and value.op is ops.CAST else value
    pairs = (value.dtype, source.dtype), (source.dtype, value.dtype)
    return source if any(wide is f32 and narrow.is_half for wide, narrow in pairs) else value


class _AddInMemory(Rewriter):
    def __init__(self, program: Program, amounts: dict[Instr, Value]) -> None:
        super().__init__(program)
        self.amounts = amounts

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.amounts:
            return super().instr(instr, args)
        amount = self.b.cast(self.value(self.amounts[instr]), instr.buffer.dtype)
        return self.b.instruction(
            ops.TILE_ATOMIC_ADD, replace(Access.of(args), value=amount).args(), void, instr.buffer
        )
