"""Flash attention from tiles. No more than one tile of the scores ever exists.

python examples/attention.py [--device cuda]
"""

import math

import numpy as np

import kernelpy as kp
from kernelpy import kernel, tile
from options import parser_with_device


@kernel
def causal_attention(q, k, v, out, dim: kp.Const, queries: kp.Const = 128, keys: kp.Const = 64):
    head, first = kp.global_id(0), kp.global_id(1) * queries
    query = tile.load(q[head], (first, 0), (queries, dim))
    row_max, row_sum = tile.full((queries, 1), -math.inf), tile.zeros((queries, 1))
    acc = tile.zeros((queries, dim))
    for start in range(0, min(first + queries, k.shape[1]), keys):
        scores = query @ tile.load(k[head], (start, 0), (keys, dim)).T * dim**-0.5
        if start + keys > first:  # only a tile on the diagonal has keys from the future
            scores = kp.where(start + tile.columns(keys) <= first + tile.rows(queries), scores, -math.inf)
        new_max = max(row_max, tile.max(scores, axis=1))
        probs, correction = math.exp(scores - new_max), math.exp(row_max - new_max)
        row_sum = row_sum * correction + tile.sum(probs, axis=1)
        acc = acc * correction + probs.astype(v.dtype) @ tile.load(v[head], (start, 0), (keys, dim))
        row_max = new_max
    tile.store(out[head], (first, 0), acc / row_sum)


def expected(q, k, v):
    q, k, v = (x.astype(float) for x in (q, k, v))
    scores = np.where(np.tri(q.shape[1], dtype=bool), q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2]), -np.inf)
    probs = np.exp(scores - scores.max(axis=2, keepdims=True))
    return probs / probs.sum(axis=2, keepdims=True) @ v


def main(argv: list[str] | None = None) -> None:
    device = parser_with_device(__doc__).parse_args(argv).device
    heads, length, dim = 2, 300, 64
    q, k, v = np.random.default_rng(0).standard_normal((3, heads, length, dim)).astype(np.float16)
    out = np.empty(q.shape, np.float32)
    causal_attention[heads, math.ceil(length / 128)](q, k, v, out, dim, device=device)
    print(f"largest error on {device}: {abs(out - expected(q, k, v)).max():.1e}")


if __name__ == "__main__":
    main()
