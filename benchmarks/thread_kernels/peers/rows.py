"""Numba's side of the recurrences along rows."""

import numpy as np
from numba import prange

from benchmarks.numba_kernels import parallel
from benchmarks.thread_kernels.rows import UNREACHABLE


@parallel
def moving_average(x, window, out):
    for row in prange(x.shape[0]):
        total = 0.0
        for t in range(x.shape[1]):
            total += x[row, t]
            if t >= window:
                total -= x[row, t - window]
            out[row, t] = total / min(t + 1, window)


@parallel
def thomas(below, diagonal, above, rhs, x):
    n = x.shape[1]
    for row in prange(x.shape[0]):
        factors = np.empty(n)
        factors[0], x[row, 0] = above[row, 0] / diagonal[row, 0], rhs[row, 0] / diagonal[row, 0]
        for k in range(1, n):
            scale = 1 / (diagonal[row, k] - below[row, k] * factors[k - 1])
            factors[k] = above[row, k] * scale
            x[row, k] = (rhs[row, k] - below[row, k] * x[row, k - 1]) * scale
        for k in range(n - 2, -1, -1):
            x[row, k] -= factors[k] * x[row, k + 1]


@parallel
def levenshtein(a, b, a_lengths, b_lengths, out):
    for pair in prange(len(out)):
        n = b_lengths[pair]
        costs = np.empty(n + 1, np.int32)
        for j in range(n + 1):
            costs[j] = j
        for i in range(a_lengths[pair]):
            diagonal, costs[0] = costs[0], i + 1
            for j in range(n):
                cost = min(costs[j + 1] + 1, costs[j] + 1, diagonal + (a[pair, i] != b[pair, j]))
                diagonal, costs[j + 1] = costs[j + 1], cost
        out[pair] = costs[n]


@parallel
def warping_cost(a, b, length, out):
    for pair in prange(len(out)):
        costs = np.empty(length + 1)
        costs[0] = 0
        for j in range(length):
            costs[j + 1] = UNREACHABLE
        for i in range(length):
            diagonal, costs[0] = costs[0], UNREACHABLE
            for j in range(length):
                cost = abs(a[pair, i] - b[pair, j]) + min(costs[j + 1], costs[j], diagonal)
                diagonal, costs[j + 1] = costs[j + 1], cost
        out[pair] = costs[length]
