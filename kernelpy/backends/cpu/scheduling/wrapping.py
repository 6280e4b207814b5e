"""Takes the wrap-around of a negative index off the path from one load to the next, in scalar code.

j = wrap(i, n); check(0 <= j < n)   ->   j = i
                                         if not 0 <= i < n:
                                             j = wrap(i, n); check(0 <= j < n)
"""

from __future__ import annotations

from kernelpy.backends.cpu.scheduling.schedule import RARE, slopes_along_loops
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, Program, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import bool_


def branch_on_wrapping(program: Program) -> Program:
    return _Branch(program).run()


class _Branch(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.in_lanes = slopes_along_loops(program)

    def block(self, block: Block) -> None:
        at = 0
        while at < len(block):
            match block[at : at + 3]:
                case [Instr(op=ops.WRAP) as wrap, Instr(op=ops.IN_RANGE) as test, Instr(op=ops.CHECK) as check] if (
                    test.args == (wrap, wrap.args[1]) and check.args[0] is test and wrap not in self.in_lanes
                ):
                    self.branch_around(wrap, test, check)
                    at += 3
                case _:
                    self.statement(block[at])
                    at += 1

    def branch_around(self, wrap: Instr, test: Instr, check: Instr) -> None:
        b, (index, length) = self.b, map(self.value, wrap.args)
        b.where = check.where
        wrapped = b.declare(wrap.name, index)
        with b.when(b.emit(ops.IN_RANGE, index, length)) as branch:
            pass
        with b.inside(branch.otherwise):
            b.emit(RARE)
            for statement in (wrap, test, check):
                self.statement(statement)
            b.write(wrapped, self.values[wrap])
        self.values[wrap], self.values[test] = b.read(wrapped), const(bool_, True)
