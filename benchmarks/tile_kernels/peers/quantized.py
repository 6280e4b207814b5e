import torch
import triton
import triton.language as tl

from benchmarks.tile_kernels.peers.tuning import described, origin, product_configs, product_grid, with_blocks
from benchmarks.tile_kernels.quantized import GROUP

_BYTE_SHAPES = [(128, 256, 128, 8, 3), (256, 128, 128, 8, 3), (128, 128, 128, 4, 3), (128, 128, 128, 8, 5)]
_BYTES = with_blocks(a=("ROWS", "DEPTH"), b=("COLUMNS", "DEPTH"), out=("ROWS", "COLUMNS"))


@triton.autotune(
    product_configs(_BYTE_SHAPES, _BYTES, PERSISTENT=(False, True))
    + product_configs([(128, 256, 128, 8, 4), (256, 128, 128, 8, 4)], _BYTES, PERSISTENT=(False,)),
    key=["m", "k", "n", "IS_INT8"],
)
@triton.jit
def _bytes(
    a, b, a_scales, b_scales, out, m, k, n,
    IS_INT8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    if PERSISTENT:
        tiles = tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS)
        for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _bytes_tile(number, a, b, a_scales, b_scales, out, m, k, n, IS_INT8, ROWS, COLUMNS, DEPTH)
    else:
        _bytes_tile(tl.program_id(0), a, b, a_scales, b_scales, out, m, k, n, IS_INT8, ROWS, COLUMNS, DEPTH)


@triton.jit
def _bytes_tile(
    number, a, b, a_scales, b_scales, out, m, k, n,
    IS_INT8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    top, left = origin(number, m, n, ROWS, COLUMNS, 8)
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if IS_INT8 else tl.float32)
    for start in range(0, k, DEPTH):
        total = tl.dot(a.load([top, start]), b.load([left, start]).T, total, out_dtype=total.dtype)
    if IS_INT8:
        rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        scaled = total * tl.load(a_scales + rows, rows < m)[:, None] * tl.load(b_scales + columns, columns < n)[None, :]
    else:
        scaled = total * (tl.load(a_scales) * tl.load(b_scales))
    out.store([top, left], scaled.to(out.dtype))


def of_bytes(a, b, a_scales, b_scales):
    """Triton leaves a whole sum of fp8 to the tensor cores, which is faster and less accurate than our way."""
    (m, k), n = a.shape, len(b)
    out = a.new_empty((m, n), dtype=torch.bfloat16)
    launch = _bytes[product_grid(m, n)]
    launch(described(a), described(b), a_scales, b_scales, described(out), m, k, n, a.dtype == torch.int8)
    return out


@triton.jit
def _dequantised(nibbles, scale):
    """A code in the low bits of the bf16 128 adds itself to that, which is cheaper than a conversion."""
    return ((nibbles.to(tl.uint16) | 0x4300).to(tl.bfloat16, bitcast=True) - 136) * scale


@triton.autotune(
    product_configs(
        [
            (rows, columns, GROUP // 2, warps, stages)
            for rows, columns, warps in [(256, 128, 8), (256, 64, 4), (128, 256, 8), (128, 128, 4), (128, 128, 8)]
            for stages in (2, 3, 4)
            if rows * stages < 1024  # or they overflow shared memory
        ],
        with_blocks(x=("ROWS", "DEPTH"), codes=("COLUMNS", "DEPTH"), out=("ROWS", "COLUMNS")),
    ),
    key=["m", "k", "n"],
)
@triton.jit
def _int4(x, codes, scales, out, m, k, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """The transposed product, since only the left factor of Hopper's instruction can stay in registers."""
    top, left = origin(tl.program_id(0), m, n, ROWS, COLUMNS, 8)
    groups, total = k // (2 * DEPTH), tl.zeros((COLUMNS, ROWS), tl.float32)
    own_scales = scales + (left + tl.arange(0, COLUMNS)) % n * groups
    ahead = tl.load(own_scales)  # Triton does not prefetch loads of two bytes
    for group in range(groups):
        pairs, scale = codes.load([left, group * DEPTH]), ahead[:, None]
        ahead = tl.load(own_scales + tl.minimum(group + 1, groups - 1))
        total = tl.dot(_dequantised(pairs & 15, scale), x.load([top, 2 * group * DEPTH]).T, total)
        total = tl.dot(_dequantised(pairs >> 4, scale), x.load([top, (2 * group + 1) * DEPTH]).T, total)
    out.store([top, left], total.to(out.dtype).T)


def int4(x, codes, scales):
    (m, k), n = x.shape, len(codes)
    out = x.new_empty(m, n)
    _int4[product_grid(m, n)](described(x), described(codes), scales, described(out), m, k, n)
    return out
