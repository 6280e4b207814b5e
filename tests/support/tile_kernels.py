"""Kernels with tiles, of the kinds that `kp.vjp` treats differently."""

import math

import kernelpy as kp
from kernelpy import kernel, tile
from tests.support.gradients import blank, values


@kernel
def matmul(a, b, out, side: kp.Const, depth: kp.Const):
    i, j = kp.global_id(0) * side, kp.global_id(1) * side
    total = tile.zeros((side, side))
    for k in range(0, a.shape[1], depth):
        total += tile.load(a, (i, k), (side, depth)) @ tile.load(b, (k, j), (depth, side))
    tile.store(out, (i, j), total)


@kernel
def flat_matmul(a, b, out, loop: kp.Const):
    """On a grid of one axis, with a loop that does not count along the depth."""
    i, j = (index * 4 for index in divmod(kp.global_id(), -(-b.shape[1] // 4)))
    total, k = tile.zeros((4, 4)), 0
    if loop == "while":
        while k < a.shape[1]:
            total += tile.load(a, (i, k), (4, 4)) @ tile.load(b, (k, j), (4, 4))
            k += 4
    else:
        for _ in range(-(-a.shape[1] // 4)):
            total += tile.load(a, (i, k), (4, 4)) @ tile.load(b, (k, j), (4, 4))
            k += 4
    tile.store(out, (i, j), total)


@kernel
def attention(q, k, v, out, variant: kp.Const, side: kp.Const, dim: kp.Const):
    """Causal, with one head of keys for all the heads of queries."""
    head, first = kp.global_id(0), kp.global_id(1) * side
    query = tile.load(q[head], (first, 0), (side, dim))
    top, weight, total = tile.full((side, 1), -math.inf), tile.zeros((side, 1)), tile.zeros((side, dim))
    if variant == "from one":
        weight = tile.full((side, 1), 1.0)
    for start in range(0, min(first + side, k.shape[1]), side):
        if variant == "skipping" and start == side:
            continue
        scores = query @ tile.load(k[head // 2], (start, 0), (side, dim)).T
        distance = first + tile.rows(side) - start - tile.columns(side)
        scores = kp.where(distance > 1 if variant == "guarded" else distance >= 0, scores, -math.inf)
        new = max(top, tile.max(scores, 1))
        safe = kp.where(new == -math.inf, 0, new) if variant == "guarded" else new
        p, shrink = kp.exp2((scores - safe) * math.log2(math.e)), kp.exp(top - safe)
        weight = weight * shrink + tile.sum(p, 1)
        total = total * shrink + p.astype(v.dtype) @ tile.load(v[head // 2], (start, 0), (side, dim))
        top = new
    if variant != "unnormalised":
        total /= kp.where(weight == 0, 1, weight) if variant == "guarded" else weight
    tile.store(out[head], (first, 0), total + (kp.log(weight) + top if variant == "log-sum-exp" else 0))


def attention_arguments(variant, length=10, side=4, dim=2):
    q, k, v = (values(heads, length, dim, seed=seed) for seed, heads in enumerate((2, 1, 1)))
    return dict(q=q, k=k, v=v, out=blank(*q.shape), variant=variant, side=side, dim=dim)


@kernel
def recurrence(x, weights, out):
    i, state, steps = kp.global_id(), tile.zeros((2, 2)), 0.5
    for t in range(0, x.shape[1], 2):
        state = kp.tanh(state @ tile.load(weights, (0, 0), (2, 2)) + tile.load(x[i], (t, 0), (2, 2)) * steps)
        steps = steps * 0.9 + weights[0, 0] * 0.1
        tile.store(out[i], (t, 0), state)
