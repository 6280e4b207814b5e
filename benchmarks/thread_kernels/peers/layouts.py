"""Numba's side of the layouts, with its loops in the order of the output's memory."""

from numba import float32 as f32
from numba import prange

from benchmarks.numba_kernels import parallel, stencil

stencil_by_rows = stencil


@parallel
def stencil_by_columns(x, out):
    for j in prange(x.shape[1] - 2):
        for i in range(x.shape[0] - 2):
            around = x[i + 1, j + 1] + x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]
            out[i + 1, j + 1] = f32(0.2) * around


@parallel
def brighten(image, gain, offset, out):
    # One flat loop vectorises, which an inner loop of three does not.
    source, target = image.reshape(image.size), out.reshape(out.size)
    for i in prange(len(target)):
        target[i] = gain * source[i] + offset
