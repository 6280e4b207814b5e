"""Removes scopes, so that the only jump left is a break from the innermost loop.

The front end writes `return` and `continue` as breaks from a scope. The code after one moves into the other branch:

    scope: (if c: break scope); f()   ->   if c: pass; else: f()

Where there is no such branch, or the break crosses a loop, a flag records it, and the code after it tests the flag.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from kernelpy.analysis.effects import definitions, exited_regions, reference_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Breakable, Cell, If, Instr, Program, Scope, Statement, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import always_breaks
from kernelpy.ir.types import bool_

_MAX_NESTED_EXITS = 12  # each exit nests the rest one level deeper, and drivers limit the depth


def remove_scopes(program: Program) -> Program:
    return _RemoveScopes(program).run()


class _RemoveScopes(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.flags: dict[Breakable, Cell] = {}
        self.loop: Breakable | None = None  # the innermost
        self.scopes: list[Breakable] = []  # the scopes within it
        self.hoisted: dict[Value | Cell, Cell] = {}  # values that cross from one segment of a block to the next

    def scopes_left_by(self, statement: Statement) -> list[Breakable]:
        return (
            []
            if isinstance(statement, Instr)
            else [scope for scope in exited_regions(statement) if scope in self.scopes]
        )

    def block(self, block: Block) -> None:
        """A block with many exits is cut into segments that follow one another, so that the nesting stays shallow."""
        exits = [position for position, statement in enumerate(block[:-1]) if self.scopes_left_by(statement)]
        cuts = [position + 1 for position in exits[_MAX_NESTED_EXITS - 1 :: _MAX_NESTED_EXITS]]
        if not cuts:
            return self.nest(block)
        first, *others = segments = [block[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(block)])]
        total = reference_counts(block)
        for segment in segments:
            own = reference_counts(segment)
            for thing in definitions(segment):
                if own[thing] < total[thing]:
                    self.hoisted[thing] = self.b.declare(thing.name, const(thing.dtype, 0), thing.shape)
        scopes = list(dict.fromkeys(scope for position in exits for scope in self.scopes_left_by(block[position])))
        self.nest(first)
        for segment in others:
            with self.b.inside(self.b.add(If(self.any_flag(scopes))).otherwise):
                for thing in reference_counts(segment):
                    if isinstance(thing, Value) and thing in self.hoisted:
                        self.values[thing] = self.b.read(self.hoisted[thing])
                self.nest(segment)

    def nest(self, block: Block) -> None:
        for position, statement in enumerate(block):
            scopes = self.scopes_left_by(statement)
            rest = block[position + 1 :] if scopes else []
            if not rest:
                self.statement(statement)
            elif isinstance(statement, If) and always_breaks(statement.then):
                return self.statement(replace(statement, otherwise=statement.otherwise + rest))
            elif isinstance(statement, If) and always_breaks(statement.otherwise):
                return self.statement(replace(statement, then=statement.then + rest))
            else:
                self.statement(statement)
                return self.block_into(rest, self.b.add(If(self.any_flag(scopes))).otherwise)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.DECLARE and instr.cell in self.hoisted:
            self.cells[instr.cell] = self.hoisted[instr.cell]
            return self.b.emit(ops.WRITE, *args, target=self.hoisted[instr.cell])
        value = super().instr(instr, args)
        if instr in self.hoisted:
            self.b.write(self.hoisted[instr], value)
        return value

    def jump(self, old: Break) -> None:
        if old.target is not self.loop:
            self.b.write(self.flags[old.target], True)
        if old.target not in self.scopes:
            self.leave_loop()

    def region(self, old: Breakable) -> None:
        self.flags[old] = self.b.declare("done", const(bool_, False))
        if isinstance(old, Scope):
            self.scopes.append(old)
            self.block(old.body)
            self.scopes.pop()
            return
        outer = self.loop, self.scopes
        self.loop, self.scopes = old, []
        super().region(old)
        self.loop, self.scopes = outer
        further = [target for target in exited_regions(old) if target not in self.scopes]
        if further:
            with self.b.when(self.any_flag(further)):
                self.leave_loop()

    def leave_loop(self) -> None:
        assert self.loop is not None
        self.b.add(Break(self.targets[self.loop]))

    def any_flag(self, targets: list[Breakable]) -> Value:
        result = self.b.read(self.flags[targets[0]])
        for target in targets[1:]:
            result = self.b.emit(ops.OR, result, self.b.read(self.flags[target]))
        return result
