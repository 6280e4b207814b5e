"""The library's products. The size of a matmul is M, K and N; that of attention is batch, heads, length and dim."""

from functools import partial

import kernelpy as kp
from benchmarks import products
from benchmarks.row import Row, by_shape
from benchmarks.targets import Faster

_LARGE = (4096, 4096, 4096)
_ODD = (1000, 777, 333), (1, 4096, 4096), (256, 256, 256)


def product_rows() -> list[Row]:
    return [*_cpu_rows(), *_gpu_matmul_rows(), *_int4_rows(), *_gpu_attention_rows()]


def _cpu_rows() -> list[Row]:
    in_f32 = by_shape(products.cpu_matmul, *((n, n, n) for n in (2048, 1024, 512)), *_ODD)
    few_rows = [(m, 2048, 2048) for m in (5, 8, 16, 48)]
    plain, transposed = (
        by_shape(partial(products.cpu_matmul_few_rows, transpose_b=t), *few_rows) for t in (False, True)
    )
    in_bf16 = by_shape(products.cpu_matmul_bf16, _LARGE, (2048, 2048, 2048), (1000, 777, 333), (32, 4096, 4096))
    attending = by_shape(products.cpu_attention, (1, 16, 1024, 64), (3, 7, 301, 128))
    return [
        Row("matmul", "cpu", "OpenBLAS", Faster(0.9), in_f32),
        Row("matmul-c64", "cpu", "OpenBLAS", Faster(0.9), by_shape(products.cpu_matmul_c64, (1024, 1024, 1024))),
        Row("matmul-few-rows", "cpu", "PyTorch", Faster(0.9), plain),
        Row("linear-few-rows", "cpu", "PyTorch", Faster(0.9), transposed),
        Row("matmul-bf16", "cpu", "PyTorch", Faster(0.9), in_bf16),
        Row("attention", "cpu", "PyTorch", Faster(1), attending),
    ]


def _gpu_matmul_rows() -> list[Row]:
    def row(name: str, dtype: kp.DType, target: float, *shapes: tuple[int, ...], peer="cuBLAS", **options: bool) -> Row:
        device = name.partition("-")[0]
        cases = by_shape(partial(products.gpu_matmul, device, dtype, peer, **options), *shapes)
        return Row(name, device, peer, Faster(target), cases)

    in_f16 = by_shape(partial(products.f16_against_f32, "webgpu"), _LARGE)
    return [
        row("cuda-matmul-bf16", kp.bf16, 1.03, _LARGE),
        row("cuda-matmul-bf16", kp.bf16, 0.95, (8192, 768, 2304), *((m, 4096, 4096) for m in (8, 32, 64))),
        row("cuda-matmul-bf16", kp.bf16, 0.9, *_ODD),
        row("cuda-matmul-bf16", kp.bf16, 1, _LARGE, peer="Triton"),
        row("cuda-weight-gradient", kp.bf16, 0.95, (768, 16384, 2304), transpose_a=True),
        row("cuda-matmul-f16", kp.f16, 0.9, _LARGE),
        row("cuda-matmul-f32", kp.f32, 0.8, _LARGE, *_ODD),
        row("cuda-matmul-tf32", kp.f32, 0.85, _LARGE, tf32=True),
        row("cuda-matmul-f64", kp.f64, 0.85, _LARGE),
        row("cuda-matmul-c64", kp.c64, 0.8, (2048, 2048, 2048)),
        row("webgpu-matmul-f32", kp.f32, 0.55, _LARGE, *_ODD),
        Row("webgpu-matmul-f16", "webgpu", "our f32", Faster(1.3), in_f16),
    ]


def _int4_rows() -> list[Row]:
    return [
        Row(
            "cuda-matmul-int4",
            "cuda",
            "cuBLAS bf16",
            Faster(target),
            by_shape(products.cuda_matmul_int4, (m, 4096, 14336)),
        )
        for m, target in [(1, 2.5), (16, 2), (256, 0.8)]
    ]


def _gpu_attention_rows() -> list[Row]:
    sizes = (4, 16, 4096, 64), (3, 7, 3001, 128)
    return [
        Row("cuda-attention", "cuda", peer, Faster(1), by_shape(partial(products.cuda_attention, backend), *sizes))
        for peer, backend in [("PyTorch flash", "FLASH_ATTENTION"), ("cuDNN", "CUDNN_ATTENTION")]
    ]
