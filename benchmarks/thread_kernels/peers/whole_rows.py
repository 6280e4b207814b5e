"""Numba's side of the kernels on whole rows. It is faster with loops, since its expressions on rows allocate."""

import math

from numba import float32 as f32
from numba import prange

from benchmarks.numba_kernels import fast_parallel, parallel


@fast_parallel  # so that LLVM may vectorise the sums
def standardised(x, out):
    length = x.shape[1]
    for i in prange(len(x)):
        total, squares = f32(0), f32(0)
        for k in range(length):
            total += x[i, k]
        mean = total / f32(length)
        for k in range(length):
            squares += (x[i, k] - mean) * (x[i, k] - mean)
        deviation = math.sqrt(squares / f32(length))
        for k in range(length):
            out[i, k] = (x[i, k] - mean) / deviation


@parallel
def diffused(x, steps, out):
    for i in prange(len(x)):
        old, new = x[i].copy(), x[i].copy()
        for _ in range(steps):
            for k in range(len(old) - 2):
                new[k + 1] = f32(0.5) * old[k + 1] + f32(0.25) * (old[k] + old[k + 2])
            old, new = new, old
        for k in range(len(old)):
            out[i, k] = old[k]
