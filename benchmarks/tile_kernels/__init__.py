"""A language model's layers as tile kernels, written the plain way, against PyTorch and Triton on CUDA.

`SUITE[name].make(torch, *size)` gives a `Case`. Only the modules of `peers` need Triton.
"""

from functools import partial

from benchmarks.tile_kernels import attention, experts, quantized, rows
from benchmarks.tile_kernels.case import Peer, Workload

_CUDNN, _FLEX = Peer("cuDNN", is_compiled=False), Peer("FlexAttention", is_eager=False)
_NORM = (16384, 4096), (11, 200)
_HEADS = (2, 32, 8, 4096, 128), (2, 4, 2, 150, 32)
_EXPERTS = (16384, 4096, 14336), (1024, 128, 40)
_CUBE = (4096, 4096, 4096), (48, 144, 80)

# The rows of the geometric mean, each with its full size, its small one and its target.
SUITE = {
    "tile-rms-norm": Workload(rows.rms_norm, *_NORM, 1, in_triton="rows.rms_norm"),
    "tile-rms-norm-backward": Workload(rows.rms_norm_backward, _NORM[0], (600, 40), 1),
    "tile-cross-entropy": Workload(rows.cross_entropy, (4096, 128256), (3, 8300), 1),
    "tile-router-top-k": Workload(rows.router_top_k, (16384, 128, 8), (35, 24, 3), 1),
    "tile-attention": Workload(attention.causal, *_HEADS, 0.9, _CUDNN, "attention.causal"),
    "tile-attention-window": Workload(attention.windowed, *_HEADS, 1.2, _FLEX),
    "tile-paged-decode": Workload(attention.paged, (64, 32, 8, 4096, 128), (3, 6, 2, 80, 32), None),
    "tile-grouped-gemm": Workload(experts.grouped, *_EXPERTS, 1, in_triton="experts.grouped"),
    "tile-gathered-gemm": Workload(experts.gathered, *_EXPERTS, 1, in_triton="experts.gathered"),
    "tile-int8": Workload(quantized.int8, *_CUBE, 0.85, in_triton="quantized.of_bytes"),
    "tile-fp8": Workload(partial(quantized.fp8, quantized.fp8_product), *_CUBE, 0.85),
    "tile-fp8-fast": Workload(
        partial(quantized.fp8, quantized.fast_fp8_product), *_CUBE, 0.85, in_triton="quantized.of_bytes"
    ),
    "tile-int4-decode": Workload(quantized.int4, (16, 4096, 14336), (5, 256, 72), 1.5),
    "tile-int4-prefill": Workload(quantized.int4, (2048, 4096, 14336), (40, 256, 72), 0.7, in_triton="quantized.int4"),
}
