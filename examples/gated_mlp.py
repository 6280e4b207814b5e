"""An RMS norm and a gated MLP in one kernel. Neither it nor its derived backward pass stores the hidden layer.

python examples/gated_mlp.py [--device cuda] [--dtype bf16]
"""

import math

import torch
import torch.nn.functional as F

import kernelpy as kp
from against_torch import compare, parse
from kernelpy import kernel, tile

DIM, HIDDEN, EPSILON = 128, 2048, 1e-6
ROWS, UNITS = 128, 64  # of a tile of the hidden layer


@kernel(fast_math=True)
def gated_mlp(x, gain, gate, up, down, out):
    first = kp.global_id() * ROWS
    rows = tile.load(x, (first, 0), (ROWS, DIM)).astype(kp.f32)
    scale = 1 / kp.sqrt(tile.sum(rows * rows, 1) / DIM + EPSILON)
    normed = (rows * scale * tile.load(gain, 0, DIM)).astype(x.dtype)
    total = tile.zeros((ROWS, DIM))
    for start in range(0, len(down), UNITS):
        g, u = (normed @ tile.load(weights, (start, 0), (UNITS, DIM)).T for weights in (gate, up))
        total += (g / (1 + kp.exp(-g)) * u).astype(x.dtype) @ tile.load(down, (start, 0), (UNITS, DIM))
    tile.store(out, (first, 0), total)


op = kp.interop.torch_op(
    gated_mlp, outputs=lambda x, *_: {"out": (x.shape, x.dtype)}, grid=lambda x, *_: math.ceil(len(x) / ROWS)
)


def formula(x, gain, gate, up, down):
    normed = F.rms_norm(x.to(gain.dtype), (DIM,), gain, EPSILON).to(x.dtype)
    return F.silu(normed @ gate.T) * (normed @ up.T) @ down


def main(argv: list[str] | None = None) -> None:
    options = parse(__doc__, argv)
    weights = torch.randn(3, HIDDEN, DIM) / DIM**0.5
    compare(op, formula, [torch.randn(options.length, DIM), torch.rand(DIM) + 0.5, *weights], options)


if __name__ == "__main__":
    main()
