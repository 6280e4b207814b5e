import math

import torch
import triton
import triton.language as tl

from benchmarks.tile_kernels.peers.tuning import described, with_blocks

_HOOK = with_blocks(q=(1, "QUERIES", "DIM"), k=(1, "KEYS", "DIM"), v=(1, "KEYS", "DIM"), out=(1, "QUERIES", "DIM"))
_CONFIGS = [
    triton.Config({"QUERIES": queries, "KEYS": keys}, num_warps=warps, num_stages=stages, pre_hook=_HOOK)
    for queries, keys, warps in [(128, 128, 8), (128, 64, 8), (128, 64, 4), (64, 64, 4)]
    for stages in (2, 3, 4)
    if keys * stages < 512  # or they overflow shared memory
]


@triton.jit
def _sweep(queries, k, v, shared, start, end, scale, peak, mass, mixed, KEYS: tl.constexpr, IS_DIAGONAL: tl.constexpr):
    """Takes in a range of keys. Scores are scaled for base 2, inside the FMA that subtracts the peak."""
    for left in tl.range(start, end, KEYS):
        products = tl.dot(queries, k.load([shared, left, 0]).reshape(KEYS, queries.shape[1]).T)
        if IS_DIAGONAL:
            is_seen = left - start + tl.arange(0, KEYS)[None, :] <= tl.arange(0, queries.shape[0])[:, None]
            products = tl.where(is_seen, products, -float("inf"))
        higher = tl.maximum(peak, tl.max(products, 1) * scale)
        weights, decay = tl.exp2(products * scale - higher[:, None]), tl.exp2(peak - higher)
        values = v.load([shared, left, 0]).reshape(KEYS, queries.shape[1])
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
    return peak, mass, mixed


@triton.autotune(_CONFIGS, key=["length", "DIM"])
@triton.jit
def _causal(q, k, v, out, length, sharing, scale, DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    # The longest rows start first, so that the last wave is short.
    top, head = (tl.cdiv(length, QUERIES) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1)
    queries, shared = q.load([head, top, 0]).reshape(QUERIES, DIM), head // sharing
    peak, mass = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, DIM), tl.float32)
    peak, mass, mixed = _sweep(queries, k, v, shared, 0, top, scale, peak, mass, mixed, KEYS, False)
    peak, mass, mixed = _sweep(queries, k, v, shared, top, top + QUERIES, scale, peak, mass, mixed, KEYS, True)
    out.store([head, top, 0], (mixed * (1 / mass)[:, None]).to(out.dtype).reshape(1, QUERIES, DIM))


def causal(q, k, v):
    (batch, heads, length, dim), out = q.shape, torch.empty_like(q)
    arrays = (described(x.flatten(0, 1)) for x in (q, k, v, out))
    launch = _causal[lambda settings: (triton.cdiv(length, settings["QUERIES"]), batch * heads)]
    launch(*arrays, length, heads // k.shape[1], math.log2(math.e) * dim**-0.5, dim)
    return out
