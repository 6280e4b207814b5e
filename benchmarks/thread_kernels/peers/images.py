"""Numba's side of the work on images."""

import numpy as np
from numba import float32 as f32
from numba import prange

from benchmarks.numba_kernels import parallel
from benchmarks.thread_kernels.images import BINS, TAPS

_CHUNKS = 64


@parallel
def blur(image, out):
    height, width, _ = image.shape
    for row in prange(height):
        y = np.int64(row)  # the index of a prange may be unsigned
        for x in range(width):
            for channel in range(3):
                total = 0
                for i in range(5):
                    for j in range(5):
                        value = image[min(max(y + i - 2, 0), height - 1), min(max(x + j - 2, 0), width - 1), channel]
                        total += TAPS[i] * TAPS[j] * value
                out[y, x, channel] = (total + 128) >> 8


@parallel
def median(image, out):
    height, width, _ = image.shape
    for row in prange(height):
        y = np.int64(row)
        ordered = np.empty(9, np.uint8)
        for x in range(width):
            for channel in range(3):
                for n in range(9):
                    i, j = min(max(y + n // 3 - 1, 0), height - 1), min(max(x + n % 3 - 1, 0), width - 1)
                    value, slot = image[i, j, channel], n
                    while slot > 0 and ordered[slot - 1] > value:
                        ordered[slot] = ordered[slot - 1]
                        slot -= 1
                    ordered[slot] = value
                out[y, x, channel] = ordered[4]


@parallel
def count(pixels, counts):
    # Numba has no atomics on the CPU, so each chunk has counts of its own.
    n, partial = len(pixels), np.zeros((_CHUNKS, BINS), np.int32)
    for chunk in prange(_CHUNKS):
        for value in pixels[chunk * n // _CHUNKS : (chunk + 1) * n // _CHUNKS]:
            partial[chunk, value] += 1
    counts[:] = 0
    for chunk in range(_CHUNKS):
        for level in range(BINS):
            counts[level] += partial[chunk, level]


@parallel
def resample(image, matrix, out):
    for y in prange(out.shape[0]):
        for x in range(out.shape[1]):
            u = matrix[0, 0] * f32(x) + matrix[0, 1] * f32(y) + matrix[0, 2]
            v = matrix[1, 0] * f32(x) + matrix[1, 1] * f32(y) + matrix[1, 2]
            if 0 <= u < image.shape[1] - 1 and 0 <= v < image.shape[0] - 1:
                left, top = int(u), int(v)
                s, t = u - f32(left), v - f32(top)
                for channel in range(3):
                    upper = (f32(1) - s) * image[top, left, channel] + s * image[top, left + 1, channel]
                    lower = (f32(1) - s) * image[top + 1, left, channel] + s * image[top + 1, left + 1, channel]
                    out[y, x, channel] = (f32(1) - t) * upper + t * lower
            else:
                for channel in range(3):
                    out[y, x, channel] = 0
