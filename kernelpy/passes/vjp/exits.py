"""Gives each loop one exit, at the end of its body, and has it record how it ended.

    loop: a(); if c: break; b()   ->   loop: a(); if c: k = 0; if k > 0: b(); if k != NO_BREAK: break

Here `k` is the `break_number`: the breaks of a loop are numbered in order. With it and the count of iterations, the
last iteration can be replayed without the values that decided to break.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelpy.analysis.effects import exited_regions
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Breakable, Cell, For, If, Instr, Program, Statement, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import always_breaks, blocks, walk
from kernelpy.ir.types import i32, u32

NO_BREAK = const(i32, i32.max)


@dataclass
class LoopExit:
    """What is known of a loop after it has run."""

    break_number: Cell | None = None  # these two are only for a loop that may break
    iterations: Cell | None = None
    steps: dict[Cell, tuple[ops.Op, Value]] = field(default_factory=dict)  # of its induction variables


def single_exits(program: Program) -> tuple[Program, dict[Breakable, LoopExit]]:
    rewriter = _SingleExits(program)
    return rewriter.run(), rewriter.records


class _SingleExits(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.records: dict[Breakable, LoopExit] = {}
        self.break_numbers: list[Cell] = []
        self.numbers: dict[Statement, int] = {}  # of the last break within each statement of a loop

    def region(self, old: Breakable) -> None:
        b, record = self.b, LoopExit()
        if breaks := [s for s in walk(old.body) if isinstance(s, Break) and s.target is old]:
            self.numbers |= {jump: number for number, jump in enumerate(breaks)}
            record.break_number = b.declare("break_number", NO_BREAK)
            record.iterations = b.declare(
                "iterations", const(old.index.dtype.unsigned if isinstance(old, For) else u32, 0)
            )
        record.steps = {self.cells[cell]: (op, self.value(step)) for cell, op, step in _induction_variables(old)}
        new = self.open_region(old)
        self.records[new] = record
        with b.inside(new.body):
            if not (record.break_number and record.iterations):
                return self.block(old.body)
            below_overflow = b.emit(ops.MIN, b.read(record.iterations), record.iterations.dtype.max - 1)
            b.write(record.iterations, b.emit(ops.ADD, below_overflow, 1))
            self.break_numbers.append(record.break_number)
            self.block(old.body)
            with b.when(b.emit(ops.NE, b.read(self.break_numbers.pop()), NO_BREAK)):
                b.add(Break(new))

    def block(self, block: Block) -> None:
        b, outer = self.b, self.b.block
        for statement in block:
            self.statement(statement)
            if statement is not block[-1] and isinstance(statement, If) and exited_regions(statement):
                goes_on = b.emit(ops.LT, self.last_break([statement]), b.read(self.break_numbers[-1]))
                b.block = b.add(If(goes_on)).then
        b.block = outer

    def branch(self, old: If) -> None:
        if not always_breaks(old.then):
            return super().branch(old)
        b, break_number, number = self.b, self.break_numbers[-1], self.last_break(old.then)
        with b.when(self.value(old.condition)):
            b.write(break_number, number)
        new = b.add(If(b.emit(ops.LE, b.read(break_number), number)))
        self.block_into(old.then, new.then)
        self.block_into(old.otherwise, new.otherwise)

    def jump(self, old: Break) -> None:
        self.b.write(self.break_numbers[-1], self.numbers[old])

    def last_break(self, block: Block) -> int:
        own = set(walk(block))
        return max(self.numbers[s] for s in own if isinstance(s, Break) and s.target not in own)


def _induction_variables(loop: Breakable) -> list[tuple[Cell, ops.Op, Value]]:
    """The integers, such as the `j` of `j += 2`, that every whole iteration changes by the same amount."""
    inside = list(walk(loop.body))
    varying = {*inside, *(s.index for s in [loop, *inside] if isinstance(s, For))}
    writes: dict[Cell, list[Instr]] = {}

    def note_writes(block: Block) -> None:
        for statement in block:
            if isinstance(statement, Instr) and statement.op in (ops.DECLARE, ops.WRITE):
                writes.setdefault(statement.cell, []).append(statement)
            for inner in blocks(statement):
                if not (always_breaks(inner) and loop in exited_regions(statement)):
                    note_writes(inner)

    note_writes(loop.body)
    steps = []
    for cell, (write, *others) in writes.items():
        new = write.args[0]
        if others or write.op is ops.DECLARE or write not in loop.body or not cell.dtype.is_integer:
            continue
        if isinstance(new, Instr) and new.op in (ops.ADD, ops.SUB) and new.args[1] not in varying:
            old = new.args[0]
            if isinstance(old, Instr) and old.target is cell and old in varying:
                steps.append((cell, new.op, new.args[1]))
    return steps
