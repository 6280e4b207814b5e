"""The gradient of a pooling, in which each element gathers its shares from the windows that hold it.

With small windows at even steps, a thread takes a *cell* of the padded image, which is one stride long on each axis.
Its elements lie in the same few windows, at taps that are known when the kernel is compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensor._core.dtypes import working_dtype
from tensor._ops.gather_kernels import position_in
from tensor.nn._pool_windows import Windows

Share = Callable[..., Any]  # of a tap, the index of a window that exists, and whether the element is at that tap of it


def cells(windows: Windows, shape: Any) -> Any:
    """The shape that the threads cover, for an image of this shape."""
    if not windows.is_small:
        return shape
    pairs: Any = zip(windows.axes, windows.spatial(shape), strict=True)
    return windows.replaced(shape, [(length + axis.padding - 1) // axis.stride + 1 for axis, length in pairs])


def spread(windows: Windows, out: Any, counts: Any, share: Share) -> None:
    """In a kernel."""
    index, zero = position_in(cells(windows, out.shape)), working_dtype(out.dtype)(0)
    along = windows.along(index, windows.spatial(out.shape), counts)
    if not windows.is_small:
        out[index] = _over_windows(windows, index, along, share, zero)
        return
    for offsets, sources in windows.cell:
        total = zero
        for steps, tap in sources:
            found = [(cell - back, count) for (_, (cell, _, count)), back in zip(along, steps, strict=True)]
            total += share(tap, _nearest(windows, index, found), _are_within(found))
        pairs = zip(along, offsets, strict=True)
        places = [(cell * axis.stride + offset - axis.padding, length) for (axis, (cell, length, _)), offset in pairs]
        if _are_within(places):
            out[windows.moved(index, [position for position, _ in places])] = total


def _over_windows(windows: Windows, index: Any, along: Any, share: Share, zero: Any) -> Any:
    def add(total: Any, steps: Any) -> Any:
        found, taps, holds = (), (), True
        for (axis, (position, length, count)), back in zip(along, steps, strict=True):
            window = axis.last_over(position, length, count) - back
            tap, rest = divmod(position - axis.start(window, length, count), axis.dilation)
            holds &= (rest == 0) & (tap < axis.taps(window, length, count))
            found, taps = (*found, (window, count)), (*taps, tap)  # type: ignore[assignment]
        return total + share(windows.numbered(along, taps), _nearest(windows, index, found), holds & _are_within(found))

    return windows.fold([axis.most_over(*given) for axis, given in along], add, zero)


def _nearest(windows: Windows, index: Any, found: Any) -> Any:
    return windows.replaced(index, [min(max(window, 0), count - 1) for window, count in found])


def _are_within(pairs: Any) -> Any:
    """Whether each position is on an axis of its length."""
    are_within = True
    for position, length in pairs:
        are_within &= (position >= 0) & (position < length)
    return are_within
