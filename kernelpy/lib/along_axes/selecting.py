"""Finds the `k` least keys of each long row.

`radix_select` reads a row several times. For a small `k`, one reading is enough to drop most of it: the `k` least keys
all lie in the `k` *chunks* of the row whose minima are the least.
"""

from __future__ import annotations

from typing import Any

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.along_axes.ordering import directed_key
from kernelpy.lib.along_axes.radix_select import select
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.schedules import ceil_div, unsigned

_CHUNK, _CHUNKS_IN_TILE = 32, 64
_MIN_SHRINKAGE = 4


def least_keys(place: Place, rows: Operand, k: int, descending: bool, index: kp.DType) -> tuple[Operand, Operand]:
    """The keys and their positions. They keep their order, so that a stable sort of them breaks ties rightly."""
    (count, length), word = rows.shape, dtype_of(rows).unsigned
    if length < _CHUNK * max(_MIN_SHRINKAGE * k, _CHUNKS_IN_TILE):
        return select(place, rows, None, k, descending, index)
    whole, on = length // _CHUNK, place.device
    chunks, minima = rows[:, : whole * _CHUNK].reshape(count, whole, _CHUNK), place.empty((count, whole), word)
    _find_minima[count, ceil_div(whole, _CHUNKS_IN_TILE)](chunks, descending, minima, device=on)
    _, chosen = select(place, minima, None, k, False, index)
    keys, origins = (place.empty((count, (k + 1) * _CHUNK), dtype) for dtype in (word, index))
    _copy_chunks[count, k + 1, _CHUNK](rows, descending, chosen, keys, origins, device=on)
    return select(place, keys, origins, k, False, index)


@kp.kernel(checked=False)
def _find_minima(chunks: Any, descending: Any, minima: Any) -> None:
    row, first = kp.global_id(0), kp.global_id(1) * _CHUNKS_IN_TILE
    keys = directed_key(tile.load(chunks[row], (first, 0), (_CHUNKS_IN_TILE, _CHUNK)), descending)
    tile.store(minima[row], first, tile.min(keys, 1))


@kp.kernel(checked=False)
def _copy_chunks(rows: Any, descending: Any, chosen: Any, keys: Any, origins: Any) -> None:
    """The chosen ones, and then the rest of the row. Its padding never wins, as it is last and has the greatest key."""
    row, number, offset = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    chunk = chosen[row, number] if number < chosen.shape[1] else rows.shape[1] // _CHUNK
    source, target = unsigned(chunk * _CHUNK + offset), number * _CHUNK + offset
    key = directed_key(rows[row, source], descending) if source < unsigned(rows.shape[1]) else keys.dtype.max
    keys[row, target], origins[row, target] = key, source
