"""What a kernel with tiles may not do."""

from __future__ import annotations

from kernelpy.analysis.effects import use_counts
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, For, If, Instr, Program, Space, Statement, broadcast
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions, operands, walk


def has_tiles(program: Program) -> bool:
    return any(instr.shape for instr in instructions(program.body))


def check_tiles(program: Program) -> None:
    uses = use_counts(program.body)
    for statement in walk(program.body):
        if problem := _problem(statement, program, is_used=statement in uses):
            raise CompileError(*problem, statement.where)


def _problem(statement: Statement, program: Program, *, is_used: bool) -> tuple[str, str] | None:
    takes_tile = any(operand.shape for operand in operands(statement))
    if isinstance(statement, If) and takes_tile:
        return "a tile is neither true nor false", "Choose for each element with kp.where, and combine with & and |."
    if isinstance(statement, For) and takes_tile:
        return "a tile cannot be a bound of a loop", "Use a single number."
    if not isinstance(statement, Instr):
        return None
    if statement.shape and program.workgroup is not None:
        return "a kernel with tiles cannot have a workgroup", "Leave workgroup= out: the compiler chooses it."
    if statement.op is ops.REPORT and takes_tile:
        return "a tile cannot be printed", "Store it in an array."
    if isinstance(statement.target, Buffer) and statement.target.space is Space.LOCAL:
        return "a kernel with tiles cannot have a local array", "Use a tile."
    if statement.op is ops.STORE and not _has_an_index_for_each(statement):
        return (
            f"a tile of shape {statement.args[-1].shape} does not fit the elements that these indices pick",
            "Write it with tile.store, or reduce it first.",
        )
    if statement.op.effect is Effect.ATOMIC and is_used:
        return "a kernel with tiles cannot use the old value of an atomic", "Do that in a kernel of its own."
    return None


def _has_an_index_for_each(store: Instr) -> bool:
    return not store.shape or store.shape == broadcast((1, 1), *(index.shape for index in store.args[:-1]))
