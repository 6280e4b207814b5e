"""Checks the grid and the workgroup of a launch."""

from __future__ import annotations

import math
import operator
from typing import Any

from kernelpy.ir.types import i64

_MAX_RANK = 3


def as_lengths(given: Any, what: str, least: int) -> tuple[int, ...]:
    items = given if isinstance(given, tuple | list) else (given,)
    try:
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        lengths = tuple(map(operator.index, items))
    except TypeError:
        raise TypeError(f"a {what} is an integer or a tuple of integers, not {given!r}") from None
    if len(lengths) > _MAX_RANK:
        raise ValueError(f"a {what} has at most {_MAX_RANK} axes, but this one is {lengths}; merge some of them")
    if any(length < least for length in lengths):
        raise ValueError(f"each length of a {what} must be at least {least}, but this one is {lengths}")
    if max((math.prod(lengths), *lengths)) > i64.max // 2:
        raise ValueError(f"the {what} {lengths} has more than {i64.max // 2} threads")
    return lengths or (1,)  # the shape of a 0-d array


def fit(grid: Any, workgroup: Any) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The grid rounded up to whole workgroups, and the workgroup with a length for each of its axes."""
    lengths = as_lengths(grid, "grid", 0)
    if workgroup is None:
        return lengths, None
    sizes = as_lengths(workgroup, "workgroup", 1)
    if len(sizes) > len(lengths):
        raise ValueError(f"the workgroup {sizes} has more axes than the grid {lengths}")
    sizes = (1,) * (len(lengths) - len(sizes)) + sizes
    return tuple(-(-length // size) * size for length, size in zip(lengths, sizes, strict=True)), sizes
