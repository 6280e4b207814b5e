"""Finds where clamps, wrap-around, tests for an edge and bounds checks do nothing, and writes the code without them.

    out[x] = a[max(x - 1, 0)] + a[(x + 1) % n]   ->   for 1 <= x < min(n, len(a)) - 1 and x < len(out):
                                                          out[x] = a[x - 1] + a[x + 1]

`split_interior` does this along an axis of the grid. `version_loops` does it for a loop as a whole, whose bounds may
have been loaded: one test picks the copy without checks, or else the original. An index out of range always meets its
check.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.backends.cpu.scheduling.schedule import INTERIOR, RARE
from kernelpy.backends.cpu.scheduling.spans import Constraint, Linear, Span, Spans
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Breakable, For, Id, If, Instr, Program, Subject, Value, const, low_bit_mask
from kernelpy.ir.ops import Op
from kernelpy.ir.rewriter import Hoister
from kernelpy.ir.traversal import instructions, loops
from kernelpy.ir.types import DType, bool_, i64
from kernelpy.passes.simplify import Simplifier, SimplifyingBuilder, clean_up

_INDEXING = (ops.WRAP, ops.IN_RANGE)
_ORDERING = (ops.LT, ops.LE, ops.EQ, ops.NE, ops.MIN, ops.MAX)


def split_interior(program: Program, axis: int, example: Example, *varying: Value) -> tuple[Program, Program]:
    """The program that finds the interior along an axis, whatever the `varying` values are; and the program for it."""
    samples = example.grid[axis] // 4, 3 * example.grid[axis] // 4

    def is_likely(constraint: Constraint) -> bool:
        rest = _estimate(constraint.rest, example)
        return rest is not None and all(constraint.slope * x + rest >= 0 for x in samples)

    rewriter = _Rewriter(program)
    spans = Spans(rewriter.b.ranges, program.positions(Id.GLOBAL)[axis], varying)
    region = rewriter.b.region = _Region(spans, is_likely)
    interior = clean_up(rewriter.run())

    hoister = Hoister(program, Builder(), region.spans.invariants)
    b = hoister.b
    first: Value = const(i64, 0)
    stop = b.cast(program.grid[axis], i64)
    for slope, rest in region.constraints.values():
        value = _emit(rest, hoister)
        if slope > 0:
            first = b.emit(ops.MAX, first, b.emit(ops.NEG, b.emit(ops.FLOORDIV, value, slope)))
        elif slope < 0:
            stop = b.emit(ops.MIN, stop, b.emit(ops.ADD, b.emit(ops.FLOORDIV, value, -slope), 1))
        else:
            stop = b.emit(ops.SELECT, b.emit(ops.LE, 0, value), stop, 0)
    b.emit(INTERIOR, first, stop)
    return replace(program, body=b.block), interior


def version_loops(program: Program, within: Sequence[Block], example: Example) -> Program:
    """Takes the innermost loops, of those in the blocks `within`, whose own index is checked."""
    checked = {loop for block in within for loop in loops(block) if isinstance(loop, For) and _checks_its_index(loop)}
    chosen = {loop for loop in checked if checked.isdisjoint(loops(loop.body))}
    return clean_up(_Versioner(program, example, chosen).run()) if chosen else program


def _checks_its_index(loop: For) -> bool:
    following: set[Value] = {loop.index}
    for instr in instructions(loop.body):
        if not following.isdisjoint(instr.args):
            if instr.op in _INDEXING:
                return True
            if instr.op in (ops.ADD, ops.SUB, ops.MUL, ops.CAST):
                following.add(instr)
    return False


def _estimate(linear: Linear, example: Example) -> int | None:
    total = linear.constant
    for value, factor in linear.terms:
        if (number := example.estimate(value)) is None:
            return None
        total += factor * number
    return total


def _emit(linear: Linear, hoister: Hoister) -> Value:
    b = hoister.b
    total: Value = const(i64, linear.constant)
    for value, factor in linear.terms:
        total = b.emit(ops.ADD, b.emit(ops.MUL, b.cast(hoister.value(value), i64), factor), total)
    return total


class _Region:
    """The constraints under which a region's faster code is right."""

    def __init__(self, spans: Spans, is_likely: Callable[[Constraint], bool]) -> None:
        self.spans, self._is_likely = spans, is_likely
        self.constraints: dict[object, Constraint] = {}

    def assume(self, constraints: Iterable[Constraint]) -> bool:
        """Takes all of them, or none if one would leave little of the interior."""
        needed = list(self.spans.unproved(constraints))
        if not all(map(self._is_likely, needed)):
            return False
        for constraint in needed:
            key = constraint.slope, frozenset(constraint.rest.terms)
            self.constraints[key] = min(
                self.constraints.get(key, constraint), constraint, key=lambda c: c.rest.constant
            )
        return True


class _AssumingBuilder(SimplifyingBuilder):
    region: _Region | None = None

    def instruction(self, op: Op, args: tuple[Value, ...], dtype: DType, target: Subject | None = None) -> Value:
        result = super().instruction(op, args, dtype, target)
        is_new = bool(self.block) and self.block[-1] is result
        if self.region and is_new and isinstance(result, Instr) and result not in self.region.spans:
            self.region.spans.define(result)
        return result

    def simpler(self, op: Op, args: tuple[Value, ...], dtype: DType) -> Value | None:
        result = super().simpler(op, args, dtype)
        if result is not None or self.region is None or not args or not args[0].dtype.is_integer:
            return result
        for constraints, outcome in self.outcomes(self.region.spans, op, args):
            if self.region.assume(constraints):
                return outcome()
        return None

    def outcomes(
        self, spans: Spans, op: Op, args: tuple[Value, ...]
    ) -> Iterator[tuple[Iterable[Constraint], Callable[[], Value]]]:
        """Simpler values for an instruction, each with the constraints under which it is right."""
        if op not in (*_INDEXING, *_ORDERING, ops.MOD, ops.AND, ops.ABS):
            return
        x, y = args[0], args[-1]
        a, b = spans.exactly(x), spans.exactly(y)
        if a is None or (op is ops.WRAP and not spans.varies(x)):
            return
        if op is ops.WRAP or (op is ops.ABS and a.slope):
            yield a.at_least(0), lambda: x
        if b is None:
            return
        if op is ops.IN_RANGE:
            yield _within(a, b), lambda: const(bool_, True)
        elif a.slope == b.slope:  # it would split the grid along some other axis
            return
        elif op in _ORDERING:
            gap = b.minus(a)
            yield gap.at_least(int(op in (ops.LT, ops.EQ, ops.NE))), lambda: _if_ordered(op, x, y, is_rising=True)
            yield gap.at_most(-int(op in (ops.LE, ops.EQ, ops.NE))), lambda: _if_ordered(op, x, y, is_rising=False)
        elif op is ops.AND and low_bit_mask(y):
            yield _within(a, b.plus(Span.between(1, 1))), lambda: x
        elif op is ops.MOD:
            yield _within(a, b), lambda: x
            yield _within(a.minus(b), b), lambda: self.emit(ops.SUB, x, y)


def _within(index: Span, length: Span) -> tuple[Constraint, ...]:
    return index.at_least(0) + length.minus(index).at_least(1)


def _if_ordered(op: Op, x: Value, y: Value, *, is_rising: bool) -> Value:
    if op in (ops.MIN, ops.MAX):
        return x if (op is ops.MIN) == is_rising else y
    return const(bool_, op is ops.NE or (op is not ops.EQ and is_rising))


class _Rewriter(Simplifier):
    b: _AssumingBuilder

    def __init__(self, program: Program) -> None:
        super().__init__(program, _AssumingBuilder(program))

    def open_region(self, old: Breakable) -> Breakable:
        new = super().open_region(old)
        if isinstance(new, For) and self.b.region:
            self.b.region.spans.enter(new)
        return new


class _Versioner(_Rewriter):
    def __init__(self, program: Program, example: Example, chosen: set[For]) -> None:
        super().__init__(program)
        self.example, self.chosen = example, chosen

    def is_likely(self, constraint: Constraint) -> bool:
        return (_estimate(constraint.rest, self.example) or 0) >= 0

    def open_region(self, old: Breakable) -> Breakable:
        new = super().open_region(old)
        if isinstance(new, For):
            self.example.enter(new)
        return new

    def region(self, old: Breakable) -> None:
        b = self.b
        if old not in self.chosen:
            return super().region(old)
        branch = If(const(bool_, True))
        region = b.region = _Region(Spans(b.ranges, None), self.is_likely)
        with b.scope(), b.inside(branch.then):
            super().region(old)
        b.region = None
        hoister = Hoister(self.program, b, region.spans.invariants)
        branch.condition = b.all_of([b.emit(ops.LE, 0, _emit(c.rest, hoister)) for c in region.constraints.values()])
        b.where = old.where
        b.add(branch)
        with b.scope(), b.inside(branch.otherwise):
            b.emit(RARE)
            super().region(old)
        self.forget(old.body)
