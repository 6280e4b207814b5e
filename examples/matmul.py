"""A matrix product with a bias and an activation fused in, from tiles.

python examples/matmul.py [--device cuda]
"""

import math

import numpy as np

import kernelpy as kp
from kernelpy import kernel, tile
from options import parser_with_device


def gelu(x):
    return 0.5 * x * (1 + math.erf(x / math.sqrt(2)))


@kernel
def linear_gelu(a, b, bias, out, block_m: kp.Const = 128, block_n: kp.Const = 128, block_k: kp.Const = 64):
    i, j = kp.global_id(0) * block_m, kp.global_id(1) * block_n
    acc = tile.zeros((block_m, block_n))
    for k in range(0, a.shape[1], block_k):
        acc += tile.load(a, (i, k), (block_m, block_k)) @ tile.load(b, (k, j), (block_k, block_n))
    tile.store(out, (i, j), gelu(acc + tile.load(bias, j, block_n)))


def expected(a, b, bias):
    return np.vectorize(gelu, otypes=[float])(a.astype(float) @ b.astype(float) + bias)


def main(argv: list[str] | None = None) -> None:
    device = parser_with_device(__doc__).parse_args(argv).device
    m, k, n = 300, 200, 100
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n), n))
    out = np.empty((m, n), np.float32)
    linear_gelu[math.ceil(m / 128), math.ceil(n / 128)](a, b, bias, out, device=device)
    print(f"largest error on {device}: {abs(out - expected(a, b, bias)).max():.1e}")


if __name__ == "__main__":
    main()
