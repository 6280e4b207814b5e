"""Removes what has no bearing on memory, on a report or on whether the thread ends."""

from __future__ import annotations

from collections import defaultdict

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Cell, For, Instr, Loop, Program, Statement, Value, blocks, operands
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter

_REMOVABLE = (Effect.NONE, Effect.CELL, Effect.LOAD)


def remove_dead_code(program: Program) -> Program:
    return _Sweep(program, _live(program.body)).run()


def _live(body: Block) -> set[object]:
    needs: defaultdict[object, list[Statement | Value | Cell]] = defaultdict(list)
    pending: list[object] = []

    def connect(block: Block, parent: Statement | None) -> None:
        for statement in block:
            needs[statement] += [*operands(statement), parent] if parent else operands(statement)
            if isinstance(statement, Instr):
                if statement.op is ops.READ:
                    needs[statement].append(statement.cell)
                elif statement.op.effect is Effect.CELL:
                    needs[statement.cell].append(statement)
                elif statement.op.effect not in _REMOVABLE:
                    pending.append(statement)
            elif isinstance(statement, Break):
                needs[statement.target].append(statement)
            elif isinstance(statement, Loop):
                pending.append(statement)
            elif isinstance(statement, For):
                needs[statement.index].append(statement)
            for inner in blocks(statement):
                connect(inner, statement)

    connect(body, None)
    live = set(pending)
    while pending:
        for needed in needs[pending.pop()]:
            if needed not in live:
                live.add(needed)
                pending.append(needed)
    return live


class _Sweep(Rewriter):
    def __init__(self, program: Program, live: set[object]) -> None:
        super().__init__(program)
        self.live = live

    def block(self, block: Block) -> None:
        super().block([statement for statement in block if statement in self.live])
