"""A linear layer fused with cross-entropy. Neither it nor its derived backward pass ever stores the logits.

python examples/fused_loss.py [--device cuda] [--dtype bf16]
"""

import math

import torch
import torch.nn.functional as F

import kernelpy as kp
from against_torch import compare, parse
from kernelpy import kernel, tile

DIM, VOCABULARY = 128, 16_000
ROWS, WORDS = 128, 64  # of a tile of logits


@kernel(fast_math=True)
def linear_cross_entropy(x, weights, targets, losses):
    first = kp.global_id() * ROWS
    rows, target = tile.load(x, (first, 0), (ROWS, DIM)), tile.load(targets, first, (ROWS, 1))
    top, total, chosen = tile.full((ROWS, 1), -math.inf), tile.zeros((ROWS, 1)), tile.zeros((ROWS, 1))
    for start in range(0, len(weights), WORDS):
        word = start + tile.columns(WORDS)
        logits = kp.where(word < len(weights), rows @ tile.load(weights, (start, 0), (WORDS, DIM)).T, -math.inf)
        new_top = max(top, tile.max(logits, 1))
        total = total * kp.exp(top - new_top) + tile.sum(kp.exp(logits - new_top), 1)
        chosen += tile.sum(kp.where(word == target, logits, 0), 1)
        top = new_top
    tile.store(losses, first, kp.log(total) + top - chosen)


op = kp.interop.torch_op(
    linear_cross_entropy,
    outputs=lambda x, *_: {"losses": (x.shape[:1], kp.f32)},
    grid=lambda x, *_: math.ceil(len(x) / ROWS),
)


def formula(x, weights, targets):
    return F.cross_entropy(x @ weights.T, targets.long(), reduction="none")


def main(argv: list[str] | None = None) -> None:
    options = parse(__doc__, argv)
    targets = torch.randint(VOCABULARY, (options.length,), dtype=torch.int32)
    compare(op, formula, [torch.randn(options.length, DIM), torch.randn(VOCABULARY, DIM) / DIM**0.5, targets], options)


if __name__ == "__main__":
    main()
