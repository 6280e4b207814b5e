"""Records each instruction's enclosing loops and branches, and the facts that hold there. Needs no scopes."""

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


class PathCondition(NamedTuple):
    """The outcome of a branch or a check on the way to an instruction, in a list that links to earlier ones."""

    condition: Value
    holds: bool
    is_check: bool
    earlier: PathCondition | None


class ProgramInfo:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.paths: dict[Value, Path] = {}  # of each instruction and each loop's index
        self.loops: dict[Value, For] = {}  # by index
        self.assignments: defaultdict[Cell, list[Instr]] = defaultdict(list)  # the declaration comes first
        self._conditions: dict[Instr, PathCondition | None] = {}
        self._order: dict[Value, int] = {}
        self._intervals: dict[Value, tuple[int, int]] = {}
        self._remainders: dict[Value, tuple[int, int]] = {}
        self._invariants: set[Value] = set()
        self._constant_arrays = read_only_arrays(program)
        self._ranges = Ranges(program)
        self._block(program.body, (), None)

    def is_invariant(self, value: Value) -> bool:
        """Whether it follows from the arguments alone, and so is the same throughout a launch."""
        return isinstance(value, Const | Param) or value in self._invariants

    def interval(self, value: Value) -> tuple[int, int]:
        return self._intervals.get(value) or self._ranges.interval(value)

    def never_wraps(self, instr: Instr) -> bool:
        """Whether integer arithmetic, or a cast between integers, gives the value that Python's integers would."""
        if is_python_int(instr.dtype):
            return True
        low, high = self.interval(instr.args[0])
        if instr.op is ops.CAST and instr.dtype.min <= low and high <= instr.dtype.max:
            return True
        return self.interval(instr) != (instr.dtype.min, instr.dtype.max)  # the full range means that it may wrap

    def without_casts(self, value: Value) -> Value:
        """Strips the integer casts that cannot change the value."""
        while isinstance(value, Instr) and value.op is ops.CAST and value.args[0].dtype.is_integer:
            if not self.never_wraps(value):
                break
            value = value.args[0]
        return value

    def remainder(self, value: Value) -> tuple[int, int]:
        """`(r, m)` such that an integer is `r` plus a multiple of `m`."""
        return (int(value.value), 0) if isinstance(value, Const) else self._remainders.get(value, (0, 1))

    def conditions(self, instr: Instr) -> Iterator[PathCondition]:
        """The conditions that hold at `instr`, latest first."""
        guard = self._conditions[instr]
        while guard is not None:
            yield guard
            guard = guard.earlier

    def comes_before(self, value: Value, instr: Instr) -> bool:
        return self._order.get(value, -1) < self._order[instr]

    def _block(self, block: Block, path: Path, known: PathCondition | None) -> None:
        with self._ranges.scope():
            for statement in block:
                if isinstance(statement, Instr):
                    self._instr(statement, path, known)
                    if statement.op is ops.CHECK and not statement.shape:
                        known = self._assume(PathCondition(statement.args[0], True, True, known))
                elif isinstance(statement, If):
                    known = self._branch(statement, path, known)
                elif not isinstance(statement, Break):
                    with self._ranges.scope():
                        if isinstance(statement, For):
                            self._ranges.enter(statement)
                            self.loops[statement.index] = statement
                            self._define(statement.index, (*path, (statement, 0)))
                        self._block(statement.body, (*path, (statement, 0)), known)

    def _branch(self, branch: If, path: Path, known: PathCondition | None) -> PathCondition | None:
        sides = branch.then, branch.otherwise
        for side, block in enumerate(sides):
            with self._ranges.scope():
                guard = self._assume(PathCondition(branch.condition, side == 0, False, known))
                self._block(block, (*path, (branch, side)), guard)
        for side, block in enumerate(sides):
            if always_breaks(block):
                return self._assume(PathCondition(branch.condition, side != 0, False, known))
        return known

    def _assume(self, guard: PathCondition) -> PathCondition:
        self._ranges.assume(guard.condition, guard.holds)
        return guard

    def _instr(self, instr: Instr, path: Path, known: PathCondition | None) -> None:
        op = instr.op
        if op.effect is Effect.NONE or (op is ops.LOAD and instr.target in self._constant_arrays):
            self._ranges.define(instr)
            if not instr.shape and all(map(self.is_invariant, instr.args)):
                self._invariants.add(instr)
        elif op in (ops.DECLARE, ops.WRITE):
            self.assignments[instr.cell].append(instr)
        self._conditions[instr] = known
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
