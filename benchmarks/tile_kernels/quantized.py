"""Products `a @ b.T` of narrow types, with scales and a result in bf16. Sizes are M, K and N."""

from collections.abc import Callable
from types import ModuleType

import kernelpy as kp
from benchmarks.tile_kernels.case import Case, blocks, normal
from kernelpy import tile

GROUP = 128  # int4 weights along K that share a scale. Their first half is in the low bits of the bytes.
_SIDE = 128  # of a tile of bytes


def product_of_bytes(a, b, top, left, dtype):
    total = tile.zeros((_SIDE, _SIDE), dtype)
    for k in range(0, a.shape[1], _SIDE):
        total += tile.load(a, (top, k), (_SIDE, _SIDE)) @ tile.load(b, (left, k), (_SIDE, _SIDE)).T
    return total


@kp.kernel
def int8_product(a, b, row_scales, column_scales, out):
    top, left = kp.global_id(0) * _SIDE, kp.global_id(1) * _SIDE
    total = product_of_bytes(a, b, top, left, kp.i32)
    tile.store(out, (top, left), total * tile.load(row_scales, top, _SIDE).T * tile.load(column_scales, left, _SIDE))


def int8(torch: ModuleType, m: int, k: int, n: int) -> Case:
    """With a scale for each row of each factor."""

    def peer(a, b, row_scales, column_scales):
        return (torch._int_mm(a, b.T) * row_scales[:, None] * column_scales).bfloat16()

    codes = [torch.randint(-127, 128, (rows, k), dtype=torch.int8) for rows in (m, n)]
    return Case([*codes, *((1 + torch.rand(rows)) / 127 for rows in (m, n))], _launcher(int8_product, m, n), [peer])


def _fp8_product(a, b, a_scale, b_scale, out):
    top, left = kp.global_id(0) * _SIDE, kp.global_id(1) * _SIDE
    tile.store(out, (top, left), product_of_bytes(a, b, top, left, kp.f32) * (a_scale[0] * b_scale[0]))


fp8_product, fast_fp8_product = kp.kernel(_fp8_product), kp.kernel(_fp8_product, fast_math=True)


def fp8(kernel: kp.Kernel, torch: ModuleType, m: int, k: int, n: int) -> Case:
    """With one scale for each factor. The peer adds short sums in f32, as ours does under `fast_math`."""

    def peer(a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16)

    codes = [normal(torch, rows, k).to(torch.float8_e4m3fn) for rows in (m, n)]
    return Case([*codes, torch.tensor([0.3]), torch.tensor([0.7])], _launcher(kernel, m, n), [peer])


@kp.kernel
def int4_product(x, codes, scales, out, rows: kp.Const, columns: kp.Const):
    top, left, half = kp.global_id(0) * rows, kp.global_id(1) * columns, GROUP // 2
    total = tile.zeros((rows, columns))
    for k in range(0, x.shape[1], GROUP):
        pairs = kp.i32(tile.load(codes, (left, k // 2), (columns, half)))
        scale = kp.f32(tile.load(scales, (left, k // GROUP), (columns, 1)))
        for part in kp.unroll(range(2)):
            weights = ((pairs >> 4 * part & 15) - 8) * scale
            total += tile.load(x, (top, k + part * half), (rows, half)) @ weights.astype(x.dtype).T
    tile.store(out, (top, left), total)


def int4(torch: ModuleType, m: int, k: int, n: int) -> Case:
    """bf16 by weights in four bits, which are unpacked at each call."""

    def peer(x, codes, scales):
        shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=x.device)[:, None]
        nibbles = codes.view(n, -1, 1, GROUP // 2) >> shifts & 15
        return x @ ((nibbles.to(x.dtype) - 8) * scales[:, :, None, None]).view(n, k).T

    codes, scales = torch.randint(256, (n, k // 2), dtype=torch.uint8), normal(torch, n, k // GROUP, deviation=0.01)
    shape = (16, 64) if m <= 16 else (128, 128)
    return Case([normal(torch, m, k), codes, scales], _launcher(int4_product, m, n, *shape), [peer])


def _launcher(kernel: kp.Kernel, m: int, n: int, *shape: int) -> Callable[..., kp.Array]:
    """A tile's shape, if there is one, is also the kernel's last arguments."""
    rows, columns = shape or (_SIDE, _SIDE)

    def launch(a: kp.Array, *others: kp.Array) -> kp.Array:
        out = kp.empty((m, n), kp.bf16, a.device)
        kernel[blocks(m, rows), blocks(n, columns)](a, *others, out, *shape)
        return out

    return launch
