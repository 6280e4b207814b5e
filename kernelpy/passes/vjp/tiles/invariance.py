"""Proves that a running maximum only keeps exponentials in range, and that no output depends on it otherwise.

Suppose that each new maximum were moved by some amount of its own. Then `s - top` would *shift*, `exp(s - top)` and its
rescaled sums would *scale*, and the quotient of two such sums would not change. This follows each value's response.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

from kernelpy.analysis.effects import written_cells
from kernelpy.analysis.program_info import ProgramInfo
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Cell, Const, For, If, Instr, Loop, Program, Statement, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Dot, Fill, Reduction
from kernelpy.ir.traversal import instructions, operands
from kernelpy.ir.types import f64

Factors = frozenset[tuple[Value, int]]  # a product of powers of numbers that are known only at run time
Rates = Mapping[tuple[Statement, Factors], float]  # by the statement that made the maximum

_EXPONENTIALS = {ops.EXP: 1.0, ops.EXP2: math.log(2)}
_LOGARITHMS = {ops.LOG: 1.0, ops.LOG2: 1 / math.log(2)}


class Response(NamedTuple):
    """A value shifts by the sum of the amounts times their rates, or scales by the exponential of that."""

    rates: Rates
    scales: bool = False


UNCHANGED, ZERO = Response({}), Response({}, scales=True)  # 0 scales at any rate
Known = Response | None


def number_in(value: Value) -> float | None:
    """Of a constant, or of a tile that is full of one."""
    value = Fill.of(value.args).value if isinstance(value, Instr) and value.op is ops.TILE_FILL else value
    return value.value if isinstance(value, Const) else None


class Invariance:
    def __init__(
        self, program: Program, top: Cell, span: Block, outputs: Container[Buffer], wiped: Collection[Cell]
    ) -> None:
        """`span` has the statements from the first that writes `top` to the last.

        The `wiped` sums count as starting from 0, since their first rescaling is by `exp(-inf)`.
        """
        self.span, self.wiped = span, wiped
        self.top, self.outputs, self.within = top, outputs, set(instructions(span))
        self.info = ProgramInfo(program)
        self.maxima = {write.args[0] for write in self.within if write.op is ops.WRITE and write.target is top}
        self.guards: set[Instr] = set()  # each is `where(new == -inf, 0, new)`
        # Each is `where(total == 0, 1, total)`, which we take for `total`, with the cells that then scale.
        self.divisors: dict[Instr, list[Cell]] = {}
        self.tolerance = 1e-13 if top.dtype is f64 else 1e-6  # constants such as log2(e) are rounded
        self.values: dict[Value, Known] = {}
        self.cells: dict[Cell, Known] = {}
        self.latest: Statement | None = None
        self.holds = True
        self.block(program.body)

    def of(self, value: Value) -> Known:
        return ZERO if value.dtype.is_float and number_in(value) == 0 else self.values.get(value, UNCHANGED)

    def require_unchanged(self, values: tuple[Value, ...]) -> None:
        self.holds &= all(self.of(value) in (UNCHANGED, ZERO) for value in values)

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Instr):
                self.instr(statement)
                continue
            self.require_unchanged(operands(statement))
            if statement is self.span[0]:
                self.cells |= dict.fromkeys(self.wiped, ZERO)
            if isinstance(statement, If):
                self.branch(statement)
            elif isinstance(statement, For | Loop):
                self.loop(statement)
            else:  # a break would leave with another state than the end of its block has
                self.holds &= not any(response is None or response.rates for response in self.cells.values())
            if statement is self.span[-1]:
                self.holds &= all(_scales(self.cells[cell] or UNCHANGED) for cell in self.wiped)
        if any(isinstance(s, Instr) and s.op is ops.DECLARE and s.cell is self.top for s in block):
            self.latest = None
            self.rename(None)

    def branch(self, branch: If) -> None:
        before, latest, ends = self.cells, self.latest, []
        for side in (branch.then, branch.otherwise):
            self.cells, self.latest = dict(before), latest
            self.block(side)
            if self.top in written_cells([branch]):
                self.rename(branch)
            ends.append(self.cells)
        self.cells = {cell: self.joined(ends[0][cell], ends[1][cell]) for cell in before}

    def loop(self, loop: For | Loop) -> None:
        if raises := self.top in written_cells(loop.body):
            self.rename(loop)
        before = None
        while before != self.cells:
            before = dict(self.cells)
            self.block(loop.body)
            if raises:
                self.rename(loop)
            self.cells = {cell: self.joined(response, self.cells[cell]) for cell, response in before.items()}

    def rename(self, name: Statement | None) -> None:
        """Where paths meet, the latest maximum gets one name. What depends on an earlier one is unknown."""
        for cell, response in self.cells.items():
            if response and response.rates:
                is_current = name is not None and all(maximum is self.latest for maximum, _ in response.rates)
                rates = {(name, factors): rate for (_, factors), rate in response.rates.items() if name}
                self.cells[cell] = Response(rates, response.scales) if is_current else None
        self.latest, self.cells[self.top] = name, _shift_by(name) if name else None

    def instr(self, instr: Instr) -> None:
        op, target = instr.op, instr.target
        if op is ops.READ:
            self.values[instr] = self.cells[instr.cell]
        elif target is self.top:
            self.latest = instr.args[0] if op is ops.WRITE and isinstance(instr.args[0], Instr) else None
            self.cells[self.top] = _shift_by(self.latest) if self.latest else None
        elif isinstance(target, Cell):
            self.cells[target] = self.of(instr.args[0])
        elif target in self.outputs and op.effect is not Effect.LOAD:
            self.require_unchanged(instr.args)
        else:
            self.values[instr] = _shift_by(instr) if instr in self.maxima else self.response(instr)
            if instr in self.within and self.needs_its_own_maximum(instr):
                self.values[instr] = None

    def needs_its_own_maximum(self, instr: Instr) -> bool:
        """Under the final maximum an early sum may underflow, so only more sums may be made of it."""
        moves = [bool(response and response.rates) for response in map(self.of, instr.args)]
        magnifies = instr.op is ops.DIV or instr.op in _LOGARITHMS
        return (magnifies and moves[-1]) or (any(moves) and self.values[instr] == UNCHANGED)

    def response(self, instr: Instr) -> Known:
        op, given = instr.op, [self.of(arg) for arg in instr.args]
        known = [response for response in given if response is not None]
        if op is ops.SELECT and (kept := self.special_case(instr)):
            return self.of(kept)
        if len(known) < len(given):
            return None
        if op is ops.MUL and ZERO in known:
            return ZERO
        if not any(response.rates for response in known):
            return UNCHANGED
        first, last = known[0], known[-1]
        if op in (ops.ADD, ops.SUB) and not (_scales(first) or _scales(last)):
            return self.sum(first, last, -1 if op is ops.SUB else 1, scales=False)
        if op in (ops.ADD, ops.SUB, ops.MIN, ops.MAX):
            return self.joined(first, last)
        if op in (ops.MUL, ops.DIV):
            return self.product(instr, first, last)
        if op is ops.SELECT and first == UNCHANGED:
            return self.selected(instr.args[1], instr.args[2])
        if op is ops.NEG:
            return first if first.scales else _times(first, -1)
        if op is ops.CAST and instr.dtype.is_float:
            return first
        if op in _EXPONENTIALS and not first.scales:
            return _times(first, _EXPONENTIALS[op])._replace(scales=True)
        if op in _LOGARITHMS and first.scales:
            return _times(first, _LOGARITHMS[op])._replace(scales=False)
        if op.rule is Rule.TEST and ZERO in known and (_scales(first) or _scales(last)):
            return UNCHANGED
        if op.rule is Rule.TEST and instr not in self.within and any(map(_is_infinite, instr.args)):
            return UNCHANGED
        return self.of_tile_op(instr)

    def of_tile_op(self, instr: Instr) -> Known:
        """A sum keeps a scale that all of its terms share."""
        rows, columns = self.top.shape or (1, 1)
        if instr.op is ops.TILE_SUM and (response := self.of((fields := Reduction.of(instr.args)).tile)):
            is_shared = (rows == 1 or fields.rows > 1) and (columns == 1 or fields.columns > 1)
            return response if response.scales and is_shared else None
        if instr.op is ops.TILE_DOT:
            a, b = map(self.of, Dot.of(instr.args).factors)
            response, length = (a, columns) if b == UNCHANGED else (b, rows) if a == UNCHANGED else (None, 0)
            return response if response and response.scales and length == 1 else None
        return None

    def special_case(self, select: Instr) -> Value | None:
        """`x`, if this is `where(x == special, other, x)` for a row that has seen nothing."""
        test, other, kept = select.args
        if not (
            isinstance(test, Instr) and test.op is ops.EQ and test.args[0] is kept and number_in(other) is not None
        ):
            return None
        if kept in self.maxima and _is_infinite(test.args[1]) and not _is_infinite(other):
            self.guards.add(select)
            return kept
        response = self.of(kept)
        if response and _scales(response) and number_in(test.args[1]) == 0 and select not in self.within:
            self.divisors[select] = [cell for cell, held in self.cells.items() if held and held.rates]
            return kept
        return None

    def selected(self, x: Value, y: Value) -> Known:
        """An infinity shifts at any rate."""
        for value, other in ((x, y), (y, x)):
            if _is_infinite(other) and (response := self.of(value)) and not response.scales:
                return response
        return self.joined(self.of(x), self.of(y))

    def product(self, instr: Instr, first: Response, last: Response) -> Known:
        power = -1 if instr.op is ops.DIV else 1
        if all(response.scales or not response.rates for response in (first, last)):
            return self.sum(first, last, power, scales=True)
        shift, factor = (first, instr.args[1]) if first.rates else (last, instr.args[0])
        if (first.rates and last.rates) or (power < 0 and last.rates) or not (parts := self.factors(factor)):
            return None
        number, powers = parts
        rates = {}
        for (maximum, factors), rate in shift.rates.items():
            total = Counter(dict(factors))
            total.update({value: power * n for value, n in powers.items()})
            rates[maximum, frozenset(pair for pair in total.items() if pair[1])] = rate * number**power
        return Response(rates)

    def factors(self, value: Value) -> tuple[float, Counter[Value]] | None:
        """A number that is the same in every iteration, as a constant and the others that it is the product of."""
        if isinstance(value, Const):
            return (value.value, Counter()) if value.value and math.isfinite(value.value) else None
        if isinstance(value, Instr) and value.op is ops.MUL:
            first, last = map(self.factors, value.args)
            return first and last and (first[0] * last[0], first[1] + last[1])
        is_fixed = self.info.is_invariant(value) or all(isinstance(x, If) for x, _ in self.info.paths[value])
        return (1, Counter([value])) if is_fixed and not value.shape else None

    def sum(self, first: Response, last: Response, sign: int, *, scales: bool) -> Response:
        pairs = {key: (first.rates.get(key, 0), sign * last.rates.get(key, 0)) for key in {**first.rates, **last.rates}}
        rates = {key: x + y for key, (x, y) in pairs.items() if not math.isclose(x, -y, rel_tol=self.tolerance)}
        return Response(rates, scales and bool(rates))

    def joined(self, first: Known, last: Known) -> Known:
        if first is None or last is None:
            return None
        if ZERO in (first, last):
            other = last if first == ZERO else first
            return other if other.scales or not other.rates else None
        is_same = first.scales == last.scales and not self.sum(first, last, -1, scales=False).rates
        return first if is_same else None


def _shift_by(maximum: Statement) -> Response:
    return Response({(maximum, frozenset()): 1.0})


def _times(response: Response, number: float) -> Response:
    return response._replace(rates={key: rate * number for key, rate in response.rates.items()})


def _scales(response: Response) -> bool:
    return response.scales and bool(response.rates)


def _is_infinite(value: Value) -> bool:
    return math.isinf(number_in(value) or 0)
