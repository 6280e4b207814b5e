"""Bounds every integer of a program as written, in terms of the launch's arguments.

One walk in program order, which knows the conditions of the branches and checks around each statement. So after
`if 0 <= row < len(x)`, `row` lies in `[0, x_shape0 - 1]`, wherever it came from.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.analysis import symbolic
from kernelpy.analysis.effects import written_cells
from kernelpy.analysis.intervals import Interval, hull, implied_gaps, product, result_interval
from kernelpy.analysis.loop_bounds import loop_bound
from kernelpy.analysis.scoped import ScopedDict
from kernelpy.analysis.symbolic import Term, add, floor_divide, high, low, maximum, minimum, negate
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Break,
    Breakable,
    Cell,
    Const,
    For,
    Id,
    If,
    Instr,
    Param,
    Position,
    Program,
    Scope,
    Value,
    is_const,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Gather, Reduction
from kernelpy.ir.traversal import always_breaks, instructions
from kernelpy.ir.types import bool_, f32, is_python_int

State = dict[Cell, Interval]
Ends = tuple[Term | None, Term | None]  # None where no bound was found

_SMALL = 16  # each argument of a typical small launch, and its number of workgroups
SUMS = (ops.GROUP_SUM, ops.GROUP_SCAN, ops.SUBGROUP_SUM, ops.SUBGROUP_SCAN, ops.TILE_SUM)
_EXTREMA = (ops.GROUP_MIN, ops.GROUP_MAX, ops.SUBGROUP_MIN, ops.SUBGROUP_MAX, ops.TILE_MIN, ops.TILE_MAX)
_MOVES = (ops.TILE_FILL, ops.TILE_TRANSPOSE)


def argument_term(program: Program, param: Param) -> Term:
    least, most, typical = param.dtype.min, param.dtype.max, _SMALL
    if param.is_size:
        least, most = 0, min(most, program.size_limit)
    if param in program.grid:
        least = program.workgroup[program.grid.index(param)] if program.workgroup else 1
        typical *= least
    return symbolic.argument(param.slot, least, most, typical)


class IntegerBounds(ABC):
    """A subclass sees each statement once through the `visit` methods, and may narrow the bounds that they give."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._defined: dict[Value, Interval] = {}
        self._narrowed: ScopedDict[Value, Interval] = ScopedDict()
        self._same: dict[Value, Value] = {}  # a cast that changes nothing, or a read of a bool: its source
        self._contents: ScopedDict[Cell, Value] = ScopedDict()
        self._exits: dict[Breakable, tuple[list[Cell], list[State]]] = {}  # what a region writes, and each way out
        self._probes = 0  # how many enclosing loops are being walked with unknown bounds

    @abstractmethod
    def visit(self, instr: Instr, result: Interval | None) -> Interval | None:
        """`result` is where an integer would lie if it had any number of bits."""

    @abstractmethod
    def visit_range(self, loop: For) -> None: ...

    @abstractmethod
    def visit_carried(self, cell: Cell, ends: Ends) -> Interval:
        """Gives the bounds of a variable at the top of the loop that carries it."""

    def interval(self, value: Value) -> Interval:
        if isinstance(value, Const):
            return Interval(int(value.value), int(value.value))
        value = self._same.get(value, value)
        found = self._narrowed.get(value) or self._defined.get(value)
        if found is None:
            found = self._defined[value] = self._declared(value)
        return found

    def narrow(self, value: Value, least: Term | None, most: Term | None) -> None:
        """Tightens an interval. An end that depends on the launch is kept, so that each launch's test stays short."""

        def is_useful(old: Term, new: Term | None) -> bool:
            is_fixed = isinstance(old, int) or isinstance(new, int)
            return new is not None and (is_fixed or symbolic.depth(old) > 0)

        old = self.interval(value)
        if isinstance(value, Const) or old.low == old.high:
            return
        self._narrowed.set(
            self._same.get(value, value),
            Interval(
                maximum(old.low, least) if least is not None and is_useful(old.low, least) else old.low,
                minimum(old.high, most) if most is not None and is_useful(old.high, most) else old.high,
            ),
        )

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Instr):
                self._instr(statement)
            elif isinstance(statement, If):
                self._branch(statement)
            elif isinstance(statement, Break):
                self._leave(statement.target)
            else:
                self._region(statement)

    # Values

    def _declared(self, value: Value) -> Interval:
        program = self.program
        if isinstance(value, Position):
            if value.id is Id.LOCAL:
                return Interval(0, value.group_size - 1)
            threads = self.interval(program.grid[value.axis]).high
            return Interval(0, add(floor_divide(threads, value.group_size), -1))
        if not (isinstance(value, Param) and value.dtype.is_integer):
            return Interval.of(value.dtype)
        exactly = argument_term(program, value)
        return Interval(exactly, exactly)

    def _instr(self, instr: Instr) -> None:
        op, args = instr.op, instr.args
        self._same.pop(instr, None)
        result = self._result(instr) if instr.dtype.is_integer else None
        if not self._probes:
            result = self.visit(instr, result)
        if result is not None:
            self._defined[instr] = result
        if op is ops.CHECK:
            self._assume(args[0], True)
        elif op is ops.CAST and is_python_int(instr.dtype) and not isinstance(args[0], Const):
            self._same[instr] = self._same.get(args[0], args[0])
        elif op in (ops.DECLARE, ops.WRITE):
            self._contents.set(instr.cell, self._same.get(args[0], args[0]))
        elif op is ops.READ and instr.dtype is bool_ and (held := self._contents.get(instr.cell)):
            self._same[instr] = held

    def _result(self, instr: Instr) -> Interval:
        op, args, dtype = instr.op, instr.args, instr.dtype
        result = None
        if op is ops.READ:
            result = self._held(instr.cell) if is_python_int(dtype) else None
        elif op is ops.TILE_INDEX:
            result = Interval(0, sum(instr.shape) - 2)
        elif op is ops.TO_INTEGER:
            digits = 24 if args[0].dtype is f32 else 53
            most = 2 ** (dtype.bits - 1) - 2 ** max(0, dtype.bits - 1 - digits)  # the last float that fits
            result = Interval(-most, most)
        elif op in SUMS:
            result = product(self.interval(args[-1]), Interval(1, self.terms_in(instr)))
        elif op in _EXTREMA or op in _MOVES:
            result = self.interval(args[-1])
        elif op is ops.TILE_GATHER:
            gather = Gather.of(args)
            result = hull((self.interval(gather.tile), self.interval(gather.fill)))
        elif op is ops.SUBGROUP_SHUFFLE:
            result = hull((self.interval(args[0]), Interval(0, 0)))
        elif op is ops.WRAP:
            index, length = map(self.interval, args)
            result = index if index.is_non_negative else hull((index, length))
        elif op.effect is Effect.NONE and all(arg.dtype.kind in "biu" for arg in args):
            result = result_interval(op, [self.interval(arg) for arg in args], dtype.bits)
        is_exact = result is not None and (is_python_int(dtype) or result.lies_within(dtype.min, dtype.max))
        return result if result is not None and is_exact else Interval.of(dtype)

    def terms_in(self, total: Instr) -> int:
        """The most terms that a sum over a workgroup, a subgroup or an axis of a tile adds up."""
        if total.op is ops.TILE_SUM:
            return math.prod(Reduction.of(total.args).tile_shape) // math.prod(total.shape)
        return ops.SUBGROUP_SIZE if total.op in ops.IN_SUBGROUP else math.prod(self.program.workgroup or ())

    # Conditions

    def _assume(self, condition: Value, holds: bool) -> None:
        pending = [(condition, holds)]
        seen: set[Value] = set()
        while pending:
            condition, holds = pending.pop()
            condition = self._same.get(condition, condition)
            if not isinstance(condition, Instr) or condition in seen:
                continue
            seen.add(condition)
            op, args = condition.op, condition.args
            if op is ops.NOT:
                pending.append((args[0], not holds))
            elif op is (ops.AND if holds else ops.OR):
                pending += [(arg, holds) for arg in args]
            elif op is ops.SELECT:  # `a and b` is `b if a else a`, and `a or b` is `a if a else b`
                test, taken, other = args if holds else (args[0], args[2], args[1])
                if other is test or is_const(other, not holds):
                    pending += [(test, holds), (taken, holds)]
            elif len(args) == 2 and args[0].dtype.is_integer:
                self._assume_comparison(op, *args, holds=holds)

    def _assume_comparison(self, op: ops.Op, a: Value, b: Value, *, holds: bool) -> None:
        for x, y, gap in implied_gaps(op, a, b, holds):
            least, most = self.interval(x).low, self.interval(y).high
            self.narrow(x, None, add(most, gap))
            self.narrow(y, add(least, -gap), None)
        if op is ops.IN_RANGE and holds:
            length = self.interval(b).high
            self.narrow(a, 0, add(length, -1))
            if isinstance(a, Instr) and a.op is ops.WRAP:
                self.narrow(a.args[0], negate(length), add(length, -1))

    # Control flow

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with self._narrowed.scope(), self._contents.scope():
            yield

    def _held(self, cell: Cell) -> Interval:
        held = self._contents.get(cell)
        assert held is not None
        return self.interval(held)

    def _hold(self, state: State) -> None:
        for cell, interval in state.items():
            self._contents.set(cell, placeholder := Value(cell.dtype))
            self._defined[placeholder] = interval

    def _join(self, cells: list[Cell], states: list[State]) -> None:
        self._hold({cell: hull(state[cell] for state in states) for cell in cells if states})

    def _written(self, statement: If | Breakable) -> tuple[list[Cell], list[Cell]]:
        """The Python integers and the bools that are declared before `statement`, and written in it."""
        cells = [cell for cell in written_cells([statement]) if self._contents.get(cell)]
        cells.sort(key=lambda cell: cell.name)  # so that the same kernel always makes the same assumptions
        return [cell for cell in cells if is_python_int(cell.dtype)], [cell for cell in cells if cell.dtype is bool_]

    def _branch(self, branch: If) -> None:
        (integers, bools), condition = self._written(branch), self._same.get(branch.condition, branch.condition)
        states, truths = [], []
        sides = (True, branch.then), (False, branch.otherwise)
        for holds, block in sides:
            with self._scope():
                self._assume(condition, holds)
                self.block(block)
                truths.append([self._contents.get(cell) or Value(bool_) for cell in bools])
                if not always_breaks(block):
                    states.append({cell: self._held(cell) for cell in integers})
        self._join(integers, states)
        for cell, *choices in zip(bools, *truths, strict=True):
            self._contents.set(cell, Instr(bool_, ops.SELECT, (condition, *choices)))
        for holds, block in sides:
            if always_breaks(block):
                self._assume(condition, not holds)

    def _leave(self, region: Breakable) -> None:
        cells, states = self._exits[region]
        states.append({cell: self._held(cell) for cell in cells})

    def _region(self, region: Breakable) -> None:
        integers, bools = self._written(region)
        for cell in bools:
            self._contents.set(cell, Value(bool_))
        entry = {cell: self._held(cell) for cell in integers}
        if isinstance(region, Scope):
            return self._join(integers, self._walk(region, integers, {}))
        count = self._enter(region) if isinstance(region, For) else None
        read = {instr.cell for instr in instructions(region.body) if instr.op is ops.READ}
        carried = [cell for cell in integers if cell in read]
        if self._probes:  # an enclosing loop is being solved; a second walk would double the time at each level
            ends, states = self._probe(region, integers, carried, count)
            self._join(integers, [entry, *states])
            return self._hold({cell: self._or_unknown(cell, ends[cell]) for cell in carried})
        head: State = {}
        if carried:
            outer, self._exits = self._exits, {target: (cells, []) for target, (cells, _) in self._exits.items()}
            ends = self._probe(region, integers, carried, count)[0]
            self._exits = outer
            head = {cell: self.visit_carried(cell, ends[cell]) for cell in carried}
        self._join(integers, [entry, *self._walk(region, integers, head)])
        self._hold(head)

    def _walk(self, region: Breakable, cells: list[Cell], head: State) -> list[State]:
        """What the cells hold at each break from the region, and at the end of its body."""
        self._exits[region] = cells, []
        with self._scope():
            self._hold(head)
            self.block(region.body)
            if not always_breaks(region.body):
                self._leave(region)
        return self._exits.pop(region)[1]

    def _enter(self, loop: For) -> Term:
        """Bounds the counter, and gives the most iterations."""
        start, stop, step = map(self.interval, (loop.start, loop.stop, loop.step))
        rising, falling = Interval(start.low, add(stop.high, -1)), Interval(add(stop.low, 1), start.high)
        index = rising if step.is_non_negative else falling if high(step.high) <= 0 else hull((rising, falling))
        self._defined[loop.index] = index
        if not self._probes:
            self.visit_range(loop)
        stride = max(1, low(step.low), -high(step.high))
        return maximum(add(floor_divide(add(index.high, negate(index.low)), stride), 1), 0)

    def _probe(
        self, loop: Breakable, cells: list[Cell], carried: list[Cell], count: Term | None
    ) -> tuple[dict[Cell, Ends], list[State]]:
        """Walks the loop with unknown bounds for its loop-carried variables, and solves for them."""
        self._probes += 1
        unknowns = {cell: [symbolic.unknown((cell, sign), self._probes) for sign in (-1, 1)] for cell in carried}
        states = self._walk(loop, cells, {cell: Interval(*pair) for cell, pair in unknowns.items()})
        self._probes -= 1

        def solved(cell: Cell, end: int) -> Term | None:
            later = (state[cell][end] for state in states)
            return loop_bound((-1, 1)[end], unknowns[cell][end], self._held(cell)[end], later, count)

        return {cell: (solved(cell, 0), solved(cell, 1)) for cell in carried}, states

    def _or_unknown(self, cell: Cell, ends: Ends) -> Interval:
        unsolved = (symbolic.unknown((cell, end), len(self._exits) + 1) for end in ("least", "most"))
        return Interval(*(other if end is None else end for end, other in zip(ends, unsolved, strict=True)))
