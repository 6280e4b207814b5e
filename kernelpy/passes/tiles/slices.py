"""Shares the depth of a small product between slices of the workgroup.

A thread with only a few elements of the result would load from shared memory as often as it multiplies. Instead each
slice holds the whole result, in large blocks, and takes its own steps. The slices' totals are added at the end.
"""

from __future__ import annotations

import itertools

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Value, constants
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles

_BLOCK = 8, 4  # a thread's rows and columns
_RUN = 4
_STEPS = 64  # staged at a time, if they are of 32 bits
_LEAST_DEPTH = 256  # a shorter product does not pay for adding the totals
_MOST_SIDE = 32
_PARTIAL_BYTES = 8 << 10


class Slices:
    def __init__(self, tiles: RegisterTiles, product: Instr) -> None:
        self.tiles, self.product = tiles, product
        self.threads = [length // side for length, side in zip(product.shape, _BLOCK, strict=True)]
        self.number, within = tiles.thread // self.size, tiles.thread % self.size
        self.count, self.steps = tiles.threads // self.size, _STEPS * 4 // product.dtype.itemsize
        self.places = [
            [coordinate * _RUN + (k // _RUN * threads * _RUN + k % _RUN) for k in range(side)]
            for coordinate, threads, side in zip(
                (within // self.threads[1], within % self.threads[1]), self.threads, _BLOCK, strict=True
            )
        ]

    @staticmethod
    def suit(tiles: RegisterTiles, product: Instr) -> bool:
        height, width, depth = constants(product.args[:3])
        is_small = all(length in (_MOST_SIDE // 2, _MOST_SIDE) for length in (height, width))
        return is_small and tiles.threads * _RUN == height * width and depth >= _LEAST_DEPTH and depth % _STEPS == 0

    @property
    def size(self) -> int:
        return self.threads[0] * self.threads[1]

    def added(self, totals: Fragment, addend: Value) -> Fragment:
        """The slices' totals plus `addend`, as a tile. They take turns at as many planes as there is room for."""
        tiles, b, (height, width), dtype = self.tiles, self.tiles.b, self.product.shape, self.product.dtype
        planes = min(self.count, max(1, _PARTIAL_BYTES // (height * width * dtype.itemsize)))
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
