"""Where the windows of a pooling lie. The methods run in kernels.

A *tap* is a position in a window. The taps are numbered in C order, so a maximum can note its winner in a byte.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

_MAX_UNROLLED = 27  # taps in a window, or elements in one stride along each axis


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at even steps, along one axis. There are `count` of them, over `length` elements."""

    size: int
    stride: int
    padding: int
    dilation: int
    overhangs: bool  # whether a window may reach past an edge

    def start(self, window: Any, length: Any, count: Any) -> Any:
        return window * self.stride - self.padding

    def taps(self, window: Any, length: Any, count: Any) -> Any:
        return self.size

    def most_taps(self, length: Any, count: Any) -> Any:
        return self.size

    def last_over(self, position: Any, length: Any, count: Any) -> Any:
        """The last window that may hold this position."""
        return (position + self.padding) // self.stride

    def most_over(self, position: Any, length: Any, count: Any) -> Any:
        return self.dilation * (self.size - 1) // self.stride + 1


@dataclass(frozen=True)
class Adaptive:
    """Windows that share the axis evenly, each rounded outwards to whole elements."""

    padding = 0
    dilation = 1
    overhangs = False

    def start(self, window: Any, length: Any, count: Any) -> Any:
        return window * length // count

    def taps(self, window: Any, length: Any, count: Any) -> Any:
        return ((window + 1) * length + count - 1) // count - self.start(window, length, count)

    def most_taps(self, length: Any, count: Any) -> Any:
        return min(length, length // count + 2)

    def last_over(self, position: Any, length: Any, count: Any) -> Any:
        return ((position + 1) * count - 1) // length

    def most_over(self, position: Any, length: Any, count: Any) -> Any:
        return self.last_over(position, length, count) + 1 - position * count // length


@dataclass(frozen=True)
class Windows:
    """The windows along each axis of an image. Indices and shapes have their axes in the order of memory."""

    axes: tuple[Sliding | Adaptive, ...]
    is_channels_last: bool
    is_small: bool  # whether loops over them are unrolled
    cell: tuple[Any, ...] = field(compare=False)  # if so; see `_pool_spreading.py`

    @staticmethod
    @lru_cache(1024)
    def of(axes: tuple[Sliding | Adaptive, ...], is_channels_last: bool) -> Windows:
        spans = [max(axis.size, axis.stride) if isinstance(axis, Sliding) else math.inf for axis in axes]
        is_small = math.prod(spans) <= _MAX_UNROLLED
        return Windows(axes, is_channels_last, is_small, _cell(axes) if is_small else ())

    @property
    def order(self) -> tuple[int, ...]:
        rank = len(self.axes) + 2
        return (0, *range(2, rank), 1) if self.is_channels_last else tuple(range(rank))

    def spatial(self, index: Any) -> Any:
        return index[1:-1] if self.is_channels_last else index[2:]

    def replaced(self, index: Any, spatial: Any) -> Any:
        return (index[0], *spatial, index[-1]) if self.is_channels_last else (*index[:2], *spatial)

    def moved(self, index: Any, positions: Any) -> Any:
        """The same image and channel, at other positions. An unsigned index is not tested for counting from the end."""
        return self.replaced(index, [position.dtype.unsigned(position) for position in positions])

    def along(self, index: Any, lengths: Any, counts: Any) -> Any:
        """For each axis: itself, and the arguments of its methods."""
        rows = zip(self.axes, self.spatial(index), lengths, counts, strict=True)
        return [(axis, (at, length, count)) for axis, at, length, count in rows]

    def over_taps(self, window: Any, lengths: Any, counts: Any, visit: Callable[..., Any], state: Any) -> Any:
        """Folds `visit(state, tap, index, is_inside)` over a window. The index is clamped to the image."""
        along = self.along(window, lengths, counts)

        def step(state: Any, taps: Any) -> Any:
            positions, is_inside = self.located(along, taps)
            return visit(state, self.numbered(along, taps), self.moved(window, positions), is_inside)

        return self.fold([axis.taps(*given) for axis, given in along], step, state)

    def located(self, along: Any, taps: Any) -> Any:
        """The nearest position in the image to a tap, and whether the tap is there."""
        positions, is_inside = (), True
        for (axis, given), tap in zip(along, taps, strict=True):
            position = axis.start(*given) + tap * axis.dilation
            if axis.overhangs:
                is_inside &= (position >= 0) & (position < given[1])
                position = min(max(position, 0), given[1] - 1)
            positions = (*positions, position)  # type: ignore[assignment]
        return positions, is_inside

    def numbered(self, along: Any, taps: Any) -> Any:
        number = 0
        for (axis, given), tap in zip(along, taps, strict=True):
            number = number * axis.most_taps(*given[1:]) + tap
        return number

    def unnumbered(self, along: Any, number: Any) -> Any:
        taps: tuple[Any, ...] = ()
        for axis, given in reversed(along[1:]):
            number, tap = divmod(number, axis.most_taps(*given[1:]))
            taps = tap, *taps
        return number, *taps

    def fold(self, lengths: Any, step: Callable[..., Any], state: Any) -> Any:
        depth, height, width = (1, 1, *lengths)[-3:]
        if self.is_small:
            for steps in [(i, j, k) for i in range(depth) for j in range(height) for k in range(width)]:
                state = step(state, steps[-len(lengths) :])
        else:
            for i in range(depth):
                for j in range(height):
                    for k in range(width):
                        state = step(state, (i, j, k)[-len(lengths) :])
        return state


def _cell(axes: Any) -> tuple[Any, ...]:
    """For each element, its offsets; and for each window that holds it, how many steps back that is, and the tap."""
    sources: dict[Any, Any] = dict.fromkeys(itertools.product(*(range(axis.stride) for axis in axes)), ())
    for number, taps in enumerate(itertools.product(*(range(axis.size) for axis in axes))):
        pairs = [divmod(tap * axis.dilation, axis.stride) for axis, tap in zip(axes, taps, strict=True)]
        steps, offsets = zip(*pairs, strict=True)
        sources[offsets] += ((steps, number),)
    return tuple(sources.items())
