"""Finds what neighbouring threads, along the grid's last axis, can do together.

They go through barriers, and through the loops and branches around their rows, as one: those are *jammed*. Between
them lie runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from kernelpy.analysis.alignment import Alignment
from kernelpy.analysis.effects import (
    buffers,
    exited_regions,
    has_exits,
    read_only_arrays,
)
from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Const,
    For,
    Id,
    If,
    Instr,
    Program,
    Space,
    Statement,
    Value,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import blocks, walk
from kernelpy.passes.packing.rows import Rows

_BARRIERS = ops.BARRIER, ops.SHARED_BARRIER


class Neighbours:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.positions = [program.positions(id)[-1] for id in (Id.GLOBAL, Id.LOCAL)[: 1 + bool(program.workgroup)]]
        self.steps, self.divergence = Steps.across_threads(program, set(self.positions))
        self.constant_arrays = read_only_arrays(program)
        self.rows = Rows(self.steps, self.constant_arrays)
        self._jammed: set[Statement] = set()
        self._choose(program.body)

    def alignment(self, count: int) -> Alignment:
        """That of the first lane's values."""
        return Alignment(replace(self.program, coarsening=count))

    def is_strided(self, loop: For) -> bool:
        """Whether it is like `range(t, n, 256)`."""
        steps, step = self.steps, loop.step
        rises = step.value > 0 if isinstance(step, Const) else step in self.program.grid
        is_plain = loop.index.dtype.bits >= 32 and not has_exits(loop)
        return steps.of(loop.start) == 1 and steps.of(loop.stop) == 0 and rises and is_plain

    def can_jam(self, count: int) -> bool:
        if self._jammed and buffers(self.program.body, Space.LOCAL):  # each lane would need its own
            return False
        alignment = self.alignment(count)
        for instr, around in self.divergence.collectives:
            butterfly = self.butterfly(instr)
            is_known = alignment.of(butterfly[0]) >= count if butterfly else instr.op in _BARRIERS
            if not is_known or any(control in self.divergence for control in around):
                return False
        return True

    def butterfly(self, shuffle: Instr) -> tuple[Value, int] | None:
        """`(t, mask)` for a shuffle from the lane `t ^ mask`."""
        source = shuffle.args[-1] if shuffle.op is ops.SUBGROUP_SHUFFLE else None
        if not isinstance(source, Instr) or source.op is not ops.XOR or self.steps.of(source.args[0]) != 1:
            return None
        return (source.args[0], source.args[1].value) if isinstance(source.args[1], Const) else None

    def pieces(self, block: Block) -> Iterator[Statement | Block]:
        """The jammed statements, and the runs between them."""
        for is_jammed, group in itertools.groupby(block, self._jammed.__contains__):
            statements = list(group)
            yield from statements if is_jammed else [statements]

    def runs(self, block: Block) -> Iterator[Block]:
        for piece in self.pieces(block):
            if isinstance(piece, list):
                yield piece
            else:
                for inner in blocks(piece):
                    yield from self.runs(inner)

    def _choose(self, block: Block) -> None:
        found = self.rows.find(block)
        certain = {found[statement].row for statement in block if isinstance(statement, Instr) and statement in found}
        for statement in block:
            if not self._can_go_together(statement):
                continue
            if isinstance(statement, Instr):
                if statement.op.effect is Effect.COLLECTIVE:
                    self._jammed.add(statement)
                continue
            for inner in blocks(statement):
                self._choose(inner)
            holds_jammed = any(each in self._jammed for inner in blocks(statement) for each in inner)
            rows = {place.row for inner in blocks(statement) for place in self.rows.find(inner).values()}
            # A run loads its rows whichever way it will branch, which is wasteful if all the lanes skip them.
            may_skip = isinstance(statement, If) and statement not in self.divergence and not rows <= certain
            if holds_jammed or may_skip or (isinstance(statement, For) and rows):
                self._jammed.add(statement)
                self._jam_exits(statement)

    def _jam_exits(self, jammed: Statement) -> None:
        """Every way out of a jammed loop is taken by all the lanes or by none."""
        self._jammed.update(statement for statement in walk([jammed]) if jammed in exited_regions(statement))

    def _can_go_together(self, statement: Statement) -> bool:
        if isinstance(statement, For):
            return statement not in self.divergence or self.is_strided(statement)
        if isinstance(statement, If) and statement in self.divergence:
            return self.is_usually_shared(statement.condition) and not exited_regions(statement)
        return True

    def is_usually_shared(self, condition: Value) -> bool:
        """Whether it compares positions with limits, as `i < n` does."""
        if self.steps.of(condition) == 0:
            return True
        if not isinstance(condition, Instr):
            return False
        if condition.op in (ops.AND, ops.OR, ops.NOT):
            return all(map(self.is_usually_shared, condition.args))
        return condition.op in (ops.LT, ops.LE) and None not in map(self.steps.of, condition.args)
