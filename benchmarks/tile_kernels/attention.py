"""Attention in which heads share keys and values. Sizes are batch, heads, heads of keys, length and dim."""

import math
from contextlib import nullcontext
from types import ModuleType

import kernelpy as kp
from benchmarks.machine import require_module
from benchmarks.tile_kernels.case import Case, blocks, like, normal
from kernelpy import tile

_QUERIES, _KEYS = 128, 128  # in a tile
_NEAR_KEYS = 64  # fewer, so that less of a tile lies outside the window
_CAP = 30.0
_PAGE = 16  # tokens
_MOST_SHARING = 16  # heads for one head of keys


def nothing_seen(rows, dim):
    """For each query: its highest score, the sum of its weights, and the weighted sum of values."""
    return tile.full((rows, 1), -1e30), tile.zeros((rows, 1)), tile.zeros((rows, dim))


def take_in(peak, mass, mixed, scores, values):
    higher = max(peak, tile.max(scores, 1))
    weights, decay = kp.exp(scores - higher), kp.exp(peak - higher)
    return higher, mass * decay + tile.sum(weights, 1), mixed * decay + weights.astype(values.dtype) @ values


@kp.kernel(fast_math=True)
def attend_causally(q, k, v, out, dim: kp.Const):
    item, head, top = kp.global_id(0), kp.global_id(1), kp.global_id(2) * _QUERIES
    shared = head * k.shape[1] // q.shape[1]
    queries = tile.load(q[item, head], (top, 0), (_QUERIES, dim))
    peak, mass, mixed = nothing_seen(_QUERIES, dim)
    for left in range(0, top + _QUERIES, _KEYS):
        scores = queries @ tile.load(k[item, shared], (left, 0), (_KEYS, dim)).T * dim**-0.5
        scores = kp.where(left + tile.columns(_KEYS) <= top + tile.rows(_QUERIES), scores, -math.inf)
        peak, mass, mixed = take_in(peak, mass, mixed, scores, tile.load(v[item, shared], (left, 0), (_KEYS, dim)))
    tile.store(out[item, head], (top, 0), mixed / mass)


def causal(torch: ModuleType, batch: int, heads: int, key_heads: int, length: int, dim: int) -> Case:
    choice = require_module("torch.nn.attention")

    def ours(q, k, v):
        attend_causally[batch, heads, blocks(length, _QUERIES)](q, k, v, out := like(q), dim)
        return out

    def peer(q, k, v):
        with choice.sdpa_kernel(choice.SDPBackend.CUDNN_ATTENTION) if q.is_cuda else nullcontext():
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return Case([normal(torch, batch, count, length, dim) for count in (heads, key_heads, key_heads)], ours, [peer])


@kp.kernel(fast_math=True)
def attend_nearby(q, k, v, slopes, out, window, dim: kp.Const):
    item, head, top = kp.global_id(0), kp.global_id(1), kp.global_id(2) * _QUERIES
    shared = head * k.shape[1] // q.shape[1]
    queries = tile.load(q[item, head], (top, 0), (_QUERIES, dim))
    peak, mass, mixed = nothing_seen(_QUERIES, dim)
    for left in range(max(top - window, 0), top + _QUERIES, _NEAR_KEYS):
        products = queries @ tile.load(k[item, shared], (left, 0), (_NEAR_KEYS, dim)).T
        age = top + tile.rows(_QUERIES) - left - tile.columns(_NEAR_KEYS)
        scores = _CAP * kp.tanh(products * (dim**-0.5 / _CAP)) - slopes[head] * age
        scores = kp.where((age >= 0) & (age < window), scores, -math.inf)
        peak, mass, mixed = take_in(peak, mass, mixed, scores, tile.load(v[item, shared], (left, 0), (_NEAR_KEYS, dim)))
    tile.store(out[item, head], (top, 0), mixed / mass)


def windowed(torch: ModuleType, batch: int, heads: int, key_heads: int, length: int, dim: int) -> Case:
    """With a soft cap on the scores, ALiBi, and a window of a quarter of the length."""
    flex, window = require_module("torch.nn.attention.flex_attention"), length // 4

    def ours(q, k, v, slopes):
        attend_nearby[batch, heads, blocks(length, _QUERIES)](q, k, v, slopes, out := like(q), window, dim)
        return out

    def is_seen(item, head, query, key):
        return (key <= query) & (query - key < window)

    def peer(q, k, v, slopes):
        def adjust(score, item, head, query, key):
            return _CAP * torch.tanh(score / _CAP) - slopes[head] * (query - key)

        return flex.flex_attention(q, k, v, adjust, mask, enable_gqa=True)

    q, k, v = causal(torch, batch, heads, key_heads, length, dim).inputs
    mask = flex.create_block_mask(is_seen, None, None, length, length, q.device)
    # Scores must be large for the cap to matter.
    return Case([8 * q, k, v, torch.logspace(-8 / heads, -8, heads, base=2)], ours, [peer])


@kp.kernel(fast_math=True)
def attend_to_pages(q, k, v, pages, lengths, out, dim: kp.Const):
    item, shared = kp.global_id(0), kp.global_id(1)
    queries = tile.load(q[item, shared], (0, 0), (_MOST_SHARING, dim))
    peak, mass, mixed = nothing_seen(_MOST_SHARING, dim)
    for left in range(0, lengths[item], _PAGE):
        page = pages[item, left // _PAGE]
        scores = queries @ tile.load(k[page, shared], (0, 0), (_PAGE, dim)).T * dim**-0.5
        scores = kp.where(left + tile.columns(_PAGE) < lengths[item], scores, -math.inf)
        peak, mass, mixed = take_in(peak, mass, mixed, scores, tile.load(v[page, shared], (0, 0), (_PAGE, dim)))
    tile.store(out[item, shared], (0, 0), mixed / mass)


def paged(torch: ModuleType, batch: int, heads: int, key_heads: int, length: int, dim: int) -> Case:
    """One new token for each sequence. Its cache is in scattered pages, and is from half to all of the length."""

    def ours(q, k, v, pages, lengths):
        attend_to_pages[batch, key_heads](q, k, v, pages, lengths, out := like(q), dim)
        return out

    def peer(q, k, v, pages, lengths):
        at = pages[:, None, :], torch.arange(key_heads, device=q.device)[:, None]
        is_seen = torch.arange(length, device=q.device) < lengths.view(batch, 1, 1, 1)
        return torch.nn.functional.scaled_dot_product_attention(q, k[at].flatten(2, 3), v[at].flatten(2, 3), is_seen)

    count = batch * length // _PAGE
    q, cache = normal(torch, batch, key_heads, heads // key_heads, dim), normal(torch, 2, count, key_heads, _PAGE, dim)
    pages, lengths = torch.randperm(count).view(batch, -1), torch.randint(length // 2, length + 1, (batch,))
    return Case([q, *cache, pages.int(), lengths.int()], ours, [peer])
