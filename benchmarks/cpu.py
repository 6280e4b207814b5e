"""The rows that time a warm kernel on the CPU, with NumPy arguments."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from benchmarks import kernels
from benchmarks.data import check, poisoned, random
from benchmarks.machine import require_module
from benchmarks.timing import Times, compare, wall_clock


def mandelbrot(height: int, width: int) -> Times:
    return _against_numba("mandelbrot", [mandelbrot_step(width)], poisoned(height, width, dtype=np.int32))


def mandelbrot_step(width: int) -> np.float32:
    return np.float32(2.5 / width)


def maths(n: int) -> Times:
    return _against_numba("maths", [8 * random(n) - 4, 2 * random(n) + 0.01], poisoned(n), tolerance=1e-5)


def nbody(n: int) -> Times:
    return _against_numba("potential", [*random(4, n)], poisoned(n))


def fast_nbody(n: int) -> Times:
    return _against_numba("fast_potential", [*random(4, n)], poisoned(n), tolerance=1e-4)


def stencil(height: int, width: int) -> Times:
    return _against_numba("stencil", [random(height, width)], poisoned(height, width))


def saxpy(n: int) -> Times:
    return _against_numba("saxpy", [np.float32(1.7), random(n), random(n)], poisoned(n))


def sparse_product(rows: int, mean_length: int) -> Times:
    generator = np.random.default_rng(0)
    starts = np.cumsum([0, *generator.geometric(1 / mean_length, rows)], dtype=np.int32)
    columns = generator.integers(0, rows, starts[-1], np.int32)
    return _against_numba("sparse_product", [starts, columns, random(len(columns)), random(rows)], poisoned(rows))


def tree_sum(n: int) -> Times:
    peer = require_module("benchmarks.numba_kernels").total
    x, sums = random(n), poisoned(math.ceil(n / kernels.BLOCK))

    def ours() -> np.float32:
        kernels.block_sums[n](x, sums)
        return sums.sum()

    ours()
    check(sums, np.add.reduceat(x, np.arange(0, n, kernels.BLOCK), dtype=np.float64), tolerance=1e-5)
    check(peer(x) / x.sum(dtype=np.float64, keepdims=True), np.ones(1), tolerance=1e-3)  # long sums in f32 drift
    return compare(wall_clock(ours), wall_clock(lambda: peer(x)))


def launch(peer_name: str, n: int) -> Times:
    ours, peer = kernels.saxpy, getattr(require_module("benchmarks.numba_kernels"), peer_name)
    x, y, out, expected = random(n), random(n), poisoned(n), poisoned(n)
    # A Python float is what users pass, and it is the fastest thing for Numba to unbox.
    ours[n](2.0, x, y, out)
    peer(2.0, x, y, expected)
    check(out, expected, tolerance=1e-6)
    return compare(
        wall_clock(lambda: ours[n](2.0, x, y, out), batch=1000), wall_clock(lambda: peer(2.0, x, y, out), batch=1000)
    )


def _against_numba(name: str, inputs: list[Any], out: NDArray[Any], tolerance: float = 0) -> Times:
    """Without a tolerance the two must agree exactly, which also proves that Numba stayed in f32."""
    ours: kp.Kernel = getattr(kernels, name)
    peer = getattr(require_module("benchmarks.numba_kernels"), name)
    expected = out.copy()
    peer(*inputs, expected)
    ours[out.shape](*inputs, out)
    check(out, expected, tolerance)
    return compare(wall_clock(lambda: ours[out.shape](*inputs, out)), wall_clock(lambda: peer(*inputs, out)))
