"""Value-range analysis: an interval for each integer, and bounds on differences, at one point in a program.

    for i in range(n):       i - n <= -1
        if i > 0:            1 <= i
            x[i - 1]         so 0 <= i - 1 < n

The caller walks the program in order, and passes in each instruction and each condition that holds. Arithmetic wraps,
so nothing is known of a result that might overflow.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.analysis.intervals import Interval, implied_gaps, result_interval
from kernelpy.analysis.scoped import ScopedDict
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, For, Instr, Param, Position, Program, Value

_SEARCH_DEPTH = 3


class Ranges:
    def __init__(self, program: Program) -> None:
        self._size_limit = program.size_limit
        self._intervals: ScopedDict[Value, tuple[int, int]] = ScopedDict()
        self._gaps: ScopedDict[tuple[Value, Value], int] = ScopedDict()  # (a, b): c means a - b <= c
        self._truths: ScopedDict[Value, bool] = ScopedDict()
        self._offsets: dict[Value, tuple[Value, int]] = {}  # a: (b, c) means a == b + c, without overflow

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self._intervals.scope(), self._gaps.scope(), self._truths.scope():
            yield

    def interval(self, value: Value) -> tuple[int, int]:
        if isinstance(value, Const):
            return int(value.value), int(value.value)
        base, offset = self._split(value)
        low, high = self._intervals.get(base) or _declared_interval(base, self._size_limit)
        return low + offset, high + offset

    def define(self, instr: Instr) -> None:
        if not instr.dtype.is_integer or not all(arg.dtype.kind in "biu" for arg in instr.args):
            return
        interval = result_interval(instr.op, [Interval(*self.interval(arg)) for arg in instr.args], instr.dtype.bits)
        if interval is None or not interval.lies_within(instr.dtype.min, instr.dtype.max):
            return
        op, args = instr.op, instr.args
        if op in (ops.ADD, ops.SUB) and isinstance(args[1], Const):
            base, offset = self._split(args[0])
            self._offsets[instr] = base, offset + (args[1].value if op is ops.ADD else -args[1].value)
        elif op is ops.CAST:
            self._offsets[instr] = self._split(args[0])
        else:
            self._intervals.set(instr, interval.at_any_launch())
            if op is ops.MOD and self.interval(args[1])[0] > 0:
                self._assume_gap(instr, args[1], -1)

    def enter(self, loop: For) -> None:
        lowest_step, highest_step = self.interval(loop.step)
        if lowest_step >= 0:
            self._assume_gap(loop.start, loop.index, 0)
            self._assume_gap(loop.index, loop.stop, -1)
        elif highest_step <= 0:
            self._assume_gap(loop.index, loop.start, 0)
            self._assume_gap(loop.stop, loop.index, -1)

    def assume(self, condition: Value, holds: bool) -> None:
        pending = [(condition, holds)]
        while pending:
            condition, holds = pending.pop()
            if self._truths.get(condition) is not None:
                continue
            self._truths.set(condition, holds)
            if not isinstance(condition, Instr):
                continue
            if condition.op is ops.NOT:
                pending.append((condition.args[0], not holds))
            elif condition.op is (ops.AND if holds else ops.OR):
                pending += [(arg, holds) for arg in condition.args]
            elif len(condition.args) == 2 and condition.args[0].dtype.is_integer:
                self._assume_comparison(condition.op, *condition.args, holds=holds)

    def truth(self, condition: Value) -> bool | None:
        """What a bool was assumed to be."""
        return self._truths.get(condition)

    def compare(self, op: ops.Op, a: Value, b: Value) -> bool | None:
        """The result of comparing two integers, if it is certain."""
        if op is ops.IN_RANGE:
            return True if self.interval(a)[0] >= 0 and self.at_most(a, b, -1) else None
        if op in (ops.EQ, ops.NE):
            return op is ops.NE if self.at_most(a, b, -1) or self.at_most(b, a, -1) else None
        gap = -1 if op is ops.LT else 0
        return True if self.at_most(a, b, gap) else False if self.at_most(b, a, -gap - 1) else None

    def at_most(self, a: Value, b: Value, gap: int, depth: int = _SEARCH_DEPTH) -> bool:
        """Whether `a - b <= gap` for certain."""
        if self.interval(a)[1] - self.interval(b)[0] <= gap:
            return True
        (a, a_offset), (b, b_offset) = self._split(a), self._split(b)
        gap += b_offset - a_offset
        known = 0 if a is b else self._gaps.get((a, b))
        if known is not None and known <= gap:
            return True
        if depth and isinstance(a, Instr) and a.op in (ops.MIN, ops.MAX):
            return (any if a.op is ops.MIN else all)(self.at_most(arg, b, gap, depth - 1) for arg in a.args)
        return False

    def _split(self, value: Value) -> tuple[Value, int]:
        return self._offsets.get(value) or (value, 0)

    def _assume_comparison(self, op: ops.Op, a: Value, b: Value, *, holds: bool) -> None:
        for gap in implied_gaps(op, a, b, holds):
            self._assume_gap(*gap)
        if op is (ops.NE if holds else ops.EQ):
            for low, high in ((a, b), (b, a)):
                if self.at_most(low, high, 0):
                    self._assume_gap(low, high, -1)
        elif op is ops.IN_RANGE and holds:
            self._narrow(a, 0, a.dtype.max)
            self._assume_gap(a, b, -1)

    def _assume_gap(self, a: Value, b: Value, gap: int) -> None:
        a_low, b_high = self.interval(a)[0], self.interval(b)[1]
        self._narrow(a, a_low, b_high + gap)
        self._narrow(b, a_low - gap, b_high)
        (a, a_offset), (b, b_offset) = self._split(a), self._split(b)
        gap += b_offset - a_offset
        known = self._gaps.get((a, b))
        self._gaps.set((a, b), gap if known is None else min(known, gap))

    def _narrow(self, value: Value, low: int, high: int) -> None:
        base, offset = self._split(value)
        known_low, known_high = self.interval(base)
        low, high = max(low - offset, known_low), min(high - offset, known_high)
        if low <= high:  # otherwise this point is never reached, and any fact will do
            self._intervals.set(base, (low, high))


def _declared_interval(value: Value, size_limit: int) -> tuple[int, int]:
    if isinstance(value, Position):
        return 0, value.count(size_limit) - 1
    if isinstance(value, Param) and value.is_size:
        return 0, min(size_limit, value.dtype.max)
    return value.dtype.min, value.dtype.max
