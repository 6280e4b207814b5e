"""Chooses the arrays whose updates are combined, and lays out a workgroup's work around them."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from kernelpy.analysis.effects import buffers, commuting_updates, memory_bytes, use_counts
from kernelpy.analysis.uniformity import within_workgroup
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, For, Id, If, Instr, Position, Program, Space, Statement, Value, const
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.traversal import instructions, with_controls
from kernelpy.passes.combining.tables import Table, update_tables
from kernelpy.passes.combining.warps import combine_in_warps
from kernelpy.passes.linear_grid import DEFAULT_THREADS, LinearGrid
from kernelpy.passes.simplify import simplify
from kernelpy.passes.target import Target

_CORE_THREADS, _CORE_GROUPS = 2048, 32  # what a multiprocessor holds at once
_SCRATCH_BYTES = 64  # of shared memory, which a shader may need to keep its barriers uniform
_FEWEST_CORE_THREADS = 768  # with fewer, a multiprocessor waits for memory


def make_room_for_tables(program: Program, target: Target) -> Program:
    """Keeps the small arrays whose tables fit, and no more coarsening than leaves threads enough beside them."""
    uses, updates = use_counts(program.body), contended_updates(program)
    atomics = (instr for instr in instructions(program.body) if instr.op.effect is Effect.ATOMIC)
    if any(instr in uses and instr.buffer.space is Space.GLOBAL for instr in atomics):
        return replace(program, small_arrays={})  # a workgroup may wait for another, which would never get its turn
    kept, most, nbytes = {}, program.most_coarsening, memory_bytes(program.body, Space.SHARED)
    for array, size in sorted(program.small_arrays.items(), key=lambda pair: pair[1]):
        nbytes += Table(array, updates[array], size, 1).nbytes
        threads = target.core_shared_bytes // nbytes * math.prod(program.workgroup or (DEFAULT_THREADS,))
        if nbytes + _SCRATCH_BYTES > target.shared_bytes or threads < _FEWEST_CORE_THREADS:
            break
        kept[array] = size
        if program.workgroup:
            most = min(most, 1 << (threads // _FEWEST_CORE_THREADS).bit_length() - 1)
    return replace(program, small_arrays=kept, most_coarsening=most)


def combine_updates(program: Program, target: Target) -> Program:
    """If it combines any, it also makes the grid linear."""
    updates = contended_updates(program)
    small = {array: size for array, size in program.small_arrays.items() if array in updates}
    tables = [Table(array, updates[array], size, program.coarsening) for array, size in small.items()]
    b, grid, warp_size = Builder(), LinearGrid(program, target), target.shuffle_width
    has_warps = bool(updates) and warp_size > 1 and grid.threads % warp_size == 0 and not target.proves_uniformity
    if not tables and not has_warps:
        return program
    # Shuffles need every thread of the workgroup, so a loop can have them only where the grid fills the workgroup.
    is_peeled = has_warps and _updates_in_a_uniform_loop(program, updates)
    groups = _resident_groups(program, tables, grid.threads, target) if tables else 0
    if tables:
        _take_turns(b, grid, groups, is_peeled)
    else:
        grid.emit(b, grid.group, is_peeled)
    program = simplify(replace(grid.program(b.block), resident_groups=groups))
    if has_warps:
        program = combine_in_warps(program, updates, small, grid.thread, warp_size)
    return update_tables(program, tables, grid.thread)


def contended_updates(program: Program) -> dict[Buffer, Op]:
    """The atomic op of each array whose updates commute, unless only one thread of a workgroup makes them."""
    frequent = {
        instr.target
        for instr, controls in with_controls(program.body)
        if instr.op.effect is Effect.ATOMIC and not any(map(_picks_one_thread, controls))
    }
    updates = commuting_updates(program).items()
    return {array: op for array, op in updates if array in frequent and array.dtype.bits >= 32}


def _updates_in_a_uniform_loop(program: Program, updates: Container[object]) -> bool:
    divergence = within_workgroup(program)
    return any(
        isinstance(control, For) and not any(each in divergence for each in controls[:depth])
        for instr, controls in with_controls(program.body)
        if instr.target in updates
        for depth, control in enumerate(controls, 1)
    )


def _picks_one_thread(control: Statement) -> bool:
    test = control.condition if isinstance(control, If) and not control.otherwise else None
    compared = test.args if isinstance(test, Instr) and test.op is ops.EQ else ()
    return any(isinstance(value, Position) and value.id is Id.LOCAL for value in compared)


def _resident_groups(program: Program, tables: Sequence[Table], threads: int, target: Target) -> int:
    """With any more, the last would run on a GPU that is mostly idle."""
    nbytes = memory_bytes(program.body, Space.SHARED) + sum(table.nbytes for table in tables)
    in_a_core = min(target.core_shared_bytes // nbytes, _CORE_THREADS // threads, _CORE_GROUPS)
    return max(program.resident_threads * in_a_core // _CORE_THREADS, 2)


def _take_turns(b: Builder, grid: LinearGrid, groups: int, is_peeled: bool) -> None:
    """A table pays only if it takes many updates, so a few workgroups do the work of all."""
    first, stride = grid.group, const(grid.group.dtype, groups)
    stop = b.emit(ops.SELECT, b.emit(ops.LT, first, stride), grid.count_groups(b), 0)
    loop = b.add(For(Value(first.dtype, name="group"), first, stop, stride))
    with b.inside(loop.body):
        grid.emit(b, loop.index, is_peeled)
        if buffers(loop.body, Space.SHARED):
            b.emit(ops.SHARED_BARRIER)
