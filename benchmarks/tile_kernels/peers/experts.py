import triton
import triton.language as tl

from benchmarks.tile_kernels.experts import ROWS as BLOCK
from benchmarks.tile_kernels.peers.tuning import described, origin, product_configs, product_grid, with_blocks

_SHAPES = [(BLOCK, 256, 64, 8, 3), (BLOCK, 256, 64, 8, 4), (BLOCK, 128, 64, 4, 3), (BLOCK, 128, 64, 8, 5)]
_BLOCKS = {"weights": ("COLUMNS", "DEPTH"), "out": ("ROWS", "COLUMNS")}
_GROUPED = with_blocks(x=("ROWS", "DEPTH"), **_BLOCKS)


@triton.autotune(
    product_configs(_SHAPES, _GROUPED, BAND=(8, 16), PERSISTENT=(False,))
    + product_configs(_SHAPES[:1], _GROUPED, BAND=(8, 16), PERSISTENT=(True,)),
    key=["m", "k", "n"],
)
@triton.jit
def _grouped(
    x, weights, owners, out, m, k, n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    if PERSISTENT:
        for number in tl.range(tl.program_id(0), m // ROWS * tl.cdiv(n, COLUMNS), tl.num_programs(0), flatten=True):
            _grouped_tile(number, x, weights, owners, out, m, k, n, ROWS, COLUMNS, DEPTH, BAND)
    else:
        _grouped_tile(tl.program_id(0), x, weights, owners, out, m, k, n, ROWS, COLUMNS, DEPTH, BAND)


@triton.jit
def _grouped_tile(
    number, x, weights, owners, out, m, k, n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    top, left = origin(number, m, n, ROWS, COLUMNS, BAND)
    first, total = tl.load(owners + top // ROWS) * n + left, tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        total = tl.dot(x.load([top, start]), weights.load([first, start]).T, total)
    out.store([top, left], total.to(out.dtype))


def grouped(x, weights, owners):
    (m, k), n = x.shape, weights.shape[1]
    out = x.new_empty(m, n)
    _grouped[product_grid(m, n)](described(x), described(weights.flatten(0, 1)), owners, described(out), m, k, n)
    return out


@triton.autotune(product_configs(_SHAPES, with_blocks(**_BLOCKS), BAND=(8, 16)), key=["m", "k", "n"])
@triton.jit
def _gathered(
    x, tokens, weights, owners, out, m, k, n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    top, left = origin(tl.program_id(0), m, n, ROWS, COLUMNS, BAND)
    first, total = tl.load(owners + top // ROWS) * n + left, tl.zeros((ROWS, COLUMNS), tl.float32)
    # Hopper's copy engine cannot gather.
    rows = x + tl.load(tokens + top + tl.arange(0, ROWS))[:, None] * k + tl.arange(0, DEPTH)[None, :]
    for start in range(0, k, DEPTH):
        total = tl.dot(tl.load(rows + start), weights.load([first, start]).T, total)
    out.store([top, left], total.to(out.dtype))


def gathered(x, tokens, weights, owners):
    m, (_, n, k) = len(tokens), weights.shape
    out = x.new_empty(m, n)
    _gathered[product_grid(m, n)](x, tokens, described(weights.flatten(0, 1)), owners, described(out), m, k, n)
    return out
