"""Flash attention: an online softmax over tiles of keys, in memory that is linear in the length."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from kernelpy import Const, tile
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.products.matrices import Geometry, fitting, has_unaligned_rows, matrix_at, realigned
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import ceil_div

_MAX_SEQUENCE = 1 << 15  # additions to one accumulator, which bounds the rounding error
_PART = 1 << 12  # terms of a longer sum that are added up apart from the rest
_TERMS_PER_ADDITION = 16  # on tensor cores


def attend_plainly(
    place: Place, q: Operand, k: Operand, v: Operand, out: Operand, causal: bool, keeps_statistics: bool
) -> kp.Array | None:
    """Attention with no option but `causal`. A query's statistics are its highest score, and its softmax's sum."""
    dtype, (*batch, length, _), dims = dtype_of(q), out.shape, padded_dims(q, v)
    if has_tensor_cores(place, dtype):
        q, k, v = with_aligned_rows(place, q, k, v)
    queries, keys = forward_tile(place, dtype, length, k.shape[-2], max(dims), causal)
    plan = causal, queries, keys, *dims, is_long(place, dtype, k.shape[-2])
    launch = _attend_fast_math if dtype.is_half else _attend
    grid = math.prod(batch), ceil_div(length, queries)
    kept = [kp.empty((grid[0], 2, length), working_dtype(dtype), place.device)] if keeps_statistics else []
    launch[grid](q, k, v, out, q.shape[-1] ** -0.5, plan, *kept, device=place.device)
    return kept[0] if kept else None


def forward_tile(
    place: Place, dtype: kp.DType, queries: int, keys: int, dim: int, causal: bool = False
) -> tuple[int, int]:
    """How many of the queries, and of the keys, a tile of scores has."""
    if has_tensor_cores(place, dtype):
        long = 512 if causal else 1024  # under a causal mask, the padded tile has little to do
        rows = 64 if queries <= 64 else 192 if queries > long and dim <= 64 else 128
        return rows, 128 if dim <= 128 and has_room(place) else 64
    if not place.capabilities.tiles_in_registers:
        # The keys and values are read in place: by up to six rows, or by a vector with a lane for each query.
        rows = fitting(queries, (1, 6) if dtype is kp.f64 and queries <= 24 else (1, 6, 16, 32, 64))
        return rows, fitting(keys, (64, 128, 256) if rows <= 6 else (32, 64))
    return 64 if queries > 16 and dim <= 128 else 16, 64


def padded_dims(q: Operand, v: Operand) -> tuple[int, int]:
    """The widths of the tiles of q and of v."""
    return ceil_div(q.shape[-1], 32) * 32, max(1, ceil_div(v.shape[-1], 32)) * 32


def has_tensor_cores(place: Place, dtype: kp.DType) -> bool:
    return dtype.is_half and dtype in place.capabilities.matrix_dtypes and place.capabilities.tiles_in_registers


def has_room(place: Place) -> bool:
    """Whether a workgroup can hold two results of 128 by 128."""
    return place.capabilities.accumulator_bytes >= 2 * 128 * 128 * kp.f32.itemsize


def is_long(place: Place, dtype: kp.DType, terms: int) -> bool:
    """Whether a sum needs a second accumulator."""
    additions = terms // _TERMS_PER_ADDITION if has_tensor_cores(place, dtype) else terms
    return dtype is not kp.f64 and additions > _MAX_SEQUENCE


def in_parts(earlier: Any, recent: Any, start: Any, step: int) -> Any:
    """In a kernel: the two accumulators of a long sum. At the end of each part, `recent` moves to `earlier`."""
    is_due = start % _PART < step
    return kp.where(is_due, earlier + recent, earlier), kp.where(is_due, 0, recent)


def with_aligned_rows(place: Place, *arrays: Operand) -> list[Operand]:
    return realigned(place, arrays, [has_unaligned_rows(Geometry(x.shape, x.strides), dtype_of(x)) for x in arrays])


def online_softmax(scores: Any, row_max: Any, origin: Any, diagonal: Any, length: Any, scale: Any) -> Any:
    """In a kernel: one step of the online softmax, over the scores of a tile of queries and some of `length` keys.

    Returns the highest score so far, the probabilities relative to that, and the factor that rescales earlier ones.
    """
    scores = masked(scores, origin, diagonal, length)
    new_max = max(row_max, tile.max(scores, axis=1))
    return new_max, relative_to(new_max, scores, scale), relative_to(new_max, row_max, scale)


def masked(scores: Any, origin: Any, diagonal: Any, length: Any) -> Any:
    """In a kernel: with -inf for the keys that a query does not see."""
    (first, start), (queries, keys) = origin, scores.shape
    if start + keys > min(first + diagonal + 1, length):
        last = min(tile.rows(queries) + (first + diagonal), length - 1) - start
        scores = kp.where(tile.columns(keys) <= last, scores, -math.inf)
    return scores


def relative_to(row_max: Any, scores: Any, scale: Any) -> Any:
    """In a kernel: the subtraction comes first, or a huge score would keep the rounding error of its product."""
    return kp.exp2((scores - kp.where(row_max == -math.inf, 0, row_max)) * scale)


def _attend_to_keys(q: Any, k: Any, v: Any, out: Any, scale: float, plan: Const, *kept: Any) -> None:
    is_causal, queries, keys, dim, value_dim, has_parts = plan
    batch, number = out.shape[:-2], kp.global_id(0)
    q, k, v, out = (matrix_at(x, batch, number) for x in (q, k, v, out))
    # The longest go first, so that none is left to the end. A partial tile, whose padding is wasted, is the shortest.
    first = (max(len(q), queries) if is_causal else kp.grid_size(1) * queries) - (kp.global_id(1) + 1) * queries
    diagonal = len(k) - len(q) if is_causal else len(k)  # query i sees the keys up to i + diagonal
    working, scale = working_dtype(q.dtype), scale * math.log2(math.e)

    query = tile.load(q, (first, 0), (queries, dim))
    row_max, row_sum = tile.full((queries, 1), -math.inf, working), tile.zeros((queries, 1), working)
    acc = tile.zeros((queries, value_dim), working)
    earlier_sum, earlier = row_sum, acc
    for start in range(0, min(first + queries + diagonal, len(k)) if is_causal else len(k), keys):
        scores = query @ tile.load(k, (start, 0), (keys, dim)).T
        row_max, probs, correction = online_softmax(scores, row_max, (first, start), diagonal, len(k), scale)
        row_sum = row_sum * correction + tile.sum(probs, axis=1)
        acc = acc * correction + probs.astype(v.dtype) @ tile.load(v, (start, 0), (keys, value_dim))
        if has_parts:
            earlier_sum, row_sum = in_parts(earlier_sum * correction, row_sum, start, keys)
            earlier, acc = in_parts(earlier * correction, acc, start, keys)
    if has_parts:
        row_sum, acc = row_sum + earlier_sum, acc + earlier
    for statistics in kept:
        for row, statistic in enumerate((row_max, row_sum)):
            tile.store(statistics[number, row], first, statistic)
    sees_no_key = min(tile.rows(queries) + (first + diagonal), len(k) - 1) < 0  # a sum of 0 may also mean overflow
    tile.store(out, (first, 0), kp.where(row_sum > 0, acc * (1 / row_sum), kp.where(sees_no_key, 0.0, math.nan)))


_attend = kp.kernel(_attend_to_keys)
_attend_fast_math = kp.kernel(_attend_to_keys, fast_math=True)
