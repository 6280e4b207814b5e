"""The backward passes of tile kernels and of attention on CUDA, in bf16. Each side allocates its gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import kernelpy as kp
from benchmarks.gpu import require_torch
from benchmarks.machine import require_module
from benchmarks.row import Row, by_shape
from benchmarks.targets import Faster
from benchmarks.tile_gradients import multiply
from benchmarks.tile_kernels import attention
from benchmarks.tile_kernels.case import Case, against_fastest, blocks, check, checked_and_timed, normal
from benchmarks.tile_kernels.experts import ROWS
from benchmarks.timing import Times
from kernelpy import lib, tile

_COLUMNS, _DEPTH = 256, 64
_EPSILON = 1e-6

Function = Callable[..., Any]


def cuda_tile_gradient_rows() -> list[Row]:
    heads = 2, 32, 8, 4096, 128  # batch, heads, heads of keys, length and dim
    models = heads, (4, 16, 16, 4096, 64), (16, 12, 12, 1024, 64)
    return [
        Row(name, "cuda", peer, Faster(target), by_shape(partial(_on_gpu, measure), *sizes))
        for name, peer, target, measure, sizes in [
            ("cuda-vjp-attention", "cuDNN", 0.76, partial(causal, peer=_cudnn), [heads]),
            ("cuda-vjp-attention", "FlexAttention", 1, partial(causal, peer=None), [heads]),
            ("cuda-vjp-window", "FlexAttention", 1, windowed, [heads]),
            ("cuda-vjp-matmul", "cuBLAS", 0.9, matmul, [(4096, 4096, 4096)]),
            ("cuda-vjp-tile-norm", "PyTorch's best", 0.9, norm, [(16384, 4096)]),
            ("cuda-attention-backward", "cuDNN", 0.9, library, models),
            ("cuda-decoding", "cuDNN", 1, decoding, [(1, 32, 32, 8192, 128), (1, 32, 8, 32768, 128)]),
        ]
    ]


@kp.kernel
def normalise(x, gain, out, width: kp.Const):
    row = tile.load(x, (kp.global_id(), 0), (1, width)).astype(kp.f32)
    scale = kp.rsqrt(tile.sum(row * row, 1) / width + _EPSILON)
    tile.store(out, (kp.global_id(), 0), row * scale * tile.load(gain, 0, width))


def causal(torch: Any, *size: int, peer: Function | None) -> Times:
    flex, length = require_module("torch.nn.attention.flex_attention"), size[3]
    mask = flex.create_block_mask(lambda item, head, query, key: key <= query, None, None, length, length, "cuda")
    peer = peer or torch.compile(lambda q, k, v: flex.flex_attention(q, k, v, None, mask, enable_gqa=True))
    op = _op(attention.attend_causally, (*size[:2], blocks(length, 128)))
    return _backward(torch, _made(torch, attention.causal, *size).inputs, lambda *qkv: op(*qkv, size[4]), [peer])


def windowed(torch: Any, *size: int) -> Times:
    (*inputs, slopes), _, (peer,) = _made(torch, attention.windowed, *size)
    op, peer = _op(attention.attend_nearby, (*size[:2], blocks(size[3], 128))), torch.compile(peer)
    return _backward(
        torch, inputs, lambda *qkv: op(*qkv, slopes, size[3] // 4, size[4]), [lambda *qkv: peer(*qkv, slopes)]
    )


def matmul(torch: Any, m: int, k: int, n: int) -> Times:
    op = _op(multiply, (blocks(m, ROWS), blocks(n, _COLUMNS)), (m, n))
    return _backward(
        torch,
        [_made(torch, normal, m, k), _made(torch, normal, k, n)],
        lambda a, b: op(a, b, ROWS, _COLUMNS, _DEPTH),
        [torch.matmul],
    )


def norm(torch: Any, rows: int, width: int) -> Times:
    def formula(x, gain):
        return torch.nn.functional.rms_norm(x, (width,), gain, _EPSILON)

    op, inputs = _op(normalise, rows), [_made(torch, normal, rows, width), _made(torch, normal, width)]
    return _backward(torch, inputs, lambda x, gain: op(x, gain, width), [formula, torch.compile(formula)])


def library(torch: Any, *size: int) -> Times:
    leaves = [x.requires_grad_() for x in _made(torch, attention.causal, *size).inputs]
    seed = torch.randn_like(out := _cudnn(*leaves))
    arrays = [kp.from_dlpack(x.detach()) for x in (*leaves, out, seed)]
    ours = partial(lib.attention_gradients, *arrays, causal=True)
    return _timed(torch, ours, [partial(torch.autograd.grad, out, leaves, seed, retain_graph=True)])


def decoding(torch: Any, *size: int) -> Times:
    q, k, v = _made(torch, attention.causal, *size).inputs
    case = Case([q[:, :, -1:].contiguous(), k, v], lib.attention, [])
    return checked_and_timed(torch, case, [partial(_cudnn, is_causal=False)])


def _backward(torch: Any, inputs: Sequence[Any], op: Function, peers: Sequence[Function]) -> Times:
    leaves = [x.requires_grad_() for x in inputs]
    results = [function(*leaves) for function in (op, *peers)]
    seed = torch.randn_like(results[0])
    ours, *theirs = (partial(torch.autograd.grad, result, leaves, seed, retain_graph=True) for result in results)
    return _timed(torch, ours, theirs)


def _timed(torch: Any, ours: Function, peers: Sequence[Function]) -> Times:
    """An error is set against the largest element of the whole gradient, since that of a row may be 0."""
    torch.cuda.synchronize()
    found = ours()
    kp.device("cuda").synchronize()
    for peer in peers:
        check(torch, tuple(x.reshape(-1) for x in found), tuple(x.reshape(-1) for x in peer()))
    return against_fastest(torch, ours, peers)


def _on_gpu(measure: Callable[..., Times], *size: int) -> Times:
    torch = require_torch()
    torch.manual_seed(0)
    # Without donated buffers, one graph serves every run.
    with require_module("torch._functorch.config").patch(donated_buffer=False):
        return measure(torch, *size)


def _made(torch: Any, make: Function, *size: int) -> Any:
    """Only the data is made under a default device, which would slow every call of PyTorch's."""
    with torch.device("cuda"):
        return make(torch, *size)


def _cudnn(q: Any, k: Any, v: Any, is_causal: bool = True) -> Any:
    choice, functional = require_module("torch.nn.attention"), require_module("torch.nn.functional")
    with choice.sdpa_kernel(choice.SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _op(kernel: kp.Kernel, grid: Any, shape: tuple[int, ...] | None = None) -> Function:
    return kp.interop.torch_op(kernel, outputs=lambda x, *_: {"out": (shape or x.shape, x.dtype)}, grid=lambda *_: grid)
