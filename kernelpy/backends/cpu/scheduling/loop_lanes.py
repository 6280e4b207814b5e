"""Puts the lanes along a loop whose iterations are independent, apart from reductions.

    for k in range(n): total += f(x[k])   ->   sums[0] = total
                                               for k in range(n), in lanes:
                                                   term = -0.0; term += f(x[k]); atomic_add(sums, 0, term)
                                               total = sums[0]

`sums` belongs to the thread. The emitter adds a vector of floats to it one lane after another, which keeps the order of
the sum. It may reorder any other reduction, and any that has fast maths.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from kernelpy.analysis.effects import accesses_by_buffer, has_exits, invariants, written_cells
from kernelpy.backends.cpu.scheduling.schedule import ALONG_LANES
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Breakable, Cell, Const, For, If, Instr, Program, Space, Value, const, fixed_buffer
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, operands, walk
from kernelpy.ir.types import DType, bool_, i32
from kernelpy.ir.updates import identity

_ATOMICS = {atomic.combine: atomic for atomic in ops.ATOMICS if atomic.combine}


@dataclass
class Reduction:
    combine: Op | None = None
    is_fast: bool = True

    def is_ordered(self, dtype: DType) -> bool:
        return dtype.is_float and self.combine is ops.ADD and not self.is_fast


def reductions(loop: For) -> dict[Cell, Reduction] | None:
    """What each cell that the loop carries is reduced by, or None if its iterations cannot be lanes."""
    instrs = list(instructions(loop.body))
    is_ordered = any(instr.op is ops.REPORT or instr.op.effect is Effect.ATOMIC for instr in instrs)
    if has_exits(loop) or is_ordered or not isinstance(loop.step, Const) or not _has_independent_accesses(loop):
        return None
    written = written_cells(loop.body) - {instr.cell for instr in instrs if instr.op is ops.DECLARE}
    carried = dict.fromkeys(instr.cell for instr in instrs if instr.target in written)
    found = {cell: reduction for cell in carried if (reduction := _Flow(cell).reduction(loop))}
    return found if len(found) == len(carried) else None


def spread_loops(program: Program, chosen: Container[For], width: int) -> Program:
    return _Spread(program, chosen, width).run()


def _has_independent_accesses(loop: For) -> bool:
    """Whether each iteration has its own elements of every array that the loop writes."""
    _, changing = invariants(loop)

    def tells_the_iteration(index: Value) -> bool:
        if not isinstance(index, Instr) or index not in changing:
            return index is loop.index
        if not index.dtype.is_integer:
            return False
        moving = [arg for arg in index.args if arg in changing]
        is_widened = index.op is ops.CAST and index.dtype.bits >= moving[0].dtype.bits if moving else False
        return len(moving) == 1 and (index.op in (ops.ADD, ops.SUB) or is_widened) and tells_the_iteration(moving[0])

    for accesses in accesses_by_buffer(loop.body).values():
        if any(access.op is not ops.LOAD for access in accesses):
            columns = zip(*(access.indices for access in accesses), strict=True)
            if not any(len(set(column)) == 1 and tells_the_iteration(column[0]) for column in columns):
                return False
    return True


class _NotAReductionError(Exception):
    pass


class _Flow:
    """Follows a cell's value through one iteration. It may only be chosen, copied, and combined with other values."""

    def __init__(self, cell: Cell) -> None:
        self.cell, self.found = cell, Reduction()
        self.steps: dict[Value | Cell, int] = {cell: 0}  # the most times that each may have been combined

    def reduction(self, loop: For) -> Reduction | None:
        dtype = self.cell.dtype
        try:
            self.follow(loop.body)
        except _NotAReductionError:
            return None
        if self.found.combine is None or dtype is bool_ or dtype.is_narrow_float:
            return None
        return None if self.found.is_ordered(dtype) and self.steps[self.cell] > 1 else self.found

    def follow(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Instr):
                self.follow_instr(statement)
                continue
            _refuse_if(any(value in self.steps for value in operands(statement)))
            if isinstance(statement, If):
                self.follow(statement.then)
                self.follow(statement.otherwise)
            elif isinstance(statement, Breakable) and any(self.is_touched(each) for each in walk(statement.body)):
                self.follow(statement.body)
                self.steps[self.cell] += 2  # a loop may combine it any number of times

    def is_touched(self, statement: object) -> bool:
        if isinstance(statement, Instr) and statement.target in self.steps:
            return True
        return any(value in self.steps for value in operands(statement))  # type: ignore[arg-type]

    def follow_instr(self, instr: Instr) -> None:
        op, args, steps = instr.op, instr.args, self.steps
        carrying = [arg in steps for arg in args]
        if op is ops.READ and instr.cell in steps:
            steps[instr] = steps[instr.cell]
        elif op is ops.WRITE and (carrying[0] or instr.cell in steps):
            _refuse_if(not (carrying[0] and instr.cell in steps))
            steps[instr.cell] = max(steps[instr.cell], steps[args[0]])
        elif not any(carrying):
            return
        elif op is ops.DECLARE:
            steps[instr.cell] = steps[args[0]]
        elif op is ops.SELECT:
            _refuse_if(carrying != [False, True, True])
            steps[instr] = max(steps[args[1]], steps[args[2]])
        else:
            combine = ops.ADD if op is ops.SUB and carrying[0] else op
            _refuse_if(combine not in _ATOMICS or all(carrying) or self.found.combine not in (None, combine))
            self.found = Reduction(combine, self.found.is_fast and instr.fast)
            steps[instr] = steps[args[carrying.index(True)]] + 1


def _refuse_if(is_other_use: bool) -> None:
    if is_other_use:
        raise _NotAReductionError


class _Spread(Rewriter):
    def __init__(self, program: Program, chosen: Container[For], width: int) -> None:
        super().__init__(program)
        self.chosen, self.width = chosen, width

    def region(self, old: Breakable) -> None:
        if not isinstance(old, For) or old not in self.chosen or (carried := reductions(old)) is None:
            return super().region(old)
        b, zero = self.b, const(i32, 0)
        totals = {cell: fixed_buffer(cell.dtype, cell.name, Space.SHARED, [1], i32) for cell in carried}
        outer = {cell: self.cells[cell] for cell in carried}
        for cell, total in totals.items():
            b.emit(ops.STORE, zero, b.read(outer[cell]), target=total)
        with b.inside(self.open_region(old).body):
            b.emit(ALONG_LANES, const(i32, self.width))
            for cell, reduction in carried.items():
                assert reduction.combine
                self.cells[cell] = b.declare(cell.name, identity(reduction.combine, cell.dtype))
            self.block(old.body)
            b.where = old.where
            for cell, reduction in carried.items():
                assert reduction.combine
                with b.fast_math(reduction.is_fast):
                    b.emit(_ATOMICS[reduction.combine], zero, b.read(self.cells[cell]), target=totals[cell])
        self.cells |= outer
        for cell, total in totals.items():
            b.write(outer[cell], b.emit(ops.LOAD, zero, target=total))
