"""Prepares a kernel's program to be differentiated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kernelpy.analysis.dependences import differ_in_a_constant
from kernelpy.analysis.effects import use_counts, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, Program, Space, Statement, Value, const
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import bool_
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.jumps import remove_scopes
from kernelpy.passes.simplify import clean_up
from kernelpy.passes.tiles.rules import has_tiles


def prepare(program: Program) -> Program:
    """Drops scopes, prints and bounds checks, and turns `out[i] += v` into an atomic, which needs no old value."""
    written = {array.slot for array in written_arrays(program.body)}
    # `simplify` takes an array that is listed, and not written under that name, to be constant.
    program = replace(program, arrays=tuple(array for array in program.arrays if array.slot not in written))
    program = _PlainUpdates(_DropReports(remove_scopes(program)).run()).run()
    program = clean_up(program)
    uses = use_counts(program.body)
    sums = {load: rest for block in all_blocks(program.body) for load, *rest in _find_sums(block, uses)}
    loads = (x for x in instructions(program.body) if x.op is ops.LOAD and x.buffer.space is Space.GLOBAL)
    # If the array is read elsewhere too, the replay must see each sum as it was rounded.
    reread = () if has_tiles(program) else {load.buffer.slot for load in loads if load not in sums}
    for load, (total, store) in sums.items():
        if load.buffer.slot not in reread:
            # The sum now starts from 0, so that the load is left unused.
            total.args = tuple(const(x.dtype, 0) if _uncast(x, uses) is load else x for x in total.args)
            store.op, store.dtype = ops.ATOMIC_ADD, store.buffer.dtype
    return remove_dead_code(program)


class _DropReports(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.effect is Effect.REPORT and not instr.message.is_explicit:
            return const(bool_, True)
        return super().instr(instr, args)


class _PlainUpdates(Rewriter):
    """Replaces an atomic update of a float with an access that has the same derivative, where there is one."""

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, op = self.b, instr.op
        if op is ops.ATOMIC_ADD_EXACT:
            return b.emit(ops.ATOMIC_ADD, *args, target=instr.buffer)
        if isinstance(op, AtomicUpdate) and instr.dtype.is_float:
            if op.combine in (ops.ADD, ops.SUB) and instr.buffer.space is Space.GLOBAL:
                amount = op.emit(b, const(instr.dtype, 0), args[-1])
                return b.emit(ops.ATOMIC_ADD, *args[:-1], amount, target=instr.buffer)
            if op.combine is ops.FLOORDIV:
                old = b.emit(ops.LOAD, *args[:-1], target=instr.buffer)
                return b.emit(ops.STORE, *args[:-1], op.emit(b, old, args[-1]), target=instr.buffer)
        return super().instr(instr, args)


def _find_sums(block: Block, uses: Counter[Value]) -> Iterator[tuple[Instr, Instr, Instr]]:
    """The load, the addition and the store of each."""
    loads: set[Instr] = set()  # of elements that nothing has written since
    for statement in block:
        if isinstance(statement, Instr):
            if statement.op is ops.LOAD and statement.buffer.space is Space.GLOBAL:
                loads.add(statement)
            elif statement.op is ops.STORE and (found := _sum_stored_by(statement, loads, uses)):
                yield *found, statement
        if slots := {array.slot for array in written_arrays([statement])}:
            loads = {load for load in loads if load.buffer.slot not in slots or _are_disjoint(load, statement)}


def _are_disjoint(load: Instr, write: Statement) -> bool:
    """For a vector `v`, `out[i] += v` loads all the components before it stores any, and they do not alias."""
    is_by_index = isinstance(write, Instr) and write.op.rule is not Rule.TILE and write.target is load.buffer
    return is_by_index and isinstance(write, Instr) and differ_in_a_constant(load, write)


def _sum_stored_by(store: Instr, loads: set[Instr], uses: Counter[Value]) -> tuple[Instr, Instr] | None:
    total = _uncast(store.args[-1], uses)
    if isinstance(total, Instr) and total.op in (ops.ADD, ops.SUB) and total.dtype.is_float and uses[total] == 1:
        for operand in total.args if total.op is ops.ADD else total.args[:1]:
            load = _uncast(operand, uses)
            is_own = isinstance(load, Instr) and load.target is store.buffer and load.indices == store.indices
            if isinstance(load, Instr) and is_own and load in loads and uses[load] == 1:
                return load, total
    return None


def _uncast(value: Value, uses: Counter[Value]) -> Value:
    is_cast = isinstance(value, Instr) and value.op is ops.CAST and uses[value] == 1
    return value.args[0] if is_cast and isinstance(value, Instr) and value.args[0].dtype.is_float else value
