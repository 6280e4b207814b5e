"""Finds which accesses the threads of a workgroup may make in one *phase*: the time from one barrier to the next.

Needs a program without scopes.
"""

from __future__ import annotations

from collections import defaultdict

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Breakable, If, Instr, Program, Statement

LastBarriers = frozenset[Instr | None]  # the barriers that may have been the last; None is the kernel's start


class Phases:
    def __init__(self, program: Program) -> None:
        self._last_barriers: defaultdict[Statement, LastBarriers] = defaultdict(frozenset)
        self._at_end: dict[Breakable, LastBarriers] = {}
        self._at_breaks: defaultdict[Breakable, LastBarriers] = defaultdict(frozenset)
        self._follow(program.body, frozenset([None]))

    def may_overlap(self, a: Instr, b: Instr) -> bool:
        """Every thread passes the same barriers, so two accesses in one phase follow the same barrier."""
        return not self._last_barriers[a].isdisjoint(self._last_barriers[b])

    def last_barriers(self, access: Instr) -> LastBarriers:
        return self._last_barriers[access]

    def _follow(self, block: Block, last_barriers: LastBarriers) -> LastBarriers:
        for statement in block:
            if isinstance(statement, Instr):
                self._last_barriers[statement] |= last_barriers
                last_barriers = frozenset([statement]) if statement.op is ops.BARRIER else last_barriers
            elif isinstance(statement, If):
                last_barriers = self._follow(statement.then, last_barriers) | self._follow(
                    statement.otherwise, last_barriers
                )
            elif isinstance(statement, Break):
                self._at_breaks[statement.target] |= last_barriers
                return frozenset()
            else:
                if statement not in self._at_end:
                    self._at_end[statement] = self._follow(statement.body, frozenset())
                last_barriers |= self._at_end[statement]
                self._follow(statement.body, last_barriers)
                last_barriers |= self._at_breaks[statement]
        return last_barriers


def are_in_same_iteration(loop: Breakable, a: Statement, b: Statement) -> bool:
    """Whether threads that run two statements of a loop's body in one phase are in the same iteration."""
    first, last = sorted(map(loop.body.index, (a, b)))
    barriers = [at for at, each in enumerate(loop.body) if isinstance(each, Instr) and each.op is ops.BARRIER]
    return bool(barriers) and not any(first < at < last for at in barriers)
