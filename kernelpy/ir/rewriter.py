"""The base of most passes: copies a program, with a hook for each kind of statement."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Break, Breakable, Cell, For, If, Instr, Loop, Program, Scope, Statement, Value


class Rewriter:
    """Emits a copy of each statement through `self.b`. A block may be copied any number of times."""

    def __init__(self, program: Program, builder: Builder | None = None) -> None:
        self.program = program
        self.b = builder or Builder()
        self.values: dict[Value, Value] = {}
        self.cells: dict[Cell, Cell] = {}
        self.targets: dict[Breakable, Breakable] = {}

    def run(self) -> Program:
        self.block(self.program.body)
        return replace(self.program, body=self.b.block)

    def value(self, old: Value) -> Value:
        return self.values.get(old, old)

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def block_into(self, block: Block, destination: Block) -> None:
        with self.b.inside(destination):
            self.block(block)

    def statement(self, statement: Statement) -> None:
        self.b.where = statement.where or self.b.where
        if isinstance(statement, Instr):
            self.b.fast = statement.fast
            new = self.values[statement] = self.instr(statement, tuple(map(self.value, statement.args)))
            if statement.name and not new.name and isinstance(new, Instr):
                new.name = statement.name
        elif isinstance(statement, If):
            self.branch(statement)
        elif isinstance(statement, Break):
            self.jump(statement)
        else:
            self.region(statement)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        """Emits the replacement for `instr`, given its new operands, and returns its value."""
        target = instr.target
        if isinstance(target, Cell):
            if instr.op is ops.DECLARE:
                self.cells[target] = Cell(target.dtype, target.name, target.shape)
            target = self.cells.get(target, target)
        return self.b.instruction(instr.op, args, instr.dtype, target)

    def branch(self, old: If) -> None:
        new = self.b.add(If(self.value(old.condition)))
        self.block_into(old.then, new.then)
        self.block_into(old.otherwise, new.otherwise)

    def jump(self, old: Break) -> None:
        self.b.add(Break(self.targets.get(old.target, old.target)))

    def region(self, old: Breakable) -> None:
        self.block_into(old.body, self.open_region(old).body)

    def open_region(self, old: Breakable) -> Breakable:
        """Emits a copy of `old` with an empty body."""
        new: Breakable
        if isinstance(old, For):
            index = self.values[old.index] = Value(old.index.dtype, name=old.index.name)
            new = For(index, self.value(old.start), self.value(old.stop), self.value(old.step))
        else:
            new = Loop() if isinstance(old, Loop) else Scope()
        self.targets[old] = self.b.add(new)
        return new


class Hoister(Rewriter):
    """Recomputes pure values, from wherever in the program, at the builder's position. Others are in scope there."""

    def __init__(self, program: Program, builder: Builder, movable: Container[Value]) -> None:
        super().__init__(program, builder)
        self.movable = movable

    def value(self, old: Value) -> Value:
        if isinstance(old, Instr) and old in self.movable and old not in self.values:
            self.statement(old)
        return super().value(old)
