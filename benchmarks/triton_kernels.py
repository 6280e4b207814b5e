"""The peers that are written in Triton."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, tl.load(x + i, mask=inside) + tl.load(y + i, mask=inside), mask=inside)


@triton.autotune(
    [
        triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps, num_stages=stages)
        for rows, columns, warps, stages in [(128, 256, 8, 3), (128, 128, 4, 4), (64, 64, 4, 4)]
    ],
    key=["m", "k", "n"],
)
@triton.jit
def _matmul(a, b, out, m, k, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    # Bands of 8 rows of tiles run together, to share the second-level cache.
    per_band = 8 * tl.cdiv(n, COLUMNS)
    top, within = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = min(tl.cdiv(m, ROWS) - top, 8)
    i = ((top + within % height) * ROWS + tl.arange(0, ROWS))[:, None]
    j = (within // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, 64):
        steps = start + tl.arange(0, 64)
        left = tl.load(a + i % m * k + steps[None, :], steps[None, :] < k, 0)
        right = tl.load(b + steps[:, None] * n + j % n, steps[:, None] < k, 0)
        total = tl.dot(left, right, total)
    tl.store(out + i * n + j, total, (i < m) & (j < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty((m, n))
    _matmul[lambda tile: (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLUMNS"]),)](a, b, out, m, k, n)
    return out


@triton.jit
def softmax(x, out, length, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * length + columns, columns < length
    row = tl.load(x + at, mask=inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=inside)
