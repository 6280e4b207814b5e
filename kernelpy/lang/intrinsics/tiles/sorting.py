"""Sorts tiles with a bitonic network, whose comparisons do not depend on the data.

Each step pairs position `p` with `p ^ mask`, and leaves the lesser of the two at the lower position. In this form of
the network every step sorts upwards. So a length need not be a power of two: the missing elements count as infinite,
and would never have moved.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.types import DType, i32
from kernelpy.lang.intrinsics.derivatives import detach
from kernelpy.lang.intrinsics.tiles.rearranging import broadcast_to, part, take
from kernelpy.lang.intrinsics.tiles.shapes import as_axis, as_tile, positions
from kernelpy.lang.scalars import Scalar, as_python, cast, constant_int, operation_type, select, typed
from kernelpy.lang.tracer import current, intrinsic

_INDEX_BITS = 15  # that an i32 has beside a key of 16 bits and its sign


@intrinsic
def sort(tile: Any, axis: Any = -1, *, descending: Any = False) -> Any:
    """The elements in order along an axis. NaN is the greatest, and -0 is below +0."""
    axis, is_reversed = as_axis(axis), _flag(descending, "descending")
    if current().program.marks_derivatives:  # a gradient can follow indices, but not the bits of keys
        return take(tile, _order(tile, as_tile(tile).shape[axis], axis, is_reversed), axis)
    entries = _Entries(_keys(Scalar(typed(as_tile(tile))), is_reversed), None)
    return _from_keys(_least(entries, tile.shape[axis], axis).keys, tile.dtype, is_reversed)


@intrinsic
def argsort(tile: Any, axis: Any = -1, *, descending: Any = False) -> Any:
    """The indices that sort the elements along an axis. Equal elements keep their order, and NaN is the greatest."""
    axis = as_axis(axis)
    return as_python(_order(tile, as_tile(tile).shape[axis], axis, _flag(descending, "descending")).value)


@intrinsic
def topk(tile: Any, k: Any, axis: Any = -1, *, largest: Any = True) -> Any:
    """The `k` greatest elements along an axis, from the greatest down, and their indices. Of equals, the first wins."""
    axis, count = as_axis(axis), constant_int(k, "k")
    length = as_tile(tile).shape[axis]
    if not 1 <= count <= length:
        raise CompileError(f"cannot take the top {count} of {length} elements", f"k must be from 1 to {length}.")
    indices = _order(tile, count, axis, _flag(largest, "largest"))
    return take(tile, indices, axis), as_python(indices.value)


def _flag(given: Any, name: str) -> bool:
    return constant_int(given, name) != 0


def _order(tile: Scalar, count: int, axis: int, is_reversed: bool) -> Scalar:
    keys = _keys(detach(Scalar(typed(tile))), is_reversed, has_one_zero=True)
    places = positions(length := tile.shape[axis], axis)
    if tile.dtype.bits < 32 and length <= 1 << _INDEX_BITS:  # a key and its index share one word
        words = _least(_Entries(keys << _INDEX_BITS | cast(places, i32), None), count, axis).keys
        return cast(words & (1 << _INDEX_BITS) - 1, places.dtype)
    indices = _least(_Entries(keys, broadcast_to(places, tile.shape)), count, axis).indices
    assert indices is not None
    return indices


class _Entries(NamedTuple):
    keys: Scalar
    indices: Scalar | None  # where each key came from, which also breaks ties

    def taken(self, places: Scalar, axis: int, fill: _Entries | None = None) -> _Entries:
        pairs = zip(self, fill or (None, None), strict=True)
        return _Entries(*(None if tile is None else take(tile, places, axis, other) for tile, other in pairs))  # type: ignore[arg-type]

    def chosen(self, other: _Entries, wants_lesser: Scalar | bool) -> _Entries:
        """The lesser of the two entries where that is wanted, and the greater elsewhere."""
        is_lesser = self.keys < other.keys
        if self.indices is not None:
            is_lesser |= (self.keys == other.keys) & (self.indices < other.indices)
        keeps, pairs = is_lesser == wants_lesser, zip(self, other, strict=True)
        return _Entries(*(None if own is None else select(keeps, own, theirs) for own, theirs in pairs))  # type: ignore[arg-type]


def _least(entries: _Entries, count: int, axis: int) -> _Entries:
    """The `count` least, in order. It sorts runs that hold so many, then keeps the lesser half of each pair of runs."""
    run, size = 1 << (count - 1).bit_length(), 1
    while size < run:
        entries = _merged(_exchanged(entries, 2 * size - 1, axis), size, axis)
        size *= 2
    while (length := entries.keys.shape[axis]) > run:
        places = positions(length // (2 * run) * run + min(length % (2 * run), run), axis)
        places += places & -run
        first = entries.taken(places, axis)
        entries = _merged(first.chosen(entries.taken(places ^ (2 * run - 1), axis, first), True), run, axis)
    return _Entries(*(None if tile is None else part(tile, range(count), axis) for tile in entries))  # type: ignore[arg-type]


def _merged(entries: _Entries, run: int, axis: int) -> _Entries:
    """Sorts each run, given that it is bitonic: it rises and then falls, or is a rotation of one that does."""
    while run := run // 2:
        entries = _exchanged(entries, run, axis)
    return entries


def _exchanged(entries: _Entries, mask: int, axis: int) -> _Entries:
    length = entries.keys.shape[axis]
    places = positions(length, axis)
    highest = 1 << mask.bit_length() - 1
    partners = entries.taken(places ^ mask, axis, entries if length % (2 * highest) else None)
    return entries.chosen(partners, (places & highest) == 0)


def _keys(tile: Scalar, is_reversed: bool, *, has_one_zero: bool = False) -> Any:
    """Integers in the same order. They compare alike on every device, which NaN and subnormal floats do not."""
    dtype = operation_type(ops.LT, tile.dtype)
    keys: Any = _bitcast(tile, dtype.signed) if dtype.is_float else tile
    keys = cast(keys, i32) if dtype.bits < 32 else keys
    if dtype.is_float:
        size, greatest = keys & dtype.signed.max, dtype(math.inf if dtype.has_infinity else dtype.max)
        keys = select(keys < 0, -size if has_one_zero else ~size, size)
        keys = select(size > int(greatest.view(dtype.signed.dtype)), dtype.signed.max, keys)
    return ~keys if is_reversed else keys


def _from_keys(keys: Scalar, dtype: DType, is_reversed: bool) -> Scalar:
    keys = ~keys if is_reversed else keys
    if not dtype.is_float:
        return cast(keys, dtype)
    return _bitcast(cast(select(keys < 0, keys ^ dtype.signed.max, keys), dtype.signed), dtype)


def _bitcast(number: Scalar, dtype: DType) -> Scalar:
    return Scalar(current().emit(ops.BITCAST, number.value, dtype=dtype))
