"""Gives every `For` a step of 1. The trip count is computed first, so that no index can overflow.

for i in range(a, b, s): ...   ->   for k in range(trip_count(a, b, s)): i = a + k * s; ...
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Breakable, For, Program, Value, const, is_const
from kernelpy.ir.rewriter import Rewriter


def normalise_loops(program: Program) -> Program:
    return _Normalise(program).run()


class _Normalise(Rewriter):
    def region(self, old: Breakable) -> None:
        if not isinstance(old, For) or is_const(old.step, 1):
            return super().region(old)
        b = self.b
        start, stop, step = map(self.value, (old.start, old.stop, old.step))
        with b.counting(emit_trip_count(b, start, stop, step), "iteration") as loop:
            self.targets[old] = loop
            index = b.emit(ops.ADD, start, b.emit(ops.MUL, b.cast(loop.index, start.dtype), step))
            index.name = old.index.name
            self.values[old.index] = index
            self.block(old.body)


def remaining_iterations(program: Program, loop: For, done: Value) -> Block:
    """Code to stand in the place of `loop`, without its first `done` iterations."""
    copy = Rewriter(program)
    b, start, step = copy.b, loop.start, loop.step
    b.where = loop.where
    rest = b.add(
        For(Value(done.dtype, name="iteration"), done, emit_trip_count(b, start, loop.stop, step), const(done.dtype, 1))
    )
    with b.inside(rest.body):
        copy.targets[loop] = rest
        copy.values[loop.index] = b.emit(ops.ADD, start, b.emit(ops.MUL, b.cast(rest.index, start.dtype), step))
        copy.block(loop.body)
    return b.block


def emit_trip_count(b: Builder, start: Value, stop: Value, step: Value) -> Value:
    """The length of a range, which always fits in the unsigned type."""
    unsigned = start.dtype.unsigned
    rises, moves = b.emit(ops.LT, 0, step), b.emit(ops.NE, step, 0)
    low, high = b.emit(ops.SELECT, rises, start, stop), b.emit(ops.SELECT, rises, stop, start)
    stride = b.cast(b.emit(ops.SELECT, rises, step, b.emit(ops.SUB, 0, step)), unsigned)
    last = b.cast(b.emit(ops.SUB, b.emit(ops.SUB, high, low), 1), unsigned)
    iterations = b.emit(ops.ADD, b.emit(ops.QUOT, last, b.emit(ops.SELECT, moves, stride, 1)), 1)
    return b.emit(ops.SELECT, b.all_of([moves, b.emit(ops.LT, low, high)]), iterations, 0)
