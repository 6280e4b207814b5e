"""The peers that are written in Triton."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, tl.load(x + i, mask=inside) + tl.load(y + i, mask=inside), mask=inside)


@triton.jit
def softmax(x, out, length, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * length + columns, columns < length
    row = tl.load(x + at, mask=inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=inside)
