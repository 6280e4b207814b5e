import torch
import triton
import triton.language as tl

from benchmarks.tile_kernels.rows import EPSILON


@triton.autotune(
    [triton.Config({"ROWS": rows}, num_warps=warps) for rows in (1, 2) for warps in (2, 4, 8, 16)], key=["WIDTH"]
)
@triton.jit
def _rms_norm(x, weight, out, scales, tokens, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    at, inside = rows[:, None] * WIDTH + columns, (rows[:, None] < tokens) & (columns < WIDTH)
    values = tl.load(x + at, inside, 0, eviction_policy="evict_first").to(tl.float32)
    gains = tl.load(weight + columns, columns < WIDTH, eviction_policy="evict_last")
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)
    tl.store(out + at, values * scale[:, None] * gains, inside)
    tl.store(scales + rows, scale, rows < tokens)


def rms_norm(x, weight):
    tokens, width = x.shape
    out, scales = torch.empty_like(x), x.new_empty(tokens, dtype=torch.float32)
    launch = _rms_norm[lambda settings: (triton.cdiv(tokens, settings["ROWS"]),)]
    launch(x, weight, out, scales, tokens, EPSILON, width, triton.next_power_of_2(width))
    return out, scales
