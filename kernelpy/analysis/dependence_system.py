"""Supposes that two accesses fall on the same element, and states what follows as constraints on integers.

Each value becomes a polynomial, once for the thread that makes the first access, and once for the thread that makes
the second. For `out[i * n + k]` in a loop over `range(n)`, the constraints are

    i0 * n + k0 = i1 * n + k1        0 <= k0 < n        0 <= k1 < n

from which `i0 = i1` can be proved. A value that has no rule here is a variable, of which only its range is known.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable

from kernelpy.analysis.constraints import Constraints, Polynomial
from kernelpy.analysis.launch_facts import Fact
from kernelpy.analysis.program_info import ProgramInfo
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, For, Id, Instr, Loop, Position, Value, constants, is_const, low_bit_mask, position
from kernelpy.ir.traversal import operands

# These bound the time that a proof takes.
_MAX_DEPTH = 16
_MAX_TERMS = 24
_MAX_BRANCHES = 12
_MAX_CHECKS = 6

_DIVISIONS = (ops.FLOORDIV, ops.MOD, ops.SHR_WRAPPING, ops.AND)


class DependenceSystem:
    def __init__(
        self,
        info: ProgramInfo,
        a: Instr,
        b: Instr,
        is_shared: Callable[[Value], bool] | None = None,
        facts: Iterable[Fact] = (),
    ) -> None:
        """`is_shared` tells which values are the same in both threads. By default these are the launch's invariants."""
        is_shared = is_shared or info.is_invariant
        self._known = known = Constraints()
        variables: dict[Hashable, Polynomial] = {}
        self._threads = first, second = [_Thread(info, known, variables, is_shared) for _ in range(2)]
        for lower, upper in facts:
            known.assume_at_most(first.polynomial(lower), first.polynomial(upper))
        first.assume_path_to(a)
        second.assume_path_to(b)
        for x, y, length in zip(a.args, b.args, a.buffer.shape, strict=False):
            for side, index in ((first, x), (second, y)):
                known.assume_at_most(0, side.polynomial(index))
                known.assume_at_most(side.polynomial(index), side.polynomial(length) - 1)
            while (inner := _before_the_same_xor(info.without_casts(x), info.without_casts(y), is_shared)) is not None:
                x, y = inner
            known.assume_zero(first.polynomial(x) - second.polynomial(y))
        for given, wraps in (*first.wraps, *second.wraps):
            known.find_signs(given)
            if known.prove_at_most(0, given):
                known.assume_zero(wraps)
        known.split_equations()

    def values(self) -> list[Value]:
        """Those that the constraints speak of."""
        return [value for thread in self._threads for value in thread.polynomials]

    def is_impossible(self) -> bool:
        return self._known.are_contradictory()

    def has_the_same(self, values: Iterable[Value]) -> bool:
        first, second = self._threads
        return all(self._known.prove_zero(first.polynomial(value) - second.polynomial(value)) for value in values)

    def is_in_one_element_of_a_tile(self, shape: tuple[int, ...]) -> bool:
        first, second = self._threads
        return all(
            self._known.prove_zero(first.tile_index(*axis) - second.tile_index(*axis)) for axis in enumerate(shape)
        )


def _before_the_same_xor(x: Value, y: Value, is_shared: Callable[[Value], bool]) -> tuple[Value, Value] | None:
    """`x ^ mask` and `y ^ mask` are equal only if `x` and `y` are."""
    if isinstance(x, Instr) and isinstance(y, Instr) and x.op is y.op is ops.XOR:
        for inner, mask in ((0, 1), (1, 0)):
            if x.args[mask] is y.args[mask] and is_shared(x.args[mask]):
                return x.args[inner], y.args[inner]
    return None


class _Thread:
    def __init__(
        self,
        info: ProgramInfo,
        known: Constraints,
        variables: dict[Hashable, Polynomial],
        is_shared: Callable[[Value], bool],
    ) -> None:
        self.info, self.known, self.variables, self.is_shared = info, known, variables, is_shared
        self.polynomials: dict[Value, Polynomial] = {}
        self.wraps: list[tuple[Polynomial, Polynomial]] = []  # an index, and 1 if it counts from the end or else 0
        self.depth = 0

    def variable(self, key: Hashable, *depends_on: Value) -> Polynomial:
        is_shared = bool(depends_on) and all(map(self.is_shared, depends_on))
        key = key if is_shared else (key, self)
        if key not in self.variables:
            self.variables[key] = self.known.variable(may_be_stride=is_shared)
        return self.variables[key]

    def between(self, low: Polynomial | int, polynomial: Polynomial, high: Polynomial | int) -> Polynomial:
        self.known.assume_at_most(low, polynomial)
        self.known.assume_at_most(polynomial, high)
        return polynomial

    def tile_index(self, axis: int, length: int) -> Polynomial:
        """The row or the column within a tile."""
        return self.between(0, self.variable(axis), length - 1) if length > 1 else Polynomial.of(0)

    # Conditions

    def assume_path_to(self, access: Instr) -> None:
        """Assumes what must hold for a thread to get to `access`."""
        for length in access.buffer.shape:
            self.known.assume_at_most(1, self.polynomial(length))
        conditions = list(self.info.conditions(access))
        branches = [guard for guard in conditions if not guard.is_check][:_MAX_BRANCHES]
        checks = [guard for guard in conditions if guard.is_check][:_MAX_CHECKS]
        for guard in reversed(checks + branches):
            self.assume(guard.condition, guard.holds)

    def assume(self, condition: Value, holds: bool, depth: int = _MAX_DEPTH) -> None:
        if not isinstance(condition, Instr) or not depth:
            return
        op, args = condition.op, condition.args
        if op is ops.NOT or op is (ops.AND if holds else ops.OR):
            for arg in args:
                self.assume(arg, holds != (op is ops.NOT), depth - 1)
        elif op is ops.READ:
            self.assume_of_cell(condition, holds, depth - 1)
        elif all(arg.dtype.is_integer for arg in args):
            self.assume_comparison(op, args, holds)

    def assume_of_cell(self, read: Instr, holds: bool, depth: int) -> None:
        """`a and b` is a cell that is false, unless a branch on `a` writes `b` to it."""
        assignments = self.info.assignments[read.cell]
        possible = [each for each in assignments if not is_const(each.args[0], not holds)]
        if len(possible) == 1:
            outer = len(self.info.paths[assignments[0]])
            controls = self.info.paths[possible[0]][outer:]
            if not any(isinstance(control, For | Loop) for control, _ in controls):
                for control, side in controls:
                    self.assume(operands(control)[0], side == 0, depth)
                self.assume(possible[0].args[0], holds, depth)

    def assume_comparison(self, op: ops.Op, args: tuple[Value, ...], holds: bool) -> None:
        if op is ops.CAST and not holds:
            self.known.assume_zero(self.polynomial(args[0]))
        elif op is (ops.EQ if holds else ops.NE):
            self.known.assume_zero(self.polynomial(args[0]) - self.polynomial(args[1]))
        elif op in (ops.LT, ops.LE):
            low, high = map(self.polynomial, args if holds else args[::-1])
            self.known.assume_at_most(low + ((op is ops.LT) == holds), high)
        elif op is ops.IN_RANGE and holds:
            self.between(0, self.polynomial(args[0]), self.polynomial(args[1]) - 1)

    # Values

    def polynomial(self, value: Value) -> Polynomial:
        if isinstance(value, Const):
            return Polynomial.of(int(value.value))
        if value not in self.polynomials:
            self.depth += 1
            found = self.formula(value) if self.depth <= _MAX_DEPTH else None
            self.depth -= 1
            if found is None or len(found.terms) > _MAX_TERMS:
                found = self.variable(value, value)
            low, high = self.info.interval(value)
            self.polynomials[value] = self.between(low, found, high)
        return self.polynomials[value]

    def factor(self, value: Value) -> Polynomial:
        """A stride such as `n + 1` gets a variable of its own, so that it can be found in a product."""
        polynomial = self.polynomial(value)
        is_stride = len(polynomial.terms) > 1 and self.is_shared(value)
        return (
            self.between(polynomial, self.variable(("stride", value), value), polynomial) if is_stride else polynomial
        )

    def formula(self, value: Value) -> Polynomial | None:
        program = self.info.program
        if isinstance(value, Position):
            return self.position(value)
        if program.workgroup and value in program.grid:
            return self.variable(("groups", value), value) * program.workgroup[program.grid.index(value)]
        if loop := self.info.loops.get(value):
            return self.counter(loop)
        return self.result(value) if isinstance(value, Instr) else None

    def position(self, value: Position) -> Polynomial | None:
        program = self.info.program
        if value.id is Id.LOCAL:
            return None
        size, length = (
            program.workgroup[value.axis] if program.workgroup else 1,
            self.polynomial(program.grid[value.axis]),
        )
        if value.id is Id.GLOBAL and program.workgroup:
            group, local = (position(id, value.axis, value.dtype, program.workgroup) for id in (Id.GROUP, Id.LOCAL))
            return self.polynomial(group) * size + self.polynomial(local)
        own = self.variable(value, value)
        self.known.assume_at_most((own + 1) * size, length)
        return own

    def steps(self, value: Value, start: Value, step: Value) -> Polynomial:
        count = self.variable(("steps", value), value, start, step)
        self.known.assume_at_most(0, count)
        return self.polynomial(start) + self.factor(step) * count

    def counter(self, loop: For) -> Polynomial:
        index, (lowest, highest) = self.steps(loop.index, loop.start, loop.step), self.info.interval(loop.step)
        if lowest >= 0:
            self.between(self.polynomial(loop.start), index, self.polynomial(loop.stop) - 1)
        elif highest <= 0:
            self.between(self.polynomial(loop.stop) + 1, index, self.polynomial(loop.start))
        return index

    def induction_variable(self, read: Instr) -> Polynomial | None:
        """A cell to which one step is added again and again, as by `i += kp.grid_size()`."""
        declaration, *writes = self.info.assignments[read.cell]
        total = writes[0].args[0] if len(writes) == 1 else None
        if isinstance(total, Instr) and total.op is ops.ADD and self.info.never_wraps(total) and not read.shape:
            for old, step in itertools.permutations(map(self.info.without_casts, total.args)):
                is_own = isinstance(old, Instr) and old.op is ops.READ and old.cell is read.cell
                if is_own and self.info.comes_before(step, declaration):
                    return self.steps(read, declaration.args[0], step)
        return None

    def result(self, instr: Instr) -> Polynomial | None:
        op, args = instr.op, instr.args
        if op is ops.READ:
            return self.induction_variable(instr)
        if op is ops.TILE_INDEX:
            rows, columns = constants(args)
            return self.tile_index(0, rows) + self.tile_index(1, columns)
        if op is ops.TILE_FILL:
            return self.polynomial(args[2])
        if not args or not args[0].dtype.is_integer:
            return None
        if op is ops.WRAP:
            index, wraps = self.polynomial(args[0]), self.between(0, self.variable(("wraps", instr), instr), 1)
            self.wraps.append((index, wraps))
            return index + self.between(0, self.polynomial(args[1]) * wraps, self.polynomial(args[1]))
        if op in (ops.MIN, ops.MAX):
            own = self.variable(instr, instr)
            for arg in map(self.polynomial, args):
                self.known.assume_at_most(*((own, arg) if op is ops.MIN else (arg, own)))
            return own
        exact = self.exact_result(instr)
        if exact is None or op in _DIVISIONS or self.info.never_wraps(instr):
            return exact
        modulus = 1 << instr.dtype.bits  # one carry stands for those of the operands too
        rest = Polynomial(term for term in exact.terms.items() if term[1] % modulus)
        return rest + self.variable(("carry", instr), instr) * modulus

    def exact_result(self, instr: Instr) -> Polynomial | None:
        op, x, y = instr.op, instr.args[0], instr.args[-1]
        if op is ops.CAST:
            return self.polynomial(x)
        if op is ops.NEG:
            return self.polynomial(x) * -1
        if op in (ops.ADD, ops.SUB):
            return self.polynomial(x) + self.polynomial(y) * (1 if op is ops.ADD else -1)
        if op is ops.MUL:
            return self.polynomial(x) * int(y.value) if isinstance(y, Const) else self.factor(x) * self.factor(y)
        if op is ops.SHL_WRAPPING and isinstance(y, Const):
            return self.polynomial(x) * (1 << int(y.value) % x.dtype.bits)
        if op not in _DIVISIONS or (divisor := self.divisor(op, y)) is None:
            return None
        # The quotient and the remainder of one division share a variable.
        quotient = self.variable((x, *divisor.terms.items()), x, y)
        remainder = self.between(0, self.polynomial(x) - divisor * quotient, divisor - 1)
        return remainder if op in (ops.MOD, ops.AND) else quotient

    def divisor(self, op: ops.Op, operand: Value) -> Polynomial | None:
        if op in (ops.FLOORDIV, ops.MOD):
            divisor = self.factor(operand)
            return divisor if self.info.interval(operand)[0] > 0 or self.known.prove_at_most(1, divisor) else None
        if not isinstance(operand, Const):
            return None
        if op is ops.SHR_WRAPPING:
            return Polynomial.of(1 << operand.value % operand.dtype.bits)
        return None if low_bit_mask(operand) is None else Polynomial.of(operand.value + 1)
