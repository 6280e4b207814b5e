"""Numba's side of the sparse product."""

from numba import prange

from benchmarks.numba_kernels import parallel


@parallel
def product(starts, columns, values, x, out):
    for row in prange(len(out)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        out[row] = total
