"""The backward pass of flash attention, which recomputes the probabilities rather than keep them.

One launch gives each thread a block of queries, and another gives each a block of keys, so no two threads add to one
gradient. The first leaves three *statistics* of each query for the second: its highest score, the reciprocal of its
softmax's sum, and `out . d_out`, which is the mean of the gradients of its probabilities. If the forward pass has kept
the first two, the first launch need not find them again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import Const, tile
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.products.flash import (
    has_room,
    has_tensor_cores,
    in_parts,
    is_long,
    masked,
    online_softmax,
    padded_dims,
    relative_to,
    with_aligned_rows,
)
from kernelpy.lib.products.matrices import fitting, matrix_at, shared_matrix_at
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import ceil_div

_SHORT, _LONG = 256, 2048  # sequences
_MAX_JOINT_COLUMNS = 256  # of d_k and d_v together, that a GPU's registers and shared memory have room for


class _Plan(NamedTuple):
    block: int  # how many queries, or keys, a thread has
    step: int  # how many of the others it takes at a time
    dim: int
    value_dim: int
    has_parts: bool  # whether the sums over the others are long
    is_grouped: bool = False  # each head of k and v serves several of q
    wants_d_k: bool = True
    wants_d_v: bool = True


def plain_gradients(
    place: Place,
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    d_out: Operand,
    causal: bool,
    scale: float,
    group: int,
    into: Mapping[str, Operand],
    kept: Operand | None,
) -> dict[str, Operand]:
    """The gradients of `q`, `k` and `v`, for a positive scale. Those that are not in `into` are new arrays.

    Each has the whole batch, except that `group` heads of `q` share one of `k` and of `v`.
    """
    dtype, batch = dtype_of(q), out.shape[:-2]
    shared = batch if group == 1 else (*batch[:-1], batch[-1] // group)
    shapes = {"q": (*batch, *q.shape[-2:]), "k": (*shared, *k.shape[-2:]), "v": (*shared, *v.shape[-2:])}
    found = {name: into[name] if name in into else place.empty(shape, dtype) for name, shape in shapes.items()}
    d_q, d_k, d_v = found.values()
    count, queries, keys, dims = math.prod(batch), q.shape[-2], k.shape[-2], padded_dims(q, v)
    statistics = kp.empty((count, 3, queries), working_dtype(dtype), place.device)
    if has_tensor_cores(place, dtype):
        q, k, v, d_out = with_aligned_rows(place, q, k, v, d_out)
    diagonal = keys - queries if causal else keys  # query i sees the keys up to i + diagonal
    given = q, k, v, d_out, statistics, diagonal, scale
    for_queries, for_keys = _KERNELS[dtype.is_half]

    plan = _Plan(*_tuned_tile(place, dtype, queries, keys, max(dims), 1), *dims, is_long(place, dtype, keys))
    known = () if kept is None else (kept,)
    for_queries[count, ceil_div(queries, plan.block)](*given, out, d_q, plan, *known, device=place.device)
    is_joint = not place.capabilities.tiles_in_registers or sum(dims) <= _MAX_JOINT_COLUMNS
    for wanted in [(True, True)] if is_joint else [(True, False), (False, True)]:
        sides = _tuned_tile(place, dtype, keys, queries, max(dims), 2)
        plan = _Plan(*sides, *dims, is_long(place, dtype, group * queries), group > 1, *wanted)
        for_keys[count // group, ceil_div(keys, plan.block)](*given, d_k, d_v, plan, device=place.device)
    return found


def _tuned_tile(place: Place, dtype: kp.DType, block: int, others: int, dim: int, sums: int) -> tuple[int, int]:
    """As `backward_tile`, but larger where the registers allow, for a kernel with so many sums."""
    if has_tensor_cores(place, dtype) and has_room(place) and min(block, others) > _SHORT:
        if dim <= 64 and others <= _LONG:  # a third warpgroup hides the start and the end of each block
            return 192, 64
        if sums * dim <= 128:
            return 128, 128
    return backward_tile(place, dtype, block, others, dim)


def backward_tile(place: Place, dtype: kp.DType, block: int, others: int, dim: int) -> tuple[int, int]:
    """A plan's `block` and `step`, for these lengths."""
    if not place.capabilities.tiles_in_registers:
        return fitting(block, (32, 64)), fitting(others, (32, 64))
    if has_tensor_cores(place, dtype):
        return 128 if block > 64 and dim <= 128 else 64, 64 if dim <= 64 or (dim <= 128 and has_room(place)) else 32
    if max(block, others) <= (256 if place.target.is_software else 32):  # lavapipe is slow to compile larger tiles
        return 16, 16
    return 64 if block > 16 and dim <= 128 else 16, 64


def _for_queries(
    q: Any,
    k: Any,
    v: Any,
    d_out: Any,
    statistics: Any,
    diagonal: int,
    scale: float,
    out: Any,
    d_q: Any,
    plan: Const,
    *kept: Any,
) -> None:
    """The forward pass's online softmax, with the gradients of the scores in place of the probabilities."""
    queries, keys, dim, value_dim, has_parts = plan[:5]
    batch, number = d_q.shape[:-2], kp.global_id(0)
    q, out, d_out, d_q = (matrix_at(x, batch, number) for x in (q, out, d_out, d_q))
    k, v = (shared_matrix_at(x, batch, number) for x in (k, v))
    first = (kp.grid_size(1) - 1 - kp.global_id(1)) * queries  # the longest go first, so that none is left to the end
    working, log2_scale = working_dtype(q.dtype), scale * math.log2(math.e)

    query, d_result = tile.load(q, (first, 0), (queries, dim)), tile.load(d_out, (first, 0), (queries, value_dim))
    mean = tile.sum(working(tile.load(out, (first, 0), d_result.shape)) * d_result, axis=1)
    row_max, row_sum = tile.full((queries, 1), -math.inf, working), tile.zeros((queries, 1), working)
    if kept:
        row_max, row_sum = (tile.load(kept[0][number, n], first, (queries, 1)) for n in range(2))
    acc = tile.zeros((queries, dim), working)
    earlier_sum, earlier = tile.zeros((queries, 1), working), acc
    for start in range(0, min(first + queries + diagonal, len(k)), keys):
        scores = query @ tile.load(k, (start, 0), (keys, dim)).T
        if kept:
            probs, correction = relative_to(row_max, masked(scores, (first, start), diagonal, len(k)), log2_scale), 1
        else:
            row_max, probs, correction = online_softmax(scores, row_max, (first, start), diagonal, len(k), log2_scale)
            row_sum = row_sum * correction + tile.sum(probs, axis=1)
        d_scores = probs * (d_result @ tile.load(v, (start, 0), (keys, value_dim)).T - mean)
        acc = acc * correction + d_scores.astype(k.dtype) @ tile.load(k, (start, 0), (keys, dim))
        if has_parts:
            earlier_sum, row_sum = in_parts(earlier_sum * correction, row_sum, start, keys)
            earlier, acc = in_parts(earlier * correction, acc, start, keys)
    if has_parts:
        row_sum, acc = row_sum + earlier_sum, acc + earlier
    sees_a_key = min(tile.rows(queries) + (first + diagonal), len(k) - 1) >= 0
    tile.store(d_q, (first, 0), kp.where(sees_a_key, acc * (scale / row_sum), 0))
    for row, statistic in enumerate((row_max, 1 / row_sum, mean)):
        tile.store(statistics[number, row], first, statistic)


def _for_keys(
    q: Any, k: Any, v: Any, d_out: Any, statistics: Any, diagonal: int, scale: float, d_k: Any, d_v: Any, plan: Const
) -> None:
    """Has a row of scores for each key, so that the right operand of every product comes straight from an array."""
    keys, queries, dim, value_dim, has_parts, is_grouped, wants_d_k, wants_d_v = plan
    batch, number = d_k.shape[:-2], kp.global_id(0)
    k, v, d_k, d_v = (matrix_at(x, batch, number) for x in (k, v, d_k, d_v))
    group = d_out.shape[-3] // batch[-1] if is_grouped else 1
    first = kp.global_id(1) * keys
    seen_from = first - diagonal  # the first query that sees the first key
    working, log2_scale = working_dtype(q.dtype), scale * math.log2(math.e)

    key, value = tile.load(k, (first, 0), (keys, dim)), tile.load(v, (first, 0), (keys, value_dim))
    d_key, d_value = tile.zeros((keys, dim), working), tile.zeros((keys, value_dim), working)
    earlier_d_key, earlier_d_value = d_key, d_value
    for member in range(group) if is_grouped else (0,):
        head = number * group + member
        own, d_own = (matrix_at(x, d_out.shape[:-2], head) for x in (q, d_out))
        for start in range(max(seen_from, 0), len(own), queries):
            scores = key @ tile.load(own, (start, 0), (queries, dim)).T
            if start < seen_from + keys:
                scores = kp.where(tile.rows(keys) + (seen_from - start) <= tile.columns(queries), scores, -math.inf)
            row_max, inverse_sum, mean = (tile.load(statistics[head, row], start, queries) for row in range(3))
            probs = kp.exp2((scores - row_max) * log2_scale) * inverse_sum
            if wants_d_v:
                d_value += probs.astype(v.dtype) @ tile.load(d_own, (start, 0), (queries, value_dim))
            if wants_d_k:
                d_scores = probs * (value @ tile.load(d_own, (start, 0), (queries, value_dim)).T - mean)
                d_key += d_scores.astype(q.dtype) @ tile.load(own, (start, 0), (queries, dim))
            if has_parts:
                earlier_d_key, d_key = in_parts(earlier_d_key, d_key, start, queries)
                earlier_d_value, d_value = in_parts(earlier_d_value, d_value, start, queries)
    if has_parts:
        d_key, d_value = d_key + earlier_d_key, d_value + earlier_d_value
    if wants_d_k:
        tile.store(d_k, (first, 0), d_key * scale)
    if wants_d_v:
        tile.store(d_v, (first, 0), d_value)


_KERNELS = {
    is_half: [kp.kernel(function, fast_math=is_half) for function in (_for_queries, _for_keys)]
    for is_half in (False, True)
}
