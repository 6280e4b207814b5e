"""The backward pass of flash attention, which computes the chances again rather than keep them.

One pass gives each thread some queries, and another gives each some keys, so no two threads add to one gradient.
The first leaves three *statistics* of each query for the second: its top score, the reciprocal of its total
weight, and `out . d_out`, which is the mean of the gradients of its chances.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import Const, tile
from kernelpy.lib.folds import working_dtype
from kernelpy.lib.operands import DeviceOption, Place, dtype_of
from kernelpy.lib.products.flash import check_operands, has_tensor_cores, padded_dims, weigh, with_aligned_rows
from kernelpy.lib.products.matrices import entry, fitting
from kernelpy.lib.teams import ceil_div

_MAX_JOINT_COLUMNS = 256  # of d_k and d_v together, that a GPU's registers and shared memory have room for


class _Plan(NamedTuple):
    own: int  # how many queries, or keys, a thread has
    step: int  # how many of the others it takes at a time
    dim: int
    value_dim: int
    wants_d_k: bool = True
    wants_d_v: bool = True


def attention_gradients(
    q: Any, k: Any, v: Any, out: Any, d_out: Any, causal: bool = False, *, device: DeviceOption = None
) -> tuple[Any, Any, Any]:
    """The gradients of `q`, `k` and `v`, given `out = attention(q, k, v, causal)` and its gradient.

    Each has the whole batch of `out`: sum it over the axes along which its operand was broadcast.
    A query that sees no key has a gradient of 0, and adds nothing to the others.
    """
    place = Place.of(device, q, k, v, out, d_out)
    q, k, v, out, d_out = map(place.take, (q, k, v, out, d_out))
    dtype, batch = check_operands("attention_gradients", q, k, v)
    shape = (*batch, q.shape[-2], v.shape[-1])
    for name, x in (("out", out), ("d_out", d_out)):
        if dtype_of(x) is not dtype:
            raise TypeError(f"attention_gradients takes floats of one dtype, but q is {dtype} and {name} {dtype_of(x)}")
        if x.shape != shape:
            raise ValueError(f"attention gives the shape {shape} for this q, k and v, but {name} has {x.shape}")
    d_q, d_k, d_v = (place.empty((*batch, *x.shape[-2:]), dtype) for x in (q, k, v))
    count, queries, keys, dims = math.prod(batch), q.shape[-2], k.shape[-2], padded_dims(q, v)
    statistics = kp.empty((count, 3, queries), working_dtype(dtype), place.device)
    if has_tensor_cores(place, dtype):
        q, k, v, d_out = with_aligned_rows(place, q, k, v, d_out)
    ahead = keys - queries if causal else keys  # how far past its own place a query sees
    given = q, k, v, d_out, statistics, ahead, q.shape[-1] ** -0.5
    for_queries, for_keys = _KERNELS[dtype.is_half]

    plan = _Plan(*_tile(place, dtype, queries, keys, max(dims)), *dims)
    for_queries[count, ceil_div(queries, plan.own)](*given, out, d_q, plan, device=place.device)
    is_joint = place.is_cpu or sum(dims) <= _MAX_JOINT_COLUMNS
    for wanted in [(True, True)] if is_joint else [(True, False), (False, True)]:
        plan = _Plan(*_tile(place, dtype, keys, queries, max(dims)), *dims, *wanted)
        for_keys[count, ceil_div(keys, plan.own)](*given, d_k, d_v, plan, device=place.device)
    return place.give(d_q), place.give(d_k), place.give(d_v)


def _tile(place: Place, dtype: kp.DType, own: int, others: int, dim: int) -> tuple[int, int]:
    """A plan's `own` and `step`, for these lengths."""
    if place.is_cpu:
        return fitting(own, (32, 64)), fitting(others, (32, 64))
    if has_tensor_cores(place, dtype):
        return 128 if own > 64 and dim <= 128 else 64, 64 if dim <= 64 else 32
    if max(own, others) <= (256 if place.target.is_software else 32):  # lavapipe is slow to compile larger tiles
        return 16, 16
    return 64 if own > 16 and dim <= 128 else 16, 64


def _for_queries(
    q: Any, k: Any, v: Any, d_out: Any, statistics: Any, ahead: int, scale: float, out: Any, d_q: Any, plan: Const
) -> None:
    """The forward pass's running softmax, with the gradients of the scores in place of the chances."""
    queries, keys, dim, value_dim = plan[:4]
    batch, number = d_q.shape[:-2], kp.global_id(0)
    q, k, v, out, d_out, d_q = (entry(x, batch, number) for x in (q, k, v, out, d_out, d_q))
    first = (kp.grid_size(1) - 1 - kp.global_id(1)) * queries  # the longest go first, so that none is left to the end
    wide, in_bits = working_dtype(q.dtype), scale * math.log2(math.e)

    products = tile.zeros((queries, 32), wide)
    for column in range(0, value_dim, 32):
        products += math.prod(wide(tile.load(x, (first, column), products.shape)) for x in (out, d_out))
    mean = tile.sum(products, axis=1)
    query, d_result = tile.load(q, (first, 0), (queries, dim)), tile.load(d_out, (first, 0), (queries, value_dim))
    top, weight = tile.full((queries, 1), -math.inf, wide), tile.zeros((queries, 1), wide)
    total = tile.zeros((queries, dim), wide)
    for start in range(0, min(first + queries + ahead, len(k)), keys):
        scores = query @ tile.load(k, (start, 0), (keys, dim)).T
        top, chances, shrink = weigh(scores, top, (first, start), ahead, len(k), in_bits)
        weight = weight * shrink + tile.sum(chances, axis=1)
        d_scores = chances * (d_result @ tile.load(v, (start, 0), (keys, value_dim)).T - mean)
        total = total * shrink + d_scores.astype(k.dtype) @ tile.load(k, (start, 0), (keys, dim))
    sees_a_key = min(tile.rows(queries) + (first + ahead), len(k) - 1) >= 0
    tile.store(d_q, (first, 0), kp.where(sees_a_key, total * (scale / weight), 0))
    for row, statistic in enumerate((top, 1 / weight, mean)):
        tile.store(statistics[number, row], first, statistic)


def _for_keys(
    q: Any, k: Any, v: Any, d_out: Any, statistics: Any, ahead: int, scale: float, d_k: Any, d_v: Any, plan: Const
) -> None:
    """Has a row of scores for each key, so that the right factor of every product comes straight from an array."""
    keys, queries, dim, value_dim, wants_d_k, wants_d_v = plan
    batch, number = d_k.shape[:-2], kp.global_id(0)
    q, k, v, d_out, d_k, d_v = (entry(x, batch, number) for x in (q, k, v, d_out, d_k, d_v))
    first = kp.global_id(1) * keys
    seen_from = first - ahead  # the first query that sees the first key
    wide, in_bits = working_dtype(q.dtype), scale * math.log2(math.e)

    key, value = tile.load(k, (first, 0), (keys, dim)), tile.load(v, (first, 0), (keys, value_dim))
    d_key, d_value = tile.zeros((keys, dim), wide), tile.zeros((keys, value_dim), wide)
    for start in range(max(seen_from, 0), len(q), queries):
        scores = key @ tile.load(q, (start, 0), (queries, dim)).T
        if start < seen_from + keys:
            scores = kp.where(tile.rows(keys) + (seen_from - start) <= tile.columns(queries), scores, -math.inf)
        top, share, mean = (tile.load(statistics[number, row], start, queries) for row in range(3))
        chances = kp.exp2((scores - top) * in_bits) * share
        if wants_d_v:
            d_value += chances.astype(v.dtype) @ tile.load(d_out, (start, 0), (queries, value_dim))
        if wants_d_k:
            d_scores = chances * (value @ tile.load(d_out, (start, 0), (queries, value_dim)).T - mean)
            d_key += d_scores.astype(q.dtype) @ tile.load(q, (start, 0), (queries, dim))
    if wants_d_k:
        tile.store(d_k, (first, 0), d_key * scale)
    if wants_d_v:
        tile.store(d_v, (first, 0), d_value)


_KERNELS = {
    is_half: [kp.kernel(function, fast_math=is_half) for function in (_for_queries, _for_keys)]
    for is_half in (False, True)
}
