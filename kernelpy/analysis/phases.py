"""Finds which accesses the threads of a workgroup may make in one *phase*: the time from one barrier to the next.

Needs a program without scopes.
"""

from __future__ import annotations

from collections import defaultdict

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Breakable, If, Instr, Program, Statement

Openers = frozenset[Instr | None]  # the barriers that may have been the last; None is the kernel's start


class Phases:
    def __init__(self, program: Program) -> None:
        self._openers: defaultdict[Statement, Openers] = defaultdict(frozenset)
        self._at_end: dict[Breakable, Openers] = {}
        self._at_breaks: defaultdict[Breakable, Openers] = defaultdict(frozenset)
        self._follow(program.body, frozenset([None]))

    def may_overlap(self, a: Instr, b: Instr) -> bool:
        """Every thread passes the same barriers, so those in one phase have the same one behind them."""
        return not self._openers[a].isdisjoint(self._openers[b])

    def openers(self, access: Instr) -> Openers:
        return self._openers[access]

    def _follow(self, block: Block, openers: Openers) -> Openers:
        for statement in block:
            if isinstance(statement, Instr):
                self._openers[statement] |= openers
                openers = frozenset([statement]) if statement.op is ops.BARRIER else openers
            elif isinstance(statement, If):
                openers = self._follow(statement.then, openers) | self._follow(statement.otherwise, openers)
            elif isinstance(statement, Break):
                self._at_breaks[statement.target] |= openers
                return frozenset()
            else:
                if statement not in self._at_end:
                    self._at_end[statement] = self._follow(statement.body, frozenset())
                openers |= self._at_end[statement]
                self._follow(statement.body, openers)
                openers |= self._at_breaks[statement]
        return openers


def are_in_step(loop: Breakable, a: Statement, b: Statement) -> bool:
    """Whether threads that run two statements of a loop's body in one phase are in the same iteration."""
    first, last = sorted(map(loop.body.index, (a, b)))
    barriers = [at for at, each in enumerate(loop.body) if isinstance(each, Instr) and each.op is ops.BARRIER]
    return bool(barriers) and not any(first < at < last for at in barriers)
