"""Reads elements of a shared tile into registers, where it is known now which each thread wants."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.backends.cuda.tensor_cores.stages import Stage, swizzled_offset
from kernelpy.ir.nodes import Shape, Value
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles


def read(tiles: RegisterTiles, stage: Stage, shape: Shape, held: list[Fragment], known: list[NDArray[Any]]) -> Fragment:
    """`known` has a row and a column of the stage for each element of the result, and `held` this thread's of those.

    Elements that lie the same distance apart in every thread share an address, and neighbours share a load.
    """
    down, across = (axis.places(length) for axis, length in zip(tiles.layout, shape, strict=True))
    if down.max() >= shape[0] or across.max() >= shape[1]:
        return _read_padded(tiles, stage, held)
    offsets, size = swizzled_offset(stage.layout, *known), stage.layout.dtype.itemsize
    bases: dict[bytes, Index] = {}
    loaded: dict[bytes, Value] = {}  # by the offsets in all the threads
    result: Fragment = []
    for r, rows in enumerate(down.T):
        wanted = [offsets[np.ix_(rows, columns)] for columns in across.T]
        for c, own in enumerate(wanted):
            if own.tobytes() in loaded:
                continue
            first = int(own[0, 0])
            if (pattern := (own - first).tobytes()) not in bases:
                bases[pattern] = stage.address(*(tiles.index(each[r][c]) for each in held)) - first
            is_pair = any((x == own + size).all() for x in wanted[c + 1 : c + 2]) and not (own % (2 * size)).any()
            for k, element in enumerate(stage.load_at(bases[pattern] + first, 1 + is_pair)):
                loaded[(own + k * size).tobytes()] = element
        result.append([loaded[own.tobytes()] for own in wanted])
    return result


def _read_padded(tiles: RegisterTiles, stage: Stage, held: list[Fragment]) -> Fragment:
    """The places of a thread's padding may be anything."""

    def element(*place: Value) -> Value:
        row, column = (tiles.index(x).unsigned.min(n - 1) for x, n in zip(place, stage.layout.shape, strict=True))
        return stage.load(row, column, 1)[0]

    return [[*map(element, rows, columns)] for rows, columns in zip(*held, strict=True)]
