"""Value numbering over a thread's elements of one tile. With it, two codes from the same word share their unpacking."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from kernelpy.ir.nodes import Instr, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import i32
from kernelpy.passes.tiles.known_indices import known_indices
from kernelpy.passes.tiles.registers import RegisterTiles


class Numbering:
    def __init__(self, tiles: RegisterTiles, instr: Instr) -> None:
        self.tiles, self.instr = tiles, instr
        self.places = [axis.places(length) for axis, length in zip(tiles.layout, instr.shape, strict=True)]
        has_padding = any(places.max() >= length for places, length in zip(self.places, instr.shape, strict=True))
        self.known = known_indices(instr, instr.shape) if instr.dtype is i32 and not has_padding else None
        self.elements: dict[Hashable, Value] = {}

    def element(self, r: int, c: int, emit: Callable[[], Value]) -> Value:
        """That in a thread's own row `r` and column `c`, which is emitted unless it equals a constant or another."""
        key: Hashable = r, c
        if self.known is not None:
            by_thread = self.known[np.ix_(self.places[0][:, r], self.places[1][:, c])]
            if by_thread.min() == by_thread.max():
                return const(i32, int(by_thread.min()))
            key = by_thread.tobytes()
        elif self.instr.op.effect is Effect.NONE:
            operands = (x for x in self.instr.args if x.shape)
            key = tuple(self.tiles.fragments[x][r * (x.shape[0] > 1)][c * (x.shape[1] > 1)] for x in operands)
        if key not in self.elements:
            self.elements[key] = emit()
        return self.elements[key]
