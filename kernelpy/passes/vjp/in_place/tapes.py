"""Records what a thread reads of an array that it keeps changing, such as a row that it updates in sequence.

A stage runs the forward kernel on a copy of the array, and stores the value of each such load in the thread's column
of a *tape*. The backward kernel loads it from there, by a counter that is replayed like any other variable. If the
launch's numbers do not bound the length of a tape, an earlier stage counts the loads, and the host reads the result.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis import symbolic
from kernelpy.analysis.effects import has_exits, use_counts
from kernelpy.analysis.integer_bounds import argument_term
from kernelpy.analysis.intervals import Interval, hull, result_interval
from kernelpy.analysis.symbolic import Term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, For, Id, Instr, Loop, Param, Position, Program, Space, Value, const
from kernelpy.ir.ops import Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import loops
from kernelpy.passes.vjp.fan_in import with_loops
from kernelpy.passes.vjp.in_place.races import check_access
from kernelpy.passes.vjp.memory import linear_id
from kernelpy.passes.vjp.replay import Replay

_SHORT_LOOP = 64  # iterations, which are worth their room on a tape even if a break may spare them
_MAX_DEPTH = 16  # of the expression for a loop's bound
_BOUNDED = (ops.ADD, ops.SUB, ops.NEG, ops.MUL, ops.FLOORDIV, ops.MIN, ops.MAX)


class Tape(NamedTuple):
    array: Buffer  # that the loads read
    loads: Collection[Instr]
    values: Buffer  # with a column for each thread


class _Counters:
    """The position of a thread on each tape."""

    def __init__(self, rewriter: Rewriter, tapes: Collection[Tape]) -> None:
        self.b, program = rewriter.b, rewriter.program
        self.tapes = {load: tape.values for tape in tapes for load in tape.loads}
        self.thread = linear_id(self.b, program, Id.GLOBAL)
        self.cells = {tape.values: self.b.declare("taped", const(self.thread.dtype, 0)) for tape in tapes}

    def advance(self, tape: Buffer) -> tuple[Value, Value]:
        """The index of the next value."""
        count = self.b.read(self.cells[tape])
        self.b.write(self.cells[tape], self.b.emit(ops.ADD, count, 1))
        return count, self.thread


class ReadTapes(Rewriter):
    """Each taped load takes its value from the tape, and still passes its gradient to the array's."""

    def __init__(self, program: Program, tapes: Collection[Tape], unneeded: Container[Buffer]) -> None:
        """The writes to the arrays in `unneeded` are dropped."""
        super().__init__(program)
        self.counters, self.unneeded, self.uses = _Counters(self, tapes), unneeded, use_counts(program.body)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.target in self.unneeded and instr.op is not ops.LOAD and not self.uses[instr]:
            return instr
        b, result = self.b, super().instr(instr, args)
        if (tape := self.counters.tapes.get(instr)) is None:
            return result
        value = b.emit(ops.LOAD, *self.counters.advance(tape), target=tape)
        return b.emit(ops.WITH_SLOPE, value, result, 1) if value.dtype.is_float else value


class Record(Replay):
    """The forward kernel, which writes only temporaries. `copies` and `marks` go by the slot of an array."""

    def __init__(
        self,
        program: Program,
        tapes: Collection[Tape],
        copies: Mapping[int, Buffer],
        marks: Mapping[int, tuple[Buffer, Id]],
        filled: Container[Buffer],
    ) -> None:
        """It stores to the tapes in `filled`, and only counts for the others."""
        super().__init__(program, has_old_values=True)
        self.counters, self.copies, self.marks, self.filled = _Counters(self, tapes), copies, marks, filled

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, array = self.b, instr.target
        if not (isinstance(array, Buffer) and array.space is Space.GLOBAL):
            return args[0] if instr.op.rule is Rule.MARK else Rewriter.instr(self, instr, args)
        if array.slot in self.marks:
            check_access(b, self.program, instr, args[: len(array.shape)], *self.marks[array.slot])
        if (tape := self.counters.tapes.get(instr)) is not None:
            value, index = b.emit(ops.LOAD, *args, target=self.copies[array.slot]), self.counters.advance(tape)
            if tape in self.filled:
                b.emit(ops.STORE, *index, value, target=tape)
            return value
        if array.slot in self.copies and instr.op is not ops.LOAD:
            b.instruction(instr.op, args, instr.dtype, self.copies[array.slot])
        return super().instr(instr, args)

    def counting(self, lengths: Mapping[Buffer, Buffer]) -> Program:
        """The stage that leaves the length of each of these tapes in an array of one element."""
        self.block(self.program.body)
        for tape, length in lengths.items():
            count = self.b.read(self.counters.cells[tape])
            self.b.emit(ops.ATOMIC_MAX, const(count.dtype, 0), count, target=length)
        return replace(self.program, body=self.b.block)


def most_loads(program: Program, loads: Container[Instr]) -> Term | None:
    """How often a thread can make them, or None if the numbers of a launch do not tell."""
    by_index = {loop.index: loop for loop in loops(program.body) if isinstance(loop, For)}

    def interval(value: Value, depth: int = _MAX_DEPTH) -> Interval | None:
        if isinstance(value, Const):
            return Interval(int(value.value), int(value.value))
        if isinstance(value, Param):
            return Interval(argument_term(program, value), argument_term(program, value))
        if isinstance(value, Position):
            return (
                Interval(0, value.group_size)
                if value.id is Id.LOCAL
                else within(const(value.dtype, 0), program.grid[value.axis], depth)
            )
        if value in by_index:
            return within(by_index[value].start, by_index[value].stop, depth)
        if not (depth and isinstance(value, Instr) and all(arg.dtype.is_integer for arg in value.args)):
            return None
        operands = [each for arg in value.args if (each := interval(arg, depth - 1))]
        if len(operands) < len(value.args):
            return None
        if (
            value.op is ops.CAST
            and value.dtype.min <= value.args[0].dtype.min <= value.args[0].dtype.max <= value.dtype.max
        ):
            return operands[0]
        return result_interval(value.op, operands, value.dtype.bits) if value.op in _BOUNDED else None

    def within(first: Value, last: Value, depth: int) -> Interval | None:
        ends = [end for value in (first, last) if depth and (end := interval(value, depth - 1))]
        return hull(ends) if len(ends) == 2 else None

    def iterations(loop: For | Loop) -> Term | None:
        if not isinstance(loop, For):
            return None
        start, stop, step = map(interval, (loop.start, loop.stop, loop.step))
        if not (start and stop and step) or symbolic.low(step.low) <= 0 <= symbolic.high(step.high):
            return None
        if symbolic.high(step.high) < 0:
            start, stop, step = stop, start, Interval(symbolic.negate(step.high), symbolic.negate(step.low))
        last = symbolic.add(symbolic.add(stop.high, symbolic.negate(start.low)), -1)
        count = symbolic.maximum(symbolic.add(symbolic.floor_divide(last, step.low), 1), 0)
        return None if has_exits(loop) and symbolic.high(count) > _SHORT_LOOP else count

    total: Term = 0
    for around in (around for instr, around in with_loops(program.body) if instr in loads):
        counts = [count for loop in around if (count := iterations(loop)) is not None]
        if len(counts) < len(around):
            return None
        total = symbolic.add(total, symbolic.product(counts))
    return total
