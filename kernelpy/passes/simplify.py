"""Folds constants, eliminates common subexpressions, forwards writes of cells to reads, and drops proved checks.

    for i in range(len(x)): check(0 <= i < len(x)); y = x[i] * x[i]   ->   for i in ...: t = x[i]; y = t * t

It is one walk in program order. Float arithmetic is never rearranged. Needs a program without scopes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from kernelpy.analysis.effects import read_only_arrays, trip_count, written_cells
from kernelpy.analysis.ranges import Ranges
from kernelpy.analysis.scoped import ScopedDict
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder, fold
from kernelpy.ir.nodes import (
    Block,
    Break,
    Breakable,
    Cell,
    Const,
    For,
    If,
    Instr,
    Message,
    Program,
    Subject,
    Value,
    broadcast,
    const,
    is_const,
)
from kernelpy.ir.ops import Effect, Op, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import always_breaks
from kernelpy.ir.types import DType, bool_, void
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.if_conversion import if_convert
from kernelpy.passes.peephole import rewrite, where_it_fails

_NOTHING = Value(void)


def simplify(program: Program) -> Program:
    return Simplifier(program).run()


def clean_up(program: Program) -> Program:
    """The three passes that follow most others."""
    return remove_dead_code(simplify(if_convert(program)))


class SimplifyingBuilder(Builder):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.checked = program.checked
        self.constant_arrays = read_only_arrays(program)
        self.ranges = Ranges(program)
        self.computed: ScopedDict[Hashable, Value] = ScopedDict()
        self.contents: ScopedDict[Cell, Value] = ScopedDict()

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self.ranges.scope(), self.computed.scope(), self.contents.scope():
            yield

    def known(self, value: Value) -> Value:
        truth = self.ranges.truth(value) if value.dtype is bool_ else None
        return value if truth is None else const(bool_, truth)

    def instruction(self, op: Op, args: tuple[Value, ...], dtype: DType, target: Subject | None = None) -> Value:
        args = tuple([self.known(arg) if arg.dtype is bool_ and not arg.shape else arg for arg in args])
        if isinstance(target, Cell):
            return self.access_cell(op, args, dtype, target)
        if op is ops.CHECK:
            assert isinstance(target, Message)
            is_of_an_index = target.error is IndexError and not target.is_explicit
            if (self.checked or not is_of_an_index) and not self.is_certain(args[0]):
                super().instruction(op, (args[0], *(where_it_fails(args[0], x) for x in args[1:])), dtype, target)
            self.ranges.assume(args[0], True)
            return _NOTHING
        if op.effect is not Effect.NONE and not (op is ops.LOAD and target in self.constant_arrays):
            return super().instruction(op, args, dtype, target)
        key = op, args, dtype.name, target, self.fast
        result = fold(op, args, dtype) or self.simpler(op, args, dtype) or self.computed.get(key)
        if result is None:
            result = self.add(Instr(dtype, op, args, target, fast=self.fast))
            self.computed.set(key, result)
            self.ranges.define(result)
        return result

    def simpler(self, op: Op, args: tuple[Value, ...], dtype: DType) -> Value | None:
        """Applies a peephole rule, unless that would change a shape: `tile * 0` must stay a tile."""
        if (result := rewrite(self, self.ranges, op, args, dtype)) is None:
            return None
        shapes = [arg.shape for arg in args if arg.shape]
        return None if shapes and result.shape != broadcast(*shapes) else result

    def is_certain(self, condition: Value) -> bool:
        if isinstance(condition, Instr) and condition.shape and condition.op.rule is Rule.TEST:
            condition = rewrite(self, self.ranges, condition.op, condition.args, bool_) or condition
        if isinstance(condition, Instr) and condition.shape and condition.op is ops.OR:
            return any(map(self.is_certain, condition.args))
        return is_const(self.known(condition), True)

    def access_cell(self, op: Op, args: tuple[Value, ...], dtype: DType, cell: Cell) -> Value:
        held = self.contents.get(cell)
        if held is not None and (op is ops.READ or held is args[0]):
            return held if op is ops.READ else _NOTHING
        instr = super().instruction(op, args, dtype, cell)
        held = args[0] if args else instr
        self.contents.set(cell, held if held.shape == cell.shape else None)  # a write may broadcast
        return instr


class Simplifier(Rewriter):
    b: SimplifyingBuilder

    def __init__(self, program: Program, builder: SimplifyingBuilder | None = None) -> None:
        super().__init__(program, builder or SimplifyingBuilder(program))

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)
            if isinstance(statement, (If, Break)) and always_breaks(self.b.block):
                return

    def branch(self, old: If) -> None:
        condition = self.b.known(self.value(old.condition))
        if isinstance(condition, Const):
            return self.block(old.then if condition.value else old.otherwise)
        new = self.b.add(If(condition))
        sides = (True, old.then, new.then), (False, old.otherwise, new.otherwise)
        for holds, source, destination in sides:
            with self.b.scope():
                self.b.ranges.assume(condition, holds)
                self.block_into(source, destination)
        for holds, source, destination in sides:
            if always_breaks(destination):
                self.b.ranges.assume(condition, not holds)
            else:
                self.forget(source)

    def region(self, old: Breakable) -> None:
        new = self.open_region(old)
        if isinstance(new, For) and trip_count(new) == 0:
            self.b.block.pop()
            return
        self.forget(old.body)
        with self.b.scope():
            if isinstance(new, For):
                self.b.ranges.enter(new)
            self.block_into(old.body, new.body)

    def forget(self, block: Block) -> None:
        for cell in written_cells(block):
            if cell in self.cells:
                self.b.contents.set(self.cells[cell], None)
