"""Removes code that cannot affect memory, a report, or whether the thread ends."""

from __future__ import annotations

from collections import defaultdict

from kernelpy.errors import is_ours
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Buffer, For, Instr, Loop, Message, Program, Space, Statement
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import blocks, instructions, operands, reachable, walk
from kernelpy.ir.types import void

_REMOVABLE = (Effect.NONE, Effect.CELL, Effect.LOAD)

Needs = defaultdict[object, list[object]]


def remove_dead_code(program: Program) -> Program:
    return _keeping(program, [s for s in walk(program.body) if _matters(s)], _needs(program.body))


def remove_unused_work(program: Program) -> Program:
    """A stronger form for recomputed code, which has already run and so is known to end and to pass its assertions.

    This also drops whole loops, group operations, and writes to shared and local arrays that nothing reads.
    """
    needs = _needs(program.body)
    roots: list[Statement] = []
    for statement in walk(program.body):
        if isinstance(statement, Loop):  # an assertion may be its only exit
            needs[statement] += [inner for inner in walk(statement.body) if _is_assertion(inner)]
        elif isinstance(statement, Instr):
            if isinstance(buffer := statement.target, Buffer) and buffer.space is not Space.GLOBAL:
                if statement.op.effect is not Effect.STORE:
                    needs[statement].append(buffer)
                if statement.op.effect is not Effect.LOAD:
                    needs[buffer].append(statement)
            elif (_matters(statement) and statement.dtype is void) or statement.op.effect is Effect.ATOMIC:
                roots += [] if _is_assertion(statement) else [statement]
    return _keeping(program, roots, needs)


def may_report(program: Program) -> bool:
    """False if its only checks are those of our own code, on indices that depend on no element of an argument."""
    reports = [x for x in instructions(program.body) if isinstance(x.target, Message)]
    if any(x.message.error is not IndexError or x.message.is_explicit or not is_ours(x.where) for x in reports):
        return True
    needed = reachable(reports, _needs(program.body))
    return any(isinstance(x, Instr) and x.op.effect in (Effect.LOAD, Effect.ATOMIC) for x in needed)


def _matters(statement: Statement) -> bool:
    return statement.op.effect not in _REMOVABLE if isinstance(statement, Instr) else isinstance(statement, Loop)


def _is_assertion(statement: Statement) -> bool:
    return isinstance(statement, Instr) and statement.op is ops.CHECK and statement.message.is_explicit


def _needs(body: Block) -> Needs:
    needs: Needs = defaultdict(list)

    def connect(block: Block, parent: Statement | None) -> None:
        for statement in block:
            needs[statement] += [*operands(statement), parent] if parent else operands(statement)
            if isinstance(statement, Instr):
                if statement.op is ops.READ:
                    needs[statement].append(statement.cell)
                elif statement.op.effect is Effect.CELL:
                    needs[statement.cell].append(statement)
            elif isinstance(statement, Break):
                needs[statement.target].append(statement)
            elif isinstance(statement, For):
                needs[statement.index].append(statement)
            for inner in blocks(statement):
                connect(inner, statement)

    connect(body, None)
    return needs


def _keeping(program: Program, roots: list[Statement], needs: Needs) -> Program:
    return _KeepLive(program, reachable(roots, needs)).run()


class _KeepLive(Rewriter):
    def __init__(self, program: Program, live: set[object]) -> None:
        super().__init__(program)
        self.live = live

    def block(self, block: Block) -> None:
        super().block([statement for statement in block if statement in self.live])
