"""Finds the integers that grow by a constant *step* from one lane to the next, such as 2 for `2 * i + n`.

A lane is a thread or an iteration. Unlike a slope, a step is exact, in arithmetic that wraps.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from kernelpy.analysis.effects import is_repeatable
from kernelpy.analysis.uniformity import Divergence, is_private
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Const, For, Instr, Program, Value
from kernelpy.ir.traversal import walk


class Steps:
    def __init__(self, block: Block, sources: Container[Value], varies: Callable[[Value], bool]) -> None:
        """Each of `sources` has a step of 1, and does not wrap."""
        self._sources, self._varies = sources, varies
        self._steps: dict[Value, int | None] = {}
        for statement in walk(block):
            if isinstance(statement, For) and self.of(statement.step) == 0:
                self._steps[statement.index] = self.of(statement.start)
            elif isinstance(statement, Instr) and statement.dtype.is_integer and varies(statement):
                self._steps[statement] = self._of_result(statement)

    @staticmethod
    def across_threads(program: Program, sources: Container[Value]) -> tuple[Steps, Divergence]:
        divergence = Divergence(program, lambda value: value in sources or is_private(value))
        return Steps(program.body, sources, divergence.__contains__), divergence

    @staticmethod
    def across_iterations(loop: For, constant_arrays: Container[object]) -> Steps:
        varying = {loop.index}
        for statement in walk(loop.body):
            if isinstance(statement, For):
                varying.add(statement.index)
            elif isinstance(statement, Instr):
                is_pure = is_repeatable(statement) or (statement.op is ops.LOAD and statement.target in constant_arrays)
                if not is_pure or not varying.isdisjoint(statement.args):
                    varying.add(statement)
        return Steps(loop.body, {loop.index}, varying.__contains__)

    def of(self, value: Value) -> int | None:
        """It is 0 for a value of any type that is the same in every lane, and None for an irregular one."""
        return 1 if value in self._sources else self._steps.get(value) if self._varies(value) else 0

    def _of_result(self, instr: Instr) -> int | None:
        op, args = instr.op, instr.args
        if op not in (ops.ADD, ops.SUB, ops.MUL, ops.SHL_WRAPPING, ops.CAST):
            return None
        first, last = self.of(args[0]), self.of(args[-1])
        if first is None or last is None:
            return None
        if op is ops.CAST:
            # A wider type would show where the narrower one wrapped.
            is_exact = instr.dtype.bits <= args[0].dtype.bits or not isinstance(args[0], Instr)
            return first if is_exact and args[0].dtype.is_integer else None
        if op in (ops.ADD, ops.SUB):
            return first + last if op is ops.ADD else first - last
        if not isinstance(args[1], Const):
            return None
        factor: int = args[1].value if op is ops.MUL else 1 << args[1].value % instr.dtype.bits
        return first * factor
