"""The rows for matrix products and attention."""

import numpy as np

import kernelpy as kp
from benchmarks.data import random
from benchmarks.gpu import require_torch, require_torchs_card, torch_timer
from benchmarks.machine import UnavailableError, require_device, require_module
from benchmarks.timing import Times, compare, wall_clock
from kernelpy import lib

_FLOPS_IN_A_BATCH = 5e11
_TORCH_NAMES = {kp.f16: "float16", kp.bf16: "bfloat16", kp.f32: "float32"}


def cpu_matmul(m: int, k: int, n: int) -> Times:
    a, b = random(m, k) - 0.5, random(k, n) - 0.5
    _check(lib.matmul(a, b), a @ b, kp.f32)
    return compare(wall_clock(lambda: lib.matmul(a, b)), wall_clock(lambda: a @ b))


def cpu_matmul_bf16(m: int, k: int, n: int) -> Times:
    torch = require_module("torch")
    if kp.bf16 not in require_device("cpu").capabilities.matrix_dtypes:
        raise UnavailableError("the processor has no AMX")
    a, b = ((random(*shape) - 0.5).astype(kp.bf16.dtype) for shape in ((m, k), (k, n)))
    their_a, their_b = (torch.from_numpy(x.astype(np.float32)).bfloat16() for x in (a, b))
    _check(lib.matmul(a, b), (their_a @ their_b).float().numpy(), kp.bf16)
    return compare(wall_clock(lambda: lib.matmul(a, b)), wall_clock(lambda: their_a @ their_b))


def gpu_matmul(device: str, dtype: kp.DType, peer: str, m: int, k: int, n: int) -> Times:
    torch = require_torch()
    torch.backends.cuda.matmul.allow_tf32 = False
    where = require_torchs_card(device)
    (a, their_a), (b, their_b) = (_on_both(where, dtype, shape) for shape in ((m, k), (k, n)))
    theirs = require_module("benchmarks.triton_kernels").matmul if peer == "Triton" else torch.matmul
    _check(lib.matmul(a, b).numpy(), theirs(their_a, their_b).float().cpu().numpy(), dtype)
    batch = _batch(2 * m * k * n * (1 if dtype.is_half else 16))
    return compare(
        wall_clock(lambda: lib.matmul(a, b), batch, where.synchronize),
        torch_timer(torch, lambda: theirs(their_a, their_b), batch),
    )


def cpu_attention(*shape: int) -> Times:
    torch, ours = require_module("torch"), random(3, *shape) - 0.5
    theirs = torch.from_numpy(ours)

    def attend() -> object:
        return torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True)

    _check(lib.attention(*ours, causal=True), attend().numpy(), kp.f32)
    return compare(wall_clock(lambda: lib.attention(*ours, causal=True)), wall_clock(attend))


def cuda_attention(backend: str, *shape: int) -> Times:
    torch, where = require_torch(), require_device("cuda")
    ours, theirs = zip(*(_on_both(where, kp.bf16, shape) for _ in "qkv"), strict=True)
    choice = require_module("torch.nn.attention")

    def attend() -> object:
        return torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True)

    with choice.sdpa_kernel(getattr(choice.SDPBackend, backend)):
        _check(lib.attention(*ours, causal=True).numpy(), attend().float().cpu().numpy(), kp.bf16)
        batch = _batch(4 * np.prod(shape) * shape[2])
        return compare(
            wall_clock(lambda: lib.attention(*ours, causal=True), batch, where.synchronize),
            torch_timer(torch, attend, batch),
        )


def _on_both(device: kp.Device, dtype: kp.DType, shape: tuple[int, ...]) -> tuple[kp.Array, object]:
    torch = require_torch()
    theirs = torch.randn(shape, device="cuda", dtype=getattr(torch, _TORCH_NAMES[dtype]))
    return kp.asarray(theirs.float().cpu().numpy().astype(dtype.dtype), device=device), theirs


def _batch(flops: float) -> int:
    return int(np.clip(20 * _FLOPS_IN_A_BATCH / flops, 10, 200))


def _check(ours: np.ndarray, theirs: np.ndarray, dtype: kp.DType) -> None:
    """Sums of terms of both signs cancel, so the error is measured against the largest element."""
    error = np.abs(ours.astype(np.float32) - theirs).max() / np.abs(theirs).max()
    if not error < (2**-6 if dtype.is_half else 1e-5):
        raise AssertionError(f"the results differ by {error:.1e} of the largest element")
