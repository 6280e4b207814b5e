"""Chooses how many bits each Python integer takes, and where it must be checked for overflow.

An operation stays in 32 bits if its bounds prove that it fits: at any launch, or at those that pass a test of their
arguments. Otherwise it takes 64, and is checked unless it provably fits those. A loop's variable for which no bound is
found stays in 32 bits with a check, as does a small step from it, since 64 would slow down every search and count.
"""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.integer_bounds import SUMS, Ends, IntegerBounds
from kernelpy.analysis.intervals import Interval
from kernelpy.analysis.symbolic import maximum, minimum
from kernelpy.ir import ops
from kernelpy.ir.nodes import Cell, Const, For, Instr, Program, Value, constants
from kernelpy.ir.traversal import operands
from kernelpy.ir.types import DType, fixed, i32, i64, is_python_int

_SMALL_STEP = 1 << 16
DIVISIONS = (ops.FLOORDIV, ops.MOD)
_GROWING = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.ABS, ops.FLOORDIV, ops.SHL, ops.POW, *SUMS)


class Limits(NamedTuple):
    """What a value must be checked against at run time. None is an end that it cannot pass."""

    least: int | None
    most: int | None

    def __bool__(self) -> bool:
        return self != (None, None)


class Widths(IntegerBounds):
    def __init__(self, program: Program, assumptions: Assumptions) -> None:
        super().__init__(program)
        self._assumptions = assumptions
        self._fixed_cells: set[Cell] = set()
        self._counters: set[Value | Cell] = set()  # loop counters, loop-carried variables, and small steps from them
        # The type of each value and cell. For an instruction or a loop, it is also that of its Python integer operands.
        self.types: dict[Value | Cell | For, DType] = {}
        self.operand_limits: dict[tuple[Instr | For, Value], Limits] = {}
        self.result_limits: dict[Instr, Limits] = {}
        self.unproved_domains: set[Instr] = set()  # the divisor may be 0, or the count or the exponent negative
        self.from_the_start: set[Instr] = set()  # the wraps and range tests of indices that are never negative
        self.block(program.body)

    def visit(self, instr: Instr, result: Interval | None) -> Interval | None:
        op, integers = instr.op, [arg for arg in instr.args if is_python_int(arg.dtype)]
        if isinstance(cell := instr.target, Cell):
            if is_python_int(cell.dtype):
                self._access(instr, cell)
        elif op is ops.CHECK_RANGE:
            self._require(instr, instr.args[0], *constants(instr.args[1:]))
        elif op is ops.CAST:
            source = instr.args[0]
            if is_python_int(instr.dtype):
                self.types[instr] = self.types.get(source) or (source.dtype if source.dtype.bits >= 32 else i32)
        elif integers and op not in (ops.CHECK, ops.REPORT):
            return self._operation(instr, integers, result)
        return result

    def visit_range(self, loop: For) -> None:
        if is_python_int(loop.index.dtype):
            self._counters.add(loop.index)
            self.types[loop] = self.types[loop.index] = self._type_for(loop, list(operands(loop)), None)

    def visit_carried(self, cell: Cell, ends: Ends) -> Interval:
        least, most = ends
        bounds = Interval(0 if least is None else least, 0 if most is None else most)
        if self.types[cell].bits < 64 and self._overflow_limits(bounds, self.types[cell]):
            self.types[cell] = i64
        self._fixed_cells.add(cell)
        self._counters.add(cell)
        dtype = self.types[cell]
        found = Interval(dtype.min if least is None else least, dtype.max if most is None else most)
        return _clamped(found, self._overflow_limits(found, dtype))

    def _access(self, instr: Instr, cell: Cell) -> None:
        if instr.op is ops.DECLARE:
            self.types[cell] = fixed(cell.dtype)
        if instr.op is ops.READ:
            self._fixed_cells.add(cell)
            self.types[instr] = self.types[cell]
            if cell in self._counters:
                self._counters.add(instr)
            return
        (value,) = instr.args
        if cell not in self._fixed_cells and self.types[cell].bits < 64 and not self._fits(value, self.types[cell]):
            self.types[cell] = i64
        self._require(instr, value, self.types[cell].min, self.types[cell].max)

    def _operation(self, instr: Instr, integers: list[Value], result: Interval | None) -> Interval | None:
        if is_python_int(instr.dtype) and not self._is_in_domain(instr):
            self.unproved_domains.add(instr)
        if instr.op in (ops.WRAP, ops.IN_RANGE) and self._is_never_negative(instr.args[0]):
            self.from_the_start.add(instr)
        usual = fixed(integers[0].dtype)
        may_grow = instr.op in _GROWING or (instr.op is ops.NOT and usual.kind == "u")
        grown = result if may_grow else None
        if self._is_small_step(instr):
            self._counters.add(instr)
        dtype = self.types[instr] = self._type_for(instr, integers, None if instr in self._counters else grown)
        if grown is None or not (limits := self._overflow_limits(grown, dtype)):
            return result
        if instr.op in SUMS:
            terms = self.terms_in(instr)
            self._require(instr, integers[0], -(-dtype.min // terms), dtype.max // terms)
        else:
            self.result_limits[instr] = limits
        return _clamped(grown, limits)

    def _is_never_negative(self, index: Value) -> bool:
        """A tile of indices is worth a test at launch. For others, their many signs would each need a compilation."""
        if isinstance(index, Instr) and index.op is ops.WRAP:
            return index in self.from_the_start
        bounds = self.interval(index)
        return self._assumptions.is_at_least(bounds.low, 0) if index.shape else bounds.is_non_negative

    def _is_in_domain(self, instr: Instr) -> bool:
        known = self._assumptions
        if instr.op in DIVISIONS:
            least, most = self.interval(instr.args[1])
            return known.is_at_least(least, 1) or known.is_at_most(most, -1)
        return instr.op not in (ops.SHL, ops.SHR, ops.POW) or known.is_at_least(self.interval(instr.args[1]).low, 0)

    def _is_small_step(self, instr: Instr) -> bool:
        """Whether `instr` adds a small number to a loop's variable that has no symbolic bound, as `count += 1` may."""
        if instr.op not in (ops.ADD, ops.SUB) or fixed(instr.dtype) is not i32:
            return False
        return any(
            counter in self._counters
            and all(isinstance(end, int) for end in self.interval(counter))
            and self.interval(step).lies_within(-_SMALL_STEP, _SMALL_STEP)
            for counter, step in (instr.args, instr.args[::-1])
        )

    def _type_for(self, user: Instr | For, integers: list[Value], result: Interval | None) -> DType:
        usual = fixed(integers[0].dtype)
        if all(self._fits(value, usual) for value in integers) and not (
            result and self._overflow_limits(result, usual)
        ):
            return usual
        for value in integers:
            self._require(user, value, i64.min, i64.max)
        return i64

    def _fits(self, value: Value, dtype: DType) -> bool:
        return not self._limits(value, dtype.min, dtype.max)

    def _require(self, user: Instr | For, value: Value, least: int, most: int) -> None:
        if limits := self._limits(value, least, most):
            self.operand_limits[user, value] = limits
            self.narrow(value, *limits)

    def _limits(self, value: Value, least: int, most: int) -> Limits:
        bounds = self.interval(value)
        if not isinstance(value, Const):
            held = self.types[value]
            bounds = Interval(least if held.min >= least else bounds.low, most if held.max <= most else bounds.high)
        return self._unproved_limits(bounds, least, most)

    def _overflow_limits(self, bounds: Interval, dtype: DType) -> Limits:
        return self._unproved_limits(bounds, dtype.min, dtype.max)

    def _unproved_limits(self, bounds: Interval, least: int, most: int) -> Limits:
        return Limits(
            None if self._assumptions.is_at_least(bounds.low, least) else least,
            None if self._assumptions.is_at_most(bounds.high, most) else most,
        )


def _clamped(bounds: Interval, limits: Limits) -> Interval:
    return Interval(
        bounds.low if limits.least is None else maximum(bounds.low, limits.least),
        bounds.high if limits.most is None else minimum(bounds.high, limits.most),
    )
