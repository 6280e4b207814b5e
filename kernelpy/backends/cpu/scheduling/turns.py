"""Marks the loop nests that the threads of a vector run one after another, each in code of its own kind."""

from __future__ import annotations

from collections.abc import Container

from kernelpy.backends.cpu.scheduling.schedule import TAKE_TURNS
from kernelpy.ir.nodes import Block, Breakable, For, If, Loop, Program, Statement
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import blocks
from kernelpy.ir.types import bool_


def nests(block: Block) -> list[For | Loop]:
    """The outermost loops."""
    found: list[For | Loop] = []
    for statement in block:
        if isinstance(statement, For | Loop):
            found.append(statement)
        elif isinstance(statement, If):
            found += [nest for side in blocks(statement) for nest in nests(side)]
    return found


def take_turns(program: Program, chosen: Container[Statement]) -> Program:
    return _TakeTurns(program, chosen).run()


class _TakeTurns(Rewriter):
    def __init__(self, program: Program, chosen: Container[Statement]) -> None:
        super().__init__(program)
        self.chosen = chosen

    def region(self, old: Breakable) -> None:
        if old not in self.chosen:
            return super().region(old)
        with self.b.when(self.b.emit(TAKE_TURNS, dtype=bool_)):
            super().region(old)
