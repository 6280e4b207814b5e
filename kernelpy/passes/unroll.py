"""Unrolls a short `while` loop around a barrier, when constants alone decide its trip count.

    step = 2; while step: barrier(); f(step); step //= 2   ->   barrier(); f(2); barrier(); f(1)

This is the loop of a tree reduction. With its step a constant in each copy, its indices are proved
in range, and it need not poll for faults.
"""

from __future__ import annotations

from kernelpy.analysis.effects import exited_regions, has_effect, written_cells
from kernelpy.ir import ops
from kernelpy.ir.builder import fold
from kernelpy.ir.nodes import Block, Break, Cell, Const, If, Instr, Loop, Program, Statement, Value, is_const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import walk

_MAX_STATEMENTS = 400


def unroll_barrier_loops(program: Program) -> Program:
    return _Unroll(program).run()


class _Unroll(Rewriter):
    def block(self, block: Block) -> None:
        constants: dict[Value | Cell, Value] = {}
        for statement in block:
            path = None
            if isinstance(statement, Loop) and has_effect(statement.body, Effect.COLLECTIVE):
                path = _path_through(statement, dict(constants))
            for part in [statement] if path is None else path:
                self.statement(part)
            _follow(statement, constants)


def _follow(statement: Statement, constants: dict[Value | Cell, Value]) -> None:
    """Updates which values and cells are constant after `statement`."""
    if not isinstance(statement, Instr):
        for cell in written_cells([statement]):
            constants.pop(cell, None)
        return
    args = [constants.get(arg, arg) for arg in statement.args]
    subject = statement.cell if statement.op in (ops.DECLARE, ops.WRITE) else statement
    if statement.op.effect is Effect.CELL:
        result = args[0] if args else constants.get(statement.cell)
    else:
        result = fold(statement.op, args, statement.dtype)
    constants.pop(subject, None)
    if isinstance(result, Const):
        constants[subject] = result


def _path_through(loop: Loop, constants: dict[Value | Cell, Value]) -> Block | None:
    """The statements that run, in order, if that is known and they are few."""
    path: Block = []
    for _ in range(_MAX_STATEMENTS // sum(1 for _ in walk(loop.body))):
        for statement in loop.body:
            if not exited_regions(statement):
                _follow(statement, constants)
                path.append(statement)
                continue
            if not isinstance(statement, If) or statement.otherwise or statement.condition not in constants:
                return None
            *before, last = statement.then
            if not isinstance(last, Break) or any(map(exited_regions, before)):
                return None
            if is_const(constants[statement.condition], True):
                return path + before
    return None
