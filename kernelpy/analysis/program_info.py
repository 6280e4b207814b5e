"""Records where each statement of a program stands, and what is known there. Needs a program without scopes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kernelpy.analysis.effects import read_only_arrays
from kernelpy.analysis.ranges import Ranges
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Cell, Const, For, If, Instr, Param, Program, Statement, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import always_breaks
from kernelpy.ir.types import is_python_int

Path = tuple[tuple[Statement, int], ...]  # each branch or loop around a statement, and which of its blocks


class Fact(NamedTuple):
    """What a branch or a check has settled, linked to the facts that were known before it."""

    condition: Value
    holds: bool
    is_check: bool
    earlier: Fact | None


class ProgramInfo:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.paths: dict[Value, Path] = {}  # of each instruction and each loop's index
        self.loops: dict[Value, For] = {}  # by index
        self.assignments: defaultdict[Cell, list[Instr]] = defaultdict(list)  # the declaration comes first
        self._facts: dict[Instr, Fact | None] = {}
        self._order: dict[Value, int] = {}
        self._intervals: dict[Value, tuple[int, int]] = {}
        self._remainders: dict[Value, tuple[int, int]] = {}
        self._common: set[Value] = set()
        self._constant_arrays = read_only_arrays(program)
        self._ranges = Ranges(program)
        self._block(program.body, (), None)

    def is_common(self, value: Value) -> bool:
        """Whether it follows from the arguments alone, and so is the same throughout a launch."""
        return isinstance(value, Const | Param) or value in self._common

    def interval(self, value: Value) -> tuple[int, int]:
        return self._intervals.get(value) or self._ranges.interval(value)

    def never_wraps(self, instr: Instr) -> bool:
        """Whether integer arithmetic, or a cast between integers, gives the value that Python's integers would."""
        if is_python_int(instr.dtype):
            return True
        low, high = self.interval(instr.args[0])
        if instr.op is ops.CAST and instr.dtype.min <= low and high <= instr.dtype.max:
            return True
        return self.interval(instr) != (instr.dtype.min, instr.dtype.max)  # `Ranges` knows nothing of one that may

    def uncast(self, value: Value) -> Value:
        """An integer, from before the casts that keep its value."""
        while isinstance(value, Instr) and value.op is ops.CAST and value.args[0].dtype.is_integer:
            if not self.never_wraps(value):
                break
            value = value.args[0]
        return value

    def remainder(self, value: Value) -> tuple[int, int]:
        """`(r, m)` such that an integer is `r` plus a multiple of `m`."""
        return (int(value.value), 0) if isinstance(value, Const) else self._remainders.get(value, (0, 1))

    def facts(self, instr: Instr) -> Iterator[Fact]:
        """The latest comes first."""
        fact = self._facts[instr]
        while fact is not None:
            yield fact
            fact = fact.earlier

    def comes_before(self, value: Value, instr: Instr) -> bool:
        return self._order.get(value, -1) < self._order[instr]

    def _block(self, block: Block, path: Path, known: Fact | None) -> None:
        with self._ranges.scope():
            for statement in block:
                if isinstance(statement, Instr):
                    self._instr(statement, path, known)
                    if statement.op is ops.CHECK and not statement.shape:
                        known = self._assume(Fact(statement.args[0], True, True, known))
                elif isinstance(statement, If):
                    known = self._branch(statement, path, known)
                elif not isinstance(statement, Break):
                    with self._ranges.scope():
                        if isinstance(statement, For):
                            self._ranges.enter(statement)
                            self.loops[statement.index] = statement
                            self._define(statement.index, (*path, (statement, 0)))
                        self._block(statement.body, (*path, (statement, 0)), known)

    def _branch(self, branch: If, path: Path, known: Fact | None) -> Fact | None:
        sides = branch.then, branch.otherwise
        for side, block in enumerate(sides):
            with self._ranges.scope():
                fact = self._assume(Fact(branch.condition, side == 0, False, known))
                self._block(block, (*path, (branch, side)), fact)
        for side, block in enumerate(sides):
            if always_breaks(block):
                return self._assume(Fact(branch.condition, side != 0, False, known))
        return known

    def _assume(self, fact: Fact) -> Fact:
        self._ranges.assume(fact.condition, fact.holds)
        return fact

    def _instr(self, instr: Instr, path: Path, known: Fact | None) -> None:
        op = instr.op
        if op.effect is Effect.NONE or (op is ops.LOAD and instr.target in self._constant_arrays):
            self._ranges.define(instr)
            if not instr.shape and all(map(self.is_common, instr.args)):
                self._common.add(instr)
        elif op in (ops.DECLARE, ops.WRITE):
            self.assignments[instr.cell].append(instr)
        self._facts[instr] = known
        self._define(instr, path)
        if op in (ops.ADD, ops.SUB, ops.MUL, ops.CAST) and instr.dtype.is_integer and instr.args[0].dtype.is_integer:
            self._remainders[instr] = self._remainder_of(instr)

    def _remainder_of(self, instr: Instr) -> tuple[int, int]:
        (r, m), (s, n) = self.remainder(instr.args[0]), self.remainder(instr.args[-1])
        if instr.op is ops.MUL:
            r, m = r * s, math.gcd(r * n, s * m, m * n)
        elif instr.op is not ops.CAST:
            r, m = r + s if instr.op is ops.ADD else r - s, math.gcd(m, n)
        m = m if self.never_wraps(instr) and m <= instr.dtype.max else math.gcd(m, 2**instr.dtype.bits)
        return r % m if m else r, m

    def _define(self, value: Value, path: Path) -> None:
        self.paths[value], self._order[value] = path, len(self._order)
        if value.dtype.is_integer:
            self._intervals[value] = self._ranges.interval(value)
