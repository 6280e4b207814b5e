"""The rows that time our SPIR-V against our WGSL, on one adapter and through one runtime."""

import time
from collections.abc import Callable

import numpy as np

import kernelpy as kp
from benchmarks import compile_time, gpu, streaming
from benchmarks.data import check, poisoned, random
from benchmarks.machine import UnavailableError, require_device
from benchmarks.timing import Timer, Times, compare, wall_clock

_PRODUCTS_IN_A_BATCH = 50
_CHECKED_ROWS = 8
_THREADS = 4


def add(n: int) -> Times:
    x, y = random(n), random(n)
    return _on_both(lambda device: gpu.our_add(device, x, y, gpu.LARGE_BATCH))


def softmax(*shape: int) -> Times:
    return _on_both(lambda device: streaming.our_timer(device, streaming.SOFTMAX, shape))


def matmul(m: int, k: int, n: int) -> Times:
    host_a, host_b = random(m, k), random(k, n)
    expected = host_a[-_CHECKED_ROWS:].astype(np.float64) @ host_b

    def timer(device: kp.Device) -> Timer:
        a, b = kp.asarray(host_a, device=device), kp.asarray(host_b, device=device)
        check(kp.lib.matmul(a, b)[-_CHECKED_ROWS:].numpy(), expected, 1e-4)
        return wall_clock(lambda: kp.lib.matmul(a, b), _PRODUCTS_IN_A_BATCH, device.synchronize)

    return _on_both(timer)


def compilation(statements: int) -> Times:
    """From the text of a kernel that no cache has seen to its first result, so the driver's compiler counts."""

    def seconds(device: kp.Device) -> float:
        x, table = random(_THREADS + statements), np.zeros(1, np.float32)
        out, expected = poisoned(_THREADS), poisoned(_THREADS)
        start = time.perf_counter()
        chain = compile_time.SHAPES["arithmetic"].kernel(statements)
        chain[_THREADS](x, table, out, device=device)
        elapsed = time.perf_counter() - start
        chain[_THREADS](x, table, expected, device="reference")
        check(out, expected, 1e-4)
        return elapsed

    def timer(device: kp.Device) -> Timer:
        seconds(device)
        return lambda: seconds(device)

    return _on_both(timer)


def _on_both(timer: Callable[[kp.Device], Timer]) -> Times:
    ours, peer = require_device("vulkan"), require_device("webgpu")
    if ours.info != peer.info:
        raise UnavailableError(f"{ours!r} and {peer!r} differ in their adapter or driver")
    return compare(timer(ours), timer(peer))
