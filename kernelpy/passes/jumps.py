"""Removes scopes, so that the only jump left is a break from the innermost loop.

What follows a possible jump moves into the branch that does not jump. Where there is no such
branch, or the jump crosses a loop, a flag records it.
"""

from __future__ import annotations

from kernelpy.analysis.effects import escapes, has_effect
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Break,
    Breakable,
    Cell,
    If,
    Instr,
    Loop,
    Program,
    Scope,
    Value,
    always_breaks,
    const,
    walk,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import bool_

_MAX_NESTED_EXITS = 12  # each exit nests the rest one level deeper; a scope with more becomes a loop that runs once


def remove_scopes(program: Program) -> Program:
    return _RemoveScopes(program).run()


class _RemoveScopes(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.flags: dict[Breakable, Cell] = {}
        self.loop: Breakable | None = None  # the innermost region that stays a loop
        self.scopes: list[Breakable] = []  # the scopes within it

    def block(self, block: Block) -> None:
        for position, statement in enumerate(block):
            skipped = [] if isinstance(statement, Instr) else [s for s in escapes(statement) if s in self.scopes]
            rest = block[position + 1 :] if skipped else []
            if not rest:
                self.statement(statement)
            elif isinstance(statement, If) and always_breaks(statement.then):
                return self.statement(
                    If(statement.condition, statement.then, statement.otherwise + rest, statement.where)
                )
            elif isinstance(statement, If) and always_breaks(statement.otherwise):
                return self.statement(
                    If(statement.condition, statement.then + rest, statement.otherwise, statement.where)
                )
            else:
                self.statement(statement)
                return self.block_into(rest, self.b.add(If(self.any_flag(skipped))).otherwise)

    def jump(self, old: Break) -> None:
        if old.target is not self.loop:
            self.b.write(self.flags[old.target], True)
        if old.target not in self.scopes:
            self.leave_loop()

    def region(self, old: Breakable) -> None:
        self.flags[old] = self.b.declare("done", const(bool_, False))
        if isinstance(old, Scope) and not _becomes_loop(old):
            self.scopes.append(old)
            self.block(old.body)
            self.scopes.pop()
            return
        new = self.targets[old] = self.b.add(Loop()) if isinstance(old, Scope) else self.open_region(old)
        outer = self.loop, self.scopes
        self.loop, self.scopes = old, []
        with self.b.inside(new.body):
            self.block(old.body)
            if isinstance(old, Scope):
                self.leave_loop()
        self.loop, self.scopes = outer
        further = [target for target in escapes(old) if target not in self.scopes]
        if further:
            with self.b.when(self.any_flag(further)):
                self.leave_loop()

    def leave_loop(self) -> None:
        assert self.loop is not None
        if not always_breaks(self.b.block):
            self.b.add(Break(self.targets[self.loop]))

    def any_flag(self, targets: list[Breakable]) -> Value:
        result = self.b.read(self.flags[targets[0]])
        for target in targets[1:]:
            result = self.b.emit(ops.OR, result, self.b.read(self.flags[target]))
        return result


def _becomes_loop(scope: Scope) -> bool:
    exits = sum(isinstance(statement, Break) and statement.target is scope for statement in walk(scope.body))
    # In a loop that some threads leave early, the barriers before that point would look divergent too.
    return exits > _MAX_NESTED_EXITS and not has_effect(scope.body, Effect.COLLECTIVE)
