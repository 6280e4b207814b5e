"""Loads a loop's tiles one iteration ahead, so that memory stays busy while the workgroup computes.

for j in range(0, n, 64):           ahead = load(x, 0)
    t = load(x, j)           ->     for j in range(0, n, 64):
    ...                                 t = ahead
                                        if j + 64 < n: ahead = load(x, j + 64)
                                        ...
"""

from __future__ import annotations

import math

from kernelpy.analysis.effects import is_repeatable, read_only_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, Cell, Const, For, Instr, Program, Value, const
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import instructions, loops
from kernelpy.passes.normalise_loops import emit_trip_count
from kernelpy.passes.tiles.layouts import Layout, counts, has_packs

_MOST_BYTES = 64  # of a thread's registers, for one loop


def prefetch_tiles(program: Program, layout: Layout) -> Program:
    return _Prefetch(program, layout).run() if loops(program.body) else program


class _Prefetch(Rewriter):
    def __init__(self, program: Program, layout: Layout) -> None:
        super().__init__(program)
        self.layout, self.constant_arrays = layout, read_only_arrays(program)

    def region(self, old: Breakable) -> None:
        if not isinstance(old, For) or not (loads := self.choose(old)):
            return super().region(old)
        b, (start, stop, step) = self.b, map(self.value, (old.start, old.stop, old.step))
        ahead = {load: b.declare("ahead", const(load.dtype, 0), load.shape) for load in loads}
        count = emit_trip_count(b, start, stop, step)
        with b.when(b.emit(ops.LT, 0, count)):
            self.fetch(old, ahead, start)
        with b.counting(count, "iteration") as loop:
            self.targets[old] = loop
            index = b.emit(ops.ADD, start, b.emit(ops.MUL, b.cast(loop.index, start.dtype), step))
            self.values |= {old.index: index} | {load: b.read(cell) for load, cell in ahead.items()}
            with b.when(b.emit(ops.LT, b.emit(ops.ADD, loop.index, 1), count)):
                self.fetch(old, ahead, b.emit(ops.ADD, index, step))
            self.block([statement for statement in old.body if statement not in ahead])

    def choose(self, loop: For) -> list[Instr]:
        """Single numbers go ahead with the tiles. Loads end in order, so to wait for one would be to wait for all."""
        if loops(loop.body):
            return []
        unknown = set(instructions(loop.body)) - _computable(loop)
        reads = [x for x in loop.body if isinstance(x, Instr) and x.target in self.constant_arrays]
        loads = [load for load in reads if unknown.isdisjoint(load.args)]
        tiles = [load for load in loads if load.op is ops.TILE_LOAD and self.suits(load)]
        nbytes = sum(math.prod(counts(self.layout, load.shape)) * load.dtype.itemsize for load in tiles)
        return [load for load in loads if load in tiles or not load.shape] if 0 < nbytes <= _MOST_BYTES else []

    def suits(self, load: Instr) -> bool:
        has_checked_step = not all(isinstance(side.step, Const) for side in Access.of(load.args).sides)
        return has_packs(load, self.layout) and not has_checked_step

    def fetch(self, loop: For, ahead: dict[Instr, Cell], index: Value) -> None:
        b, early = self.b, Hoister(self.program, self.b, _computable(loop))
        early.values = {old: new for old, new in self.values.items() if old not in early.movable} | {loop.index: index}
        for load, cell in ahead.items():
            indices = _checked_indices(load, [early.value(arg) for arg in load.args])
            with b.when(b.all_of([b.emit(ops.IN_RANGE, at, load.buffer.shape[axis]) for axis, at in indices.items()])):
                early.statement(load)
                b.write(cell, early.values[load])


def _checked_indices(load: Instr, args: list[Value]) -> dict[int, Value]:
    """By axis, those that have yet to meet their checks. A tile stops at the edges of its view by itself."""
    if not load.shape:
        return dict(enumerate(args))
    access = Access.of(args)
    return {axis: at for axis, at in enumerate(access.corner) if all(side.axis != axis for side in access.sides)}


def _computable(loop: For) -> set[Instr]:
    """The single numbers in a loop that follow from its index."""
    found: set[Instr] = set()
    inside = set(instructions(loop.body))
    for instr in instructions(loop.body):
        if is_repeatable(instr) and not instr.shape and all(arg in found or arg not in inside for arg in instr.args):
            found.add(instr)
    return found
