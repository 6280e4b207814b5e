"""Sequences that take several run-time loops and branches to go through, as a generator expression does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Value
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.iterables import RuntimeRange, as_runtime_range, items_of, range_
from kernelpy.lang.scalars import Scalar, cast, constant_int
from kernelpy.lang.tracer import current

MAX_UNROLLED = 64  # items of a sum or the like, whose number is known at compile time


class Stream:
    _DESCRIPTION = "a run-time sequence"
    _IS_TRACED = True


@dataclass(frozen=True, eq=False)
class Nested(Stream):
    """For each item of `outer`, the items of `inner(item)`."""

    outer: Any
    inner: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Guarded(Stream):
    """The items of `inner()` if `condition` holds, and otherwise none."""

    condition: Value
    inner: Callable[[], Any]


def known_length(iterable: Any) -> int | None:
    """That of a range or an array, if it is known at compile time. A tuple or the like counts as short."""
    if isinstance(iterable, Stream):
        return None
    if (counted := as_runtime_range(iterable)) is None:
        return 0
    try:
        start, stop, step = (constant_int(bound, "") for bound in (counted.start, counted.stop, counted.step))
    except CompileError:
        return None
    return -((start - stop) // step) if step else 0


def is_unrolled(iterable: Any) -> bool:
    length = known_length(iterable)
    return length is not None and length <= MAX_UNROLLED


def flat(array: ArrayView, offsets: tuple[Value, ...] = ()) -> Any:
    """`array.flat`, to loop over."""
    if not array.ndim:
        return (array.load(array.element_at(())),)

    def extended(index: Scalar) -> tuple[Value, ...]:
        return *offsets, cast(index, current().default_int).value

    length = array.shape[len(offsets)]
    if len(offsets) + 1 == array.ndim:
        return RuntimeRange(0, length, item=lambda index: array.load(array.element_at(extended(index))))
    return Nested(RuntimeRange(0, length), lambda index: flat(array, extended(index)))


def product(*iterables: Any, repeat: int = 1) -> Any:
    """`itertools.product`."""

    def extended(items: tuple[Any, ...]) -> Any:
        if len(items) == len(factors):
            return (items,)
        return Nested(factors[len(items)], lambda item: extended((*items, item)))

    factors = iterables * constant_int(repeat, "repeat=")
    return extended(())


def combinations(iterable: Any, r: int) -> Any:
    """`itertools.combinations`."""
    counted, r = as_runtime_range(iterable), constant_int(r, "the length of a combination")
    if counted is None:
        limits.ITEMS.check(math.comb(len(items := items_of(iterable)), r))
        return tuple(itertools.combinations(items, r))

    def extended(start: Any, items: tuple[Any, ...]) -> Any:
        if len(items) == r:
            return (items,)
        return Nested(RuntimeRange(start, count), lambda at: extended(at + 1, (*items, counted.at(at))))

    count = counted.count()
    return extended(0, ())


def ndindex(*lengths: Any) -> Any:
    return product(*map(range_, lengths[0] if len(lengths) == 1 and isinstance(lengths[0], tuple) else lengths))
