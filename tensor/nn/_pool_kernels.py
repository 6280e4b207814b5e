"""The kernels of pooling. Each element of a result is gathered, so a gradient needs no atomics, and repeats.

Their arrays have the axes in the order of memory. `lengths` are those of the image, which `read` computes from `rest`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core.dtypes import working_dtype
from tensor._ops.gather_kernels import position_in
from tensor.nn._pool_spreading import spread
from tensor.nn._pool_windows import Windows


class Divisor(NamedTuple):
    """What an average divides a window's sum by."""

    counts_padding: bool = True
    override: int | None = None


def _divisor(windows: Windows, divisor: Any, window: Any, lengths: Any, counts: Any) -> Any:
    counts_padding, override = divisor
    if override is not None:
        return override
    size = 1
    for axis, given in windows.along(window, lengths, counts):
        taps, start, margin = axis.taps(*given), axis.start(*given), axis.padding if counts_padding else 0
        size *= min(start + taps, given[1] + margin) - max(start, -margin) if axis.overhangs else taps
    return size


@kp.kernel(checked=False)
def average(windows: kp.Const, divisor: kp.Const, read: kp.Const, out: Any, *rest: Any) -> None:
    lengths, arguments = rest[: out.ndim - 2], rest[out.ndim - 2 :]
    window, counts, wide = position_in(out.shape), windows.spatial(out.shape), working_dtype(out.dtype)

    def add(total: Any, tap: Any, index: Any, is_inside: Any) -> Any:
        return total + kp.where(is_inside, wide(read(index, arguments)), 0)

    total = windows.over_taps(window, lengths, counts, add, wide(0))
    out[window] = total / wide(_divisor(windows, divisor, window, lengths, counts))


@kp.kernel(checked=False)
def spread_evenly(windows: kp.Const, divisor: kp.Const, out: Any, averages: Any) -> None:
    """The transpose of `average`."""
    lengths, counts = windows.spatial(out.shape), windows.spatial(averages.shape)
    wide = working_dtype(out.dtype)

    def share(tap: Any, window: Any, holds: Any) -> Any:
        part = 1 / wide(_divisor(windows, divisor, window, lengths, counts))
        return kp.where(holds, wide(averages[window]) * part, 0)

    spread(windows, out, counts, share)


@kp.kernel(checked=False)
def maximum(windows: kp.Const, read: kp.Const, outputs: kp.Const, out: Any, *rest: Any) -> None:
    """With two `outputs`, `rest` starts with the array for the winning taps."""
    lengths, arguments = rest[outputs - 1 :][: out.ndim - 2], rest[outputs + out.ndim - 3 :]
    window, counts, wide = position_in(out.shape), windows.spatial(out.shape), working_dtype(out.dtype)
    least = wide(-math.inf if out.dtype.has_infinity else out.dtype.min)

    def compare(state: Any, tap: Any, index: Any, is_inside: Any) -> Any:
        (best, winner), value = state, kp.where(is_inside, wide(read(index, arguments)), least)
        wins = (value > best) | kp.isnan(value)
        return kp.where(wins, value, best), kp.where(wins, kp.i32(tap), winner)

    along = windows.along(window, lengths, counts)
    first = [(max(-axis.start(*given), 0) + axis.dilation - 1) // axis.dilation for axis, given in along]
    best, winner = windows.over_taps(window, lengths, counts, compare, (least, kp.i32(windows.numbered(along, first))))
    out[window] = best
    if outputs == 2:
        rest[0][window] = winner


@kp.kernel(checked=False)
def spread_to_winners(windows: kp.Const, out: Any, maxima: Any, winners: Any) -> None:
    """The transpose of `pick_winners`."""

    def share(tap: Any, window: Any, holds: Any) -> Any:
        has_won = kp.i32(winners[window]) == kp.where(holds, kp.i32(tap), -1)
        return kp.where(has_won, working_dtype(out.dtype)(maxima[window]), 0)

    spread(windows, out, windows.spatial(maxima.shape), share)


@kp.kernel(checked=False)
def pick_winners(windows: kp.Const, out: Any, images: Any, winners: Any) -> None:
    window = position_in(out.shape)
    positions, is_inside = _winner(windows, winners, window, windows.spatial(images.shape))
    out[window] = kp.where(is_inside, images[windows.moved(window, positions)], out.dtype(0))


@kp.kernel(checked=False)
def locate_winners(windows: kp.Const, out: Any, winners: Any, *lengths: Any) -> None:
    """Gives the position of each in its flattened image."""
    window, flat = position_in(out.shape), out.dtype(0)
    for position, length in zip(_winner(windows, winners, window, lengths)[0], lengths, strict=True):
        flat = flat * out.dtype(length) + out.dtype(position)
    out[window] = flat


def _winner(windows: Windows, winners: Any, window: Any, lengths: Any) -> Any:
    along = windows.along(window, lengths, windows.spatial(winners.shape))
    return windows.located(along, windows.unnumbered(along, int(winners[window])))
