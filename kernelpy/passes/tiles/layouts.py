"""Which elements of a tile each thread of a workgroup holds.

The threads form a grid, and a thread holds every element whose row and column are both its own. So
tiles of one shape line up, and a single row or column is held by all the threads that would need it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kernelpy.passes.tiles.indices import power_of_two

_THREADS = 256
_RUN = 4  # neighbouring elements, which one wide access moves


class Axis(NamedTuple):
    """Threads come in bands, each of which covers `repeats` times `band * run` elements before the next begins."""

    threads: int
    run: int
    band: int
    repeats: int = 1

    @property
    def period(self) -> int:
        return self.threads * self.run * self.repeats

    def offsets(self, length: int) -> list[int]:
        """Of a thread's elements, from its first."""
        pattern = [k * self.band * self.run + step for k in range(self.repeats) for step in range(self.run)]
        return [start + step for start in range(0, length, self.period) for step in pattern if start + step < length]


Layout = tuple[Axis, Axis]  # of the rows, and of the columns


def blocked(shape: tuple[int, ...]) -> Layout:
    """A squarish block for each thread, since a product loads along a block's sides and computes over its area."""
    height, width = map(power_of_two, shape)
    threads = min(_THREADS, max(32, height * width // _RUN))
    down = min(height, max(power_of_two(math.isqrt(threads)), threads * _RUN // width), threads)
    return _even(down, height), _even(threads // down, width)


def scattered(shape: tuple[int, ...]) -> Layout:
    """An element for each thread, which makes every op one step of the interpreter."""
    height, width = shape
    return Axis(height, 1, height), Axis(width, 1, width)


def _even(threads: int, length: int) -> Axis:
    return Axis(threads, max(1, min(_RUN, length // threads)), threads)
