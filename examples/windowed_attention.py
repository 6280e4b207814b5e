"""Causal attention with a sliding window, ALiBi and a soft cap. Its backward pass is derived.

python examples/windowed_attention.py [--device cuda] [--dtype bf16]
"""

import math

import torch

import kernelpy as kp
from against_torch import compare, parse
from kernelpy import kernel, tile

HEADS, DIM, WINDOW, CAP = 8, 64, 512, 30.0
ROWS, KEYS = 128, 64  # of a tile of scores


@kernel(fast_math=True)
def attention(q, k, v, slopes, out):
    head, first = kp.global_id(0), kp.global_id(1) * ROWS
    query = tile.load(q[head], (first, 0), (ROWS, DIM))
    top, weight, total = tile.full((ROWS, 1), -1e30), tile.zeros((ROWS, 1)), tile.zeros((ROWS, DIM))
    for start in range(max(first - WINDOW + 1, 0) // KEYS * KEYS, min(first + ROWS, k.shape[1]), KEYS):
        scores = CAP * kp.tanh(query @ tile.load(k[head], (start, 0), (KEYS, DIM)).T * (DIM**-0.5 / CAP))
        distance = first + tile.rows(ROWS) - (start + tile.columns(KEYS))
        scores = kp.where((distance >= 0) & (distance < WINDOW), scores - slopes[head] * distance, -math.inf)
        new_top = max(top, tile.max(scores, 1))
        p, shrink = kp.exp(scores - new_top), kp.exp(top - new_top)
        weight = weight * shrink + tile.sum(p, 1)
        total = total * shrink + p.astype(v.dtype) @ tile.load(v[head], (start, 0), (KEYS, DIM))
        top = new_top
    tile.store(out[head], (first, 0), total / weight)


op = kp.interop.torch_op(
    attention,
    outputs=lambda q, *_: {"out": (q.shape, q.dtype)},
    grid=lambda q, *_: (q.shape[0], math.ceil(q.shape[1] / ROWS)),
)


def formula(q, k, v, slopes):
    at = torch.arange(q.shape[1], device=q.device)
    distance = at[:, None] - at
    scores = CAP * torch.tanh(q @ k.mT * (DIM**-0.5 / CAP)) - slopes[:, None, None] * distance
    return scores.masked_fill((distance < 0) | (distance >= WINDOW), -math.inf).softmax(-1).to(v.dtype) @ v


def main(argv: list[str] | None = None) -> None:
    options = parse(__doc__, argv)
    slopes = 0.5 ** torch.arange(1.0, HEADS + 1)
    compare(op, formula, [*torch.randn(3, HEADS, options.length, DIM), slopes], options)


if __name__ == "__main__":
    main()
