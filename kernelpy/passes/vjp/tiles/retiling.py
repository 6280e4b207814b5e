"""The rows of a gradient that one owner has.

They are those of one iteration of the old loop, unless owners are joined or the loop starts between two multiples of
its step. Then the owner is *retiled*, and a thread's loop may cover only some of its rows. It sums each *run* of
threads that cover the same ones, and masks that sum. To mask a factor would not do, since 0 times a NaN is not 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, For, Program, Value, const
from kernelpy.ir.types import bool_
from kernelpy.passes.dead_code import remove_unused_work
from kernelpy.passes.tiles.coarsening import coarsen, find_tiling
from kernelpy.passes.tiles.origins import group_origin
from kernelpy.passes.vjp.tiles.shapes import positions

Reach = Callable[[Value, Value], None]  # takes the bounds of a thread's loop, and emits what stands in its place


class Span(NamedTuple):
    first: Value
    last: Value


class OwnRows:
    def __init__(self, b: Builder, origin: Value, number: Value, step: int, joined: int, *, is_aligned: bool) -> None:
        """A stage is emitted with tiles of `step` rows at `origin`, which then grow. `number` is the final position."""
        self.b, self.origin, self.step, self.count = b, origin, step, joined * step
        self.first = b.emit(ops.MUL, b.cast(number, origin.dtype), self.count)
        self.is_retiled = joined > 1 or not is_aligned

    def span(self, start: Value, stop: Value) -> Span:
        """Those that a loop with these bounds covers."""
        b, last = self.b, self.b.emit(ops.ADD, self.first, self.count - 1)
        return Span(b.emit(ops.MAX, start, self.first), b.emit(ops.MIN, last, self._last(start, stop)))

    def meet(self, start: Value, stop: Value) -> list[Value]:
        """Whether it covers any."""
        b = self.b
        if self.is_retiled:
            return [b.emit(ops.LE, *self.span(start, stop))]
        return [b.emit(ops.LE, start, self.first), b.emit(ops.LT, self.first, stop)]

    @contextmanager
    def each_run(
        self, first: Value, stop: Value, emit_thread: Callable[[Value, Reach], None]
    ) -> Iterator[tuple[Value, Value, Span]]:
        """A loop over the runs of these threads that cover any rows: the first of each, its end, and those rows."""
        b, one = self.b, const(first.dtype, 1)
        done = b.declare("done", first)
        runs = b.add(For(Value(first.dtype, name="run"), first, stop, one))
        with b.inside(runs.body):
            start = b.read(done)
            end, span = self._run_from(start, stop, emit_thread)
            with b.when(b.emit(ops.LE, *span)):
                yield start, end, span
            b.write(done, end)
            with b.when(b.emit(ops.EQ, end, stop)):
                b.add(Break(runs))

    def _run_from(self, start: Value, stop: Value, emit_thread: Callable[[Value, Reach], None]) -> tuple[Value, Span]:
        """A thread that never reaches the loop belongs to any run."""
        b = self.b
        end, is_known = b.declare("end", stop), b.declare("is_known", const(bool_, False))
        covered = [b.declare(name, const(self.origin.dtype, row)) for name, row in (("low", 0), ("high", -1))]
        loop = b.add(For(Value(start.dtype, name="thread"), start, stop, const(start.dtype, 1)))

        def note(*bounds: Value) -> None:
            pairs = list(zip(covered, self.span(*bounds), strict=True))
            for cell, row in pairs:
                b.write(cell, b.emit(ops.SELECT, b.read(is_known), b.read(cell), row))
            b.write(is_known, True)
            is_same = b.all_of([b.emit(ops.EQ, b.read(cell), row) for cell, row in pairs])
            b.write(end, b.emit(ops.MIN, b.read(end), b.emit(ops.SELECT, is_same, stop, loop.index)))

        with b.inside(loop.body):
            emit_thread(loop.index, note)
        return b.read(end), Span(*map(b.read, covered))

    def masked(self, tile: Value, axis: int, span: Span) -> Value:
        b = self.b
        rows = b.emit(ops.ADD, self.origin, positions(b, self.origin.dtype, tile.shape, axis))
        tests = b.emit(ops.LE, span.first, rows), b.emit(ops.LE, rows, span.last)
        return b.emit(ops.SELECT, b.all_of(tests), tile, 0)

    def grown(self, stage: Program) -> Program | None:
        """With its final tiles, and no dead code. None if the work on a row depends on where its old tile began."""
        if not self.is_retiled:
            return remove_unused_work(stage)
        stage = remove_unused_work(group_origin(stage, self.origin, self.step))
        while (tiling := find_tiling(stage, len(stage.grid) - 1)) and tiling.size < self.count:
            stage = coarsen(stage, tiling)
        return stage if tiling else None

    def _last(self, start: Value, stop: Value) -> Value:
        """The last row of the last iteration. The step is a power of two."""
        b = self.b
        length = b.emit(ops.SUB, b.emit(ops.MAX, stop, start), start)
        return b.emit(ops.ADD, start, b.emit(ops.OR, b.emit(ops.SUB, length, 1), self.step - 1))
