"""Reduces a tile that is in the registers of a workgroup, in an order that the layout fixes.

Each thread combines its own elements. The threads of a warp then combine theirs by shuffles, and if a row or a column
spans several warps, those exchange their totals through shared memory.
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Shape, Value
from kernelpy.ir.tiles import Reduction
from kernelpy.ir.types import i32
from kernelpy.passes.tiles.indices import power_of_two
from kernelpy.passes.tiles.layouts import distances_in_a_warp
from kernelpy.passes.tiles.registers import MAX_SCRATCH_BYTES, Fragment, RegisterTiles, flat
from kernelpy.passes.tiles.spreading import identity

_MOST_READ = 32  # totals that every thread combines for itself. Any more are first halved in shared memory.
_MOST_READ_WITHOUT_SHUFFLES = 4


class ReducingTiles(RegisterTiles):
    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr.op.rule is ops.Rule.TILE and instr.op.effect is ops.Effect.NONE and instr.op.combine:
            reduction = Reduction.of(args)
            self.fragments[instr] = self.reduced(instr, reduction.tile, reduction.tile_shape)
        else:
            super().tile_instr(instr, args)

    def reduced(self, instr: Instr, tile: Value, shape: Shape) -> Fragment:
        combine, fragment = instr.op.combine, self.fragment(tile, shape)
        assert combine is not None
        if instr.shape == shape:
            return fragment
        axis = int(instr.shape[1] != shape[1])
        lines = fragment if axis else list(zip(*fragment, strict=True))
        if shape[axis] % self.layout[axis].period:
            are_real = [place < shape[axis] for place in self.places(axis, shape[axis])]
            nothing = identity(combine, tile.dtype)
            lines = [
                [self.b.emit(ops.SELECT, *pair, nothing) for pair in zip(are_real, line, strict=True)] for line in lines
            ]
        totals = self.across_threads(combine, [self.tree(combine, line) for line in lines], axis)
        return [[total] for total in totals] if axis else [totals]

    def across_threads(self, combine: ops.Op, values: list[Value], axis: int) -> list[Value]:
        """Each of `values`, combined over the threads that lie along `axis` from this one."""
        b, dtype, distances = self.b, values[0].dtype, distances_in_a_warp(self.layout, axis, self.shuffle_width)
        # Every thread must get the same bits, so none may fuse its own product into a sum.
        with b.fast_math(False):
            if distances and combine is ops.ADD and dtype.is_float:
                values = [b.emit(ops.FENCE, value) for value in values]
            for distance in distances:
                lane = b.cast((self.thread ^ distance).value, i32)
                values = [b.emit(combine, x, b.emit(ops.SUBGROUP_SHUFFLE, x, lane, dtype=dtype)) for x in values]
        lines, totals = self.layout[1 - axis].threads, self.layout[axis].threads >> len(distances)
        if totals == 1:
            return values
        room = MAX_SCRATCH_BYTES // self.thrift // (lines * totals * max(dtype.itemsize, 4))
        at_once = min(len(values), max(1, room))
        partials = self.shared("partials", dtype, (at_once, lines, totals))
        rounds = (values[first : first + at_once] for first in range(0, len(values), at_once))
        return flat([self.through_partials(partials, combine, some, axis, totals) for some in rounds])

    def through_partials(
        self, partials: Buffer, combine: ops.Op, values: list[Value], axis: int, count: int
    ) -> list[Value]:
        """The threads along `axis` have `count` different totals between them."""
        b, number, copies = self.b, self.coordinate(axis), self.layout[axis].threads // count
        lines = [(self.index(line), self.coordinate(1 - axis)) for line in range(len(values))]
        self.barrier()
        with self.b.provided([(number % copies).equals(0)] if copies > 1 else []):
            for line, value in zip(lines, values, strict=True):
                self.store(partials, (*line, number // copies), value)
        self.barrier()
        while count > (_MOST_READ if self.shuffle_width > 1 else _MOST_READ_WITHOUT_SHUFFLES):
            half = power_of_two(count) // 2
            with b.when(number < count - half):
                for line in lines:
                    pair = [self.load(partials, *line, at) for at in (number, number + half)]
                    self.store(partials, (*line, number), b.emit(combine, *pair))
            self.barrier()
            count = half
        return [self.tree(combine, [self.load(partials, *line, self.index(k)) for k in range(count)]) for line in lines]
