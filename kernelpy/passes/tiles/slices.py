"""Shares the depth of a small product between slices of the workgroup.

A thread with only a few elements of the result would load from shared memory as often as it multiplies. Instead each
slice holds the whole result, in large blocks, and takes its own steps. The slices' totals are added at the end.
"""

from __future__ import annotations

import itertools

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Value
from kernelpy.ir.tiles import Dot
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import coordinates
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles

_BLOCK = 8, 4  # a thread's rows and columns
_RUN = 4
_SIDES = 16, 32
_STAGED_BYTES = 16 << 10  # of both factors
_DEPTH_UNIT = 256  # a shorter product does not pay for adding the totals
_PARTIAL_BYTES = 8 << 10
_MOST_THRIFT = 2  # with more, a stage may lack a step for each slice


class Slices:
    def __init__(self, tiles: RegisterTiles, product: Instr) -> None:
        self.tiles, self.product = tiles, product
        down, across = grid = [length // side for length, side in zip(product.shape, _BLOCK, strict=True)]
        self.number, self.count = tiles.thread // (down * across), tiles.threads // (down * across)
        self.steps = _STAGED_BYTES // tiles.thrift // (2 * max(product.shape) * product.dtype.itemsize)
        own = coordinates(tiles.thread % (down * across), across, tiles.layout[0].lanes)
        self.places = [
            [coordinate * _RUN + (k // _RUN * threads * _RUN + k % _RUN) for k in range(side)]
            for coordinate, threads, side in zip(own, grid, _BLOCK, strict=True)
        ]

    @staticmethod
    def suit(product: Instr, thrift: int) -> bool:
        dot = Dot.of(product.args)
        return dot.rows in _SIDES and dot.columns in _SIDES and dot.k % _DEPTH_UNIT == 0 and thrift <= _MOST_THRIFT

    def added(self, totals: Fragment, addend: Value) -> Fragment:
        """The slices' totals plus `addend`, as a tile. They take turns at as many planes as there is room for."""
        tiles, b, (height, width), dtype = self.tiles, self.tiles.b, self.product.shape, self.product.dtype
        planes = min(self.count, max(1, _PARTIAL_BYTES // tiles.thrift // (height * width * dtype.itemsize)))
        partials, plane = tiles.shared("slices", dtype, (planes, height, width)), self.number % planes
        places = list(itertools.product(*self.places))
        for turn in range(self.count // planes):
            tiles.barrier()
            with b.when((self.number // planes).equals(turn)):
                values = list(itertools.chain(*totals))
                if turn:
                    earlier = [tiles.load(partials, plane, *place) for place in places]
                    values = [b.emit(ops.ADD, *pair) for pair in zip(earlier, values, strict=True)]
                for place, value in zip(places, values, strict=True):
                    tiles.store(partials, (plane, *place), value)
        tiles.barrier()

        def total(row: Index, column: Index, start: Value) -> Value:
            place = tiles.clamped(0, height, row), tiles.clamped(1, width, column)
            parts = [tiles.load(partials, tiles.index(k), *place) for k in range(planes)]
            return b.emit(ops.ADD, start, tiles.tree(ops.ADD, parts))

        return tiles.for_each(self.product.shape, total, addend)
