"""Finds the arrays that a kernel updates in place, and the writes that each of their loads may see."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from kernelpy.analysis.dependences import Dependences
from kernelpy.analysis.effects import buffers, spans_a_barrier, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, For, If, Instr, Loop, Program, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.passes.tiles.rules import has_tiles
from kernelpy.passes.vjp.primal import prepare

Sources = dict[Instr, list[Instr]]  # for each load, the writes that it may see


def updated_arrays(forward: Program) -> list[Buffer]:
    """Those that it writes, and whose old contents matter beyond being left alone or added to."""
    written, read = written_arrays(forward.body), buffers(forward.body, Space.GLOBAL, Effect.LOAD, Effect.ATOMIC)
    if has_tiles(forward) or {array.slot for array in written}.isdisjoint(array.slot for array in read):
        return []
    primal = prepare(replace(forward, arrays=tuple(buffers(forward.body, Space.GLOBAL))))
    accesses = accesses_by_slot(primal)

    def is_updated(array: Buffer) -> bool:
        used = [access.op for access in accesses.get(array.slot, ())]
        is_read = any(op is ops.LOAD or isinstance(op, AtomicUpdate) for op in used)
        return is_read or (ops.STORE in used and _adds_to_old_values(primal.body, array, False)[0])

    return list(filter(is_updated, written))


def _adds_to_old_values(block: Block, array: Buffer, is_stored: bool) -> tuple[bool, bool]:
    """Whether an addition may come before any store, and whether there has been a store by the end of the block.

    A store in a loop, or before a barrier, is taken to set the elements that are then added to.
    """
    adds, may_be_stored = False, is_stored
    for statement in block:
        has_store = array in buffers([statement], Space.GLOBAL, Effect.STORE)
        if isinstance(statement, If):
            sides = [_adds_to_old_values(side, array, is_stored) for side in (statement.then, statement.otherwise)]
            adds, is_stored = adds or any(side[0] for side in sides), all(side[1] for side in sides)
        elif isinstance(statement, For | Loop):
            first = next((instr for instr in instructions(statement.body) if instr.target is array), None)
            adds |= first is not None and first.op is not ops.STORE and not is_stored
            is_stored |= has_store
        elif isinstance(statement, Instr):
            adds |= statement.target is array and not has_store and not is_stored
            is_stored |= has_store or (may_be_stored and statement.op is ops.BARRIER)
        may_be_stored |= has_store
    return adds, is_stored


def accesses_by_slot(program: Program) -> dict[int, list[Instr]]:
    """To each argument that is written, under any of its names."""
    written = {array.slot for array in written_arrays(program.body)}
    accesses: defaultdict[int, list[Instr]] = defaultdict(list)
    for instr in instructions(program.body):
        if isinstance(instr.target, Buffer) and instr.target.space is Space.GLOBAL and instr.target.slot in written:
            accesses[instr.target.slot].append(instr)
    return dict(accesses)


def is_ordered_by_barriers(program: Program, accesses: list[Instr]) -> bool:
    """Whether the threads of a workgroup may take turns at an element."""
    names = {access.buffer for access in accesses}
    if len(names) > 1:
        return any(instr.op is ops.BARRIER for instr in instructions(program.body))
    return spans_a_barrier(program.body, names.pop())


def find_sources(accesses: list[Instr], dependences: Dependences) -> Sources:
    """It leaves out the loads that can see no write."""
    writes = [access for access in accesses if access.op is not ops.LOAD]
    loads = [access for access in accesses if access.op is ops.LOAD]
    return {load: seen for load in loads if (seen := [write for write in writes if dependences.may_see(load, write)])}


def split_atomic_updates(program: Program) -> Program:
    """Makes `x[j] *= v` a load and a store. That is right if no other thread updates `x[j]`, as `races` checks."""
    updates = {
        access
        for accesses in accesses_by_slot(program).values()
        for access in accesses
        if isinstance(access.op, AtomicUpdate) and not is_ordered_by_barriers(program, accesses)
    }
    return _Split(program, updates).run() if updates else program


class _Split(Rewriter):
    def __init__(self, program: Program, updates: set[Instr]) -> None:
        super().__init__(program)
        self.updates = updates

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.updates or not isinstance(instr.op, AtomicUpdate):
            return super().instr(instr, args)
        b, index = self.b, args[: len(instr.indices)]
        old = b.emit(ops.LOAD, *index, target=instr.buffer)
        b.emit(ops.STORE, *index, instr.op.emit(b, old, *args[len(index) :]), target=instr.buffer)
        return old
