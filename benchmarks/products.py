"""The rows for matrix products and attention."""

from functools import partial

import numpy as np

import kernelpy as kp
from benchmarks.data import random
from benchmarks.gpu import require_torch, require_torchs_card, torch_timer
from benchmarks.machine import UnavailableError, require_device, require_module
from benchmarks.timing import Times, compare, wall_clock
from kernelpy import lib

_FLOPS_IN_A_BATCH = 5e11
_TORCH_NAMES = {kp.f16: "float16", kp.bf16: "bfloat16", kp.f32: "float32", kp.f64: "float64", kp.c64: "complex64"}
_TOLERANCES = {kp.f16: 2**-6, kp.bf16: 2**-6, kp.f32: 1e-5, kp.f64: 1e-13, kp.c64: 1e-5}
_TF32_TOLERANCE = 2**-9
_CHECKED_ROWS = 64


def cpu_matmul(m: int, k: int, n: int) -> Times:
    a, b = random(m, k) - 0.5, random(k, n) - 0.5
    _check(lib.matmul(a, b), a @ b, kp.f32)
    return compare(wall_clock(lambda: lib.matmul(a, b)), wall_clock(lambda: a @ b))


def cpu_matmul_c64(m: int, k: int, n: int) -> Times:
    a, b = (kp.view_as_complex(random(*shape, 2) - 0.5) for shape in ((m, k), (k, n)))
    _check(lib.matmul(a, b), a @ b, kp.c64)
    return compare(wall_clock(lambda: lib.matmul(a, b)), wall_clock(lambda: a @ b))


def cpu_matmul_few_rows(m: int, k: int, n: int, *, transpose_b: bool = False) -> Times:
    torch, a = require_module("torch"), random(m, k) - 0.5
    b = (random(n, k) - 0.5).T if transpose_b else random(k, n) - 0.5
    their_a, their_b = torch.from_numpy(a), torch.from_numpy(b)
    _check(lib.matmul(a, b), (their_a @ their_b).numpy(), kp.f32)
    return compare(wall_clock(lambda: lib.matmul(a, b)), wall_clock(lambda: their_a @ their_b))


def cpu_matmul_bf16(m: int, k: int, n: int) -> Times:
    torch = require_module("torch")
    if kp.bf16 not in require_device("cpu").capabilities.matrix_dtypes:
        raise UnavailableError("the processor has no AMX")
    a, b = ((random(*shape) - 0.5).astype(kp.bf16.dtype) for shape in ((m, k), (k, n)))
    their_a, their_b = (torch.from_numpy(x.astype(np.float32)).bfloat16() for x in (a, b))
    _check(lib.matmul(a, b), (their_a @ their_b).float().numpy(), kp.bf16)
    return compare(wall_clock(lambda: lib.matmul(a, b)), wall_clock(lambda: their_a @ their_b))


def gpu_matmul(
    device: str, dtype: kp.DType, peer: str, m: int, k: int, n: int, *, tf32: bool = False, transpose_a: bool = False
) -> Times:
    torch, where = require_torch(), require_torchs_card(device)
    a, their_a = (x.T for x in _on_both(where, dtype, (k, m))) if transpose_a else _on_both(where, dtype, (m, k))
    b, their_b = _on_both(where, dtype, (k, n))
    theirs = require_module("benchmarks.triton_kernels").matmul if peer == "Triton" else torch.matmul
    torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        _check(lib.matmul(a, b, tf32=tf32).numpy(), kp.from_dlpack(theirs(their_a, their_b)).numpy(), dtype, tf32)
        batch = _batch(2 * m * k * n * (1 if dtype.is_half else 64 if dtype.is_complex else 16))
        return compare(
            wall_clock(lambda: lib.matmul(a, b, tf32=tf32), batch, where.synchronize),
            torch_timer(torch, lambda: theirs(their_a, their_b), batch),
        )
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False  # as the peers of other rows expect


def cuda_matmul_int4(m: int, k: int, n: int) -> Times:
    """The peer has the same weights in bf16, in whichever layout is faster for it."""
    torch, where = require_torch(), require_device("cuda")
    (a, their_a), b = _on_both(where, kp.bf16, (m, k)), lib.quantize(_on_both(where, kp.bf16, (k, n))[0], 4, axis=0)
    their_b = torch.from_dlpack(lib.dequantize(b, dtype=kp.bf16))
    _check(lib.matmul(a, b).numpy(), (their_a @ their_b).float().cpu().numpy(), kp.bf16)
    batch, layouts = _batch(2 * m * k * n), (their_b.contiguous(), their_b.T.contiguous().T)
    peers = [torch_timer(torch, partial(torch.matmul, their_a, weights), batch) for weights in layouts]
    fastest = min(peers, key=lambda each: min(each(), each()))
    return compare(wall_clock(lambda: lib.matmul(a, b), batch, where.synchronize), fastest)


def f16_against_f32(device: str, m: int, k: int, n: int) -> Times:
    where, timers = require_device(device), []
    factors = [(random(*shape) - 0.5).astype(np.float16).astype(np.float32) for shape in ((m, k), (k, n))]
    expected = factors[0][-_CHECKED_ROWS:] @ factors[1]
    for dtype in (kp.f16, kp.f32):
        multiply = partial(lib.matmul, *(kp.asarray(x.astype(dtype.dtype), device=where) for x in factors))
        _check(multiply().numpy()[-_CHECKED_ROWS:], expected, dtype)
        timers.append(wall_clock(multiply, _batch(32 * m * k * n), where.synchronize))
    return compare(*timers)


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
    return kp.asarray(kp.from_dlpack(theirs).numpy(), device=device), theirs


def _batch(flops: float) -> int:
    return int(np.clip(20 * _FLOPS_IN_A_BATCH / flops, 10, 200))


def _check(ours: np.ndarray, theirs: np.ndarray, dtype: kp.DType, tf32: bool = False) -> None:
    """Sums of terms of both signs cancel, so the error is measured against the largest element."""
    ours, theirs = (x.astype(np.float32) if dtype.is_half else x for x in (ours, theirs))
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    if not error < (_TF32_TOLERANCE if tf32 else _TOLERANCES[dtype]):
        raise AssertionError(f"the results differ by {error:.1e} of the largest element")
