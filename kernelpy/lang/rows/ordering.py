"""Sorting, searching and running totals of a row, in the kernel language."""

from __future__ import annotations

from typing import Any

import numpy as np


def _precedes(a: Any, b: Any) -> Any:
    """NaN comes last."""
    return (a < b) | ((b != b) & (a == a))


def _shell_sort(x: Any, precedes: Any) -> None:
    """With Knuth's gaps, so a short row gets an insertion sort."""
    gap = 1
    while gap < len(x) // 9:
        gap = 3 * gap + 1
    while gap > 0:
        for end in range(gap, len(x)):
            moved, at = x[end], end
            while at >= gap and precedes(moved, x[at - gap]):
                x[at] = x[at - gap]
                at -= gap
            x[at] = moved
        gap //= 3


def sort_in_place(x: Any) -> None:
    _shell_sort(x, _precedes)


def sort(x: Any) -> Any:
    copy = np.empty_like(x)
    copy[:] = x
    sort_in_place(copy)
    return copy


def argsort(x: Any) -> Any:
    """It is stable."""
    order = np.empty(len(x), int)
    order[:] = np.arange(len(x))
    _shell_sort(order, lambda j, k: _precedes(x[j], x[k]) | ((j < k) & ~_precedes(x[k], x[j])))
    return order


def median(x: Any) -> Any:
    if x.size == 0:
        raise ValueError("an empty array has no median")
    ordered = sort(x.ravel())
    middle = np.mean(ordered[(x.size - 1) // 2 : x.size // 2 + 1])
    return middle if ordered[-1] == ordered[-1] else middle * np.nan


def searchsorted(x: Any, value: Any, is_right: bool) -> Any:
    low, high = 0, len(x)
    while low < high:
        middle = low + (high - low) // 2
        if not _precedes(value, x[middle]) if is_right else _precedes(x[middle], value):
            low = middle + 1
        else:
            high = middle
    return low


def cumsum(x: Any) -> Any:
    is_integer = x.dtype.kind in "biu" and x.dtype.bits < 64
    sums, total = np.empty(len(x), int if is_integer else x.dtype), 0 if is_integer else x.dtype(-0.0)
    for k, v in enumerate(x):
        total += int(v) if is_integer else v
        sums[k] = total
    return sums
