"""The rows for Fourier transforms, beside SciPy with all its workers and cuFFT. Both sides allocate results."""

from functools import partial
from typing import Any

import numpy as np

import kernelpy as kp
import tensor as T
from benchmarks import machine
from benchmarks.data import check
from benchmarks.row import M, Row, by_shape
from benchmarks.targets import Faster
from benchmarks.timing import Times, compare, wall_clock

_GPU_BATCH = 50
_TOLERANCE = 1e-5


def transform(device: str, name: str, dtype: Any, *shape: int) -> Times:
    parts = np.random.default_rng().normal(size=(*shape, 2))
    host = (parts @ [1, 1j] if np.dtype(dtype).kind == "c" else parts[..., 0]).astype(dtype)
    ours = partial(getattr(T.fft, name), T.asarray(host, device=device))
    check(ours(norm="ortho").numpy(), getattr(np.fft, name)(host, norm="ortho"), _TOLERANCE)
    if device == "cpu":
        peer = partial(getattr(machine.require_module("scipy").fft, name), host, workers=machine.cores())
        return compare(wall_clock(ours), wall_clock(peer))
    torch = machine.require_module("torch")
    peer = partial(getattr(torch.fft, name), torch.from_numpy(host).to(device))
    return compare(
        wall_clock(ours, _GPU_BATCH, kp.device(device).synchronize),
        wall_clock(peer, _GPU_BATCH, torch.cuda.synchronize),
    )


def fourier_rows() -> list[Row]:
    rows = []
    for device, peer, target in (("cpu", "SciPy", 1), ("cuda", "cuFFT", 0.7)):
        measure = partial(transform, device)
        cases = {
            "fft": by_shape(partial(measure, "fft", np.complex64), (M,), (4096, 1000), (1_000_003,), (4096, 1009)),
            "fft2": by_shape(partial(measure, "fft2", np.complex64), (1024, 1024), (1080, 1920)),
            "rfft": by_shape(partial(measure, "rfft", np.float32), (M,), (4096, 1000)),
            "fft-c128": by_shape(partial(measure, "fft", np.complex128), (M,), (4096, 1000)),
        }
        for name, sizes in cases.items():
            rows.append(Row(f"{device}-{name}".removeprefix("cpu-"), device, peer, Faster(target), sizes))
    return rows
