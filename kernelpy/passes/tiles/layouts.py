"""Which elements of a tile each thread of a workgroup holds.

The threads form a grid, and a thread holds every element whose row and column are both its own. So
tiles of one shape line up, and a single row or column is held by all the threads that would need it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelpy.ir import types
from kernelpy.ir.nodes import Instr, Shape, is_const
from kernelpy.ir.tiles import Access
from kernelpy.passes.tiles.indices import Index, power_of_two
from kernelpy.passes.tiles.window import is_masked

_THREADS = 256
_PAIR = 2
_RUN = 4  # neighbouring elements, which one wide access moves


class Axis(NamedTuple):
    """Threads come in bands, each of which covers `repeats` times `band * run` elements before the next begins."""

    threads: int
    run: int
    band: int
    repeats: int = 1
    lanes: int = 1  # neighbouring threads that differ along this axis alone; see `coordinates`

    @property
    def period(self) -> int:
        return self.threads * self.run * self.repeats

    def offsets(self, length: int) -> list[int]:
        """Of a thread's elements, from its first."""
        pattern = [k * self.band * self.run + step for k in range(self.repeats) for step in range(self.run)]
        return [start + step for start in range(0, length, self.period) for step in pattern if start + step < length]

    def places(self, length: int) -> NDArray[np.intp]:
        """A row for each thread, of the elements that it holds. Those past the length are padding."""
        numbers = np.arange(self.threads)[:, None]
        firsts = (numbers // self.band * (self.band * self.repeats) + numbers % self.band) * self.run
        return np.asarray((firsts + self.offsets(length)) * (length > 1), np.intp)


Layout = tuple[Axis, Axis]  # of the rows, and of the columns


def coordinates(thread: Index, across: int, lanes_down: int) -> tuple[Index, Index]:
    """A thread's row and column in the grid. It goes down `lanes_down` rows before it moves to the next column.

    With two, neighbouring lanes share both factors of a product in pairs, and shared memory serves a pair as one.
    """
    number = thread // lanes_down
    return number // across * lanes_down + thread % lanes_down, number % across


def counts(layout: Layout, shape: Shape) -> list[int]:
    """How many rows and columns of a tile each thread holds."""
    return [len(axis.offsets(length)) for axis, length in zip(layout, shape, strict=True)]


def distances_in_a_warp(layout: Layout, axis: int, warp_size: int) -> list[int]:
    """The bits of a thread's number that move it along `axis` within its warp. They are its coordinate's lowest."""
    lanes, across = layout[0].lanes, layout[1].threads
    if across != power_of_two(across) or layout[0].threads * across % warp_size:
        return []
    bits = (1 << power for power in range(warp_size.bit_length() - 1))
    return [bit for bit in bits if (lanes <= bit < lanes * across) == bool(axis)]


def has_aligned_rows(load: Instr) -> bool:
    """Whether the last side of its view runs along a row of the array, and each of those starts a pack."""
    array, last = load.buffer, Access.of(load.args).sides[-1]
    is_aligned = array.has_aligned_rows
    return is_aligned and last.axis == len(array.shape) - 1 and is_const(last.step, 1)


def has_packs(load: Instr, layout: Layout) -> bool:
    """Whether a thread's elements make whole packs of the array, where the tile is aligned and inside it."""
    (down, across), is_along = layout, has_aligned_rows(load) and not Access.of(load.args).is_transposed
    is_whole = across.run * load.buffer.dtype.itemsize % types.PACK_BYTES == 0 and load.shape[1] % across.period == 0
    has_no_padding = is_whole and (load.shape[0] == 1 or load.shape[0] % down.period == 0)
    return is_along and has_no_padding and not is_masked(load)


def blocked(shape: tuple[int, ...], *, is_full: bool = False, run: int = _RUN) -> Layout:
    """A squarish block for each thread, since a product loads along a block's sides and computes over its area.

    A small tile takes few threads, unless the workgroup `is_full`. A thread has up to `run` neighbours in a row.
    """
    height, width = map(power_of_two, shape)
    threads = _THREADS if is_full else min(_THREADS, max(32, height * width // run))
    down = min(height, max(power_of_two(math.isqrt(threads)), threads * run // width), threads)
    return _even(down, height, _RUN)._replace(lanes=min(down, _PAIR)), _even(threads // down, width, run)


def scattered(shape: tuple[int, ...]) -> Layout:
    """An element for each thread, which makes every op one step of the interpreter."""
    height, width = shape
    return Axis(height, 1, height), Axis(width, 1, width)


def _even(threads: int, length: int, run: int) -> Axis:
    return Axis(threads, max(1, min(run, length // threads)), threads)
