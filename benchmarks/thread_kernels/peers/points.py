"""Numba's side of the distances between points."""

import math

from numba import float32 as f32
from numba import prange

from benchmarks.numba_kernels import fast_parallel, parallel


@parallel
def nearest_centre(points, centres, labels):
    for i in prange(points.shape[0]):
        least, label = f32(math.inf), 0
        for centre in range(centres.shape[0]):
            squared = f32(0)
            for axis in range(points.shape[1]):
                apart = points[i, axis] - centres[centre, axis]
                squared += apart * apart
            if squared < least:
                least, label = squared, centre
        labels[i] = label


@fast_parallel  # so that LLVM may vectorise the sum
def distances(a, b, out):
    for i in prange(a.shape[0]):
        for j in range(b.shape[0]):
            squared = 0.0
            for axis in range(a.shape[1]):
                squared += (a[i, axis] - b[j, axis]) ** 2
            out[i, j] = math.sqrt(squared)
