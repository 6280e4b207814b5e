"""Proves that accesses to an array cannot fall on the same element.

Suppose that two do. Each axis then gives a linear equation between their indices, which either has no solution or
*pins* some values: shows them to be the same at both accesses. If the thread's position is pinned, one thread made
both. Needs a simplified program without scopes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Const,
    For,
    Id,
    If,
    Instr,
    Param,
    Position,
    Program,
    Statement,
    Value,
    blocks,
    position,
)
from kernelpy.ir.ops import Effect

_MAX_ACCESSES = 128  # to one array; they are compared in pairs

Path = tuple[tuple[Statement, int], ...]  # each branch or loop around an access, and which of its blocks
Sum = tuple[dict[Value, int], int]  # the coefficient of each term, and a constant


class Collisions:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._paths: dict[Instr, Path] = {}
        self._loops: dict[Value, For] = {}
        self._sums: dict[Value, Sum] = {}
        self._common: set[Value] = set()  # computed from the arguments alone
        self._survey(program.body, ())

    def are_private(self, accesses: Sequence[Instr]) -> bool:
        """Whether no element is touched by two threads."""
        pairs = itertools.combinations_with_replacement(accesses, 2)
        return len(accesses) <= _MAX_ACCESSES and all(self._in_one_thread(self._pinned(a, b)) for a, b in pairs)

    def are_single(self, accesses: Sequence[Instr], but_for: ops.Op | None = None) -> bool:
        """Whether no element is touched again, in a whole launch, except by the op `but_for`. They are in order."""
        pairs = itertools.combinations_with_replacement(accesses, 2)
        return all(a.op is but_for for a in accesses) or (
            len(accesses) <= _MAX_ACCESSES and not any(self._may_repeat(a, b, b.op is but_for) for a, b in pairs)
        )

    def _may_repeat(self, first: Instr, second: Instr, may_follow: bool) -> bool:
        if may_follow and first.op is second.op:
            return False
        pinned = self._pinned(first, second)
        if pinned is None or not self._in_one_thread(pinned):
            return pinned is not None
        for (control, side), (other, other_side) in zip(self._paths[first], self._paths[second], strict=False):
            if control is not other:
                break
            if side != other_side:
                return False
            if not isinstance(control, If) and not (isinstance(control, For) and control.index in pinned):
                return True
        return first is not second and not may_follow

    def _survey(self, block: Block, path: Path) -> None:
        for statement in block:
            if isinstance(statement, Instr):
                self._paths[statement] = path
                if statement.op.effect is Effect.NONE and all(map(self._is_common, statement.args)):
                    self._common.add(statement)
            elif isinstance(statement, For):
                self._loops[statement.index] = statement
            for side, inner in enumerate(blocks(statement)):
                self._survey(inner, (*path, (statement, side)))

    def _is_common(self, value: Value) -> bool:
        return isinstance(value, Const | Param) or value in self._common

    def _positions(self, axis: int) -> list[Position]:
        return [position(id, axis, self._program.grid[0].dtype, self._program.workgroup) for id in Id]

    def _in_one_thread(self, pinned: set[Value] | None) -> bool:
        return pinned is None or all(self._positions(axis)[0] in pinned for axis in range(len(self._program.grid)))

    def _pinned(self, a: Instr, b: Instr) -> set[Value] | None:
        """The values that are the same at both accesses if they meet; or None if they cannot."""
        pinned = {value for value, _ in set(self._equalities(a)) & set(self._equalities(b))}
        rank = len(a.buffer.shape)
        axes = [(self._sum(x), self._sum(y), x.dtype.bits) for x, y in zip(a.args[:rank], b.args, strict=False)]
        while True:
            self._infer(pinned)
            count = len(pinned)
            for (terms, offset), (other_terms, other_offset), bits in axes:
                if terms == other_terms:
                    free = {term: abs(n) for term, n in terms.items() if not (term in pinned or self._is_common(term))}
                    if (solved := self._solve(free, abs(offset - other_offset), bits)) is None:
                        return None
                    pinned.update(solved)
            if len(pinned) == count:
                return pinned

    def _solve(self, terms: dict[Value, int], gap: int, bits: int) -> list[Value] | None:
        """The terms that cannot differ, if the differences times their coefficients add up to `gap`."""
        reach, are_digits = 0, True
        for term, coefficient in sorted(terms.items(), key=lambda item: item[1]):
            are_digits &= coefficient > reach
            reach += coefficient * self._span(term)
        if reach + gap >= 2**bits:
            return []
        if gap > reach or (gap and gap % math.gcd(*terms.values())):
            return None
        return list(terms) if are_digits and not gap else []

    def _span(self, value: Value) -> int:
        """The most by which two instances of a value differ."""
        if isinstance(value, Position):
            return value.count(self._program.size_limit) - 1
        loop = self._loops.get(value)
        if loop and isinstance(loop.start, Const):
            if isinstance(loop.stop, Const):
                return max(0, abs(int(loop.stop.value - loop.start.value)) - 1)
            if isinstance(loop.stop, Param) and loop.stop.is_size:
                return self._program.size_limit + abs(int(loop.start.value))
        return int(2**value.dtype.bits) - 1

    def _infer(self, pinned: set[Value]) -> None:
        for loop in [self._loops[value] for value in pinned if value in self._loops]:
            start, step = loop.start, loop.step
            if isinstance(start, Position):  # as in range(t, n, 256), where each thread has its own remainder
                is_grid = start.id is Id.GLOBAL and step is self._program.grid[start.axis]
                if is_grid or (isinstance(step, Const) and step.value > self._span(start)):
                    pinned.add(start)
        for axis, size in enumerate(self._program.workgroup or ()):
            whole, local, group = self._positions(axis)
            if whole in pinned or (group in pinned and (local in pinned or size == 1)):
                pinned.update((whole, local, group))

    def _equalities(self, access: Instr) -> Iterator[tuple[Value, Value]]:
        """The values that the branches around an access fix, each with what it equals."""
        pending = [(control.condition, side == 0) for control, side in self._paths[access] if isinstance(control, If)]
        while pending:
            condition, holds = pending.pop()
            if not isinstance(condition, Instr):
                continue
            if condition.op is (ops.AND if holds else ops.OR):
                pending += [(arg, holds) for arg in condition.args]
            elif condition.op is (ops.EQ if holds else ops.NE):
                yield from ((x, y) for x, y in itertools.permutations(condition.args) if self._is_common(y))

    def _sum(self, value: Value) -> Sum:
        if value not in self._sums:
            self._sums[value] = self._expand(value)
        return self._sums[value]

    def _expand(self, value: Value) -> Sum:
        if isinstance(value, Const):
            return {}, value.value
        parts: list[tuple[Value, int]] = []
        if isinstance(value, Instr) and value.op in (ops.ADD, ops.SUB):
            parts = [(value.args[0], 1), (value.args[1], 1 if value.op is ops.ADD else -1)]
        elif isinstance(value, Instr) and value.op is ops.MUL and isinstance(value.args[1], Const):
            parts = [(value.args[0], value.args[1].value)]
        terms, offset = ({} if parts else {value: 1}), 0
        for part, factor in parts:
            inner, constant = self._sum(part)
            offset += factor * constant
            for term, coefficient in inner.items():
                terms[term] = terms.get(term, 0) + factor * coefficient
        return {term: coefficient for term, coefficient in terms.items() if coefficient}, offset
