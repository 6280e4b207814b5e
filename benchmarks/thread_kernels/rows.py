"""A thread for each row, with a recurrence along it."""

import numpy as np

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels.case import Case, uniform

UNREACHABLE = 1e30


@kp.kernel
def moving_average(x, window, out):
    row = kp.global_id()
    total = 0.0
    for t in range(x.shape[1]):
        total += x[row, t]
        if t >= window:
            total -= x[row, t - window]
        out[row, t] = total / min(t + 1, window)


def rolling_mean(rows: int, length: int) -> Case:
    out = poisoned(rows, length, dtype=np.float64)
    return Case(moving_average, rows, (uniform(rows, length), 20), out, "rows.moving_average", 1e-12)


@kp.kernel
def thomas(below, diagonal, above, rhs, factors, x):
    row, n = kp.global_id(), x.shape[1]
    factors[row, 0], x[row, 0] = above[row, 0] / diagonal[row, 0], rhs[row, 0] / diagonal[row, 0]
    for k in range(1, n):
        scale = 1 / (diagonal[row, k] - below[row, k] * factors[row, k - 1])
        factors[row, k] = above[row, k] * scale
        x[row, k] = (rhs[row, k] - below[row, k] * x[row, k - 1]) * scale
    for k in range(n - 2, -1, -1):
        x[row, k] -= factors[row, k] * x[row, k + 1]


def tridiagonal(systems: int, n: int) -> Case:
    """A thread cannot allocate, so ours is given an array for its factors. Numba allocates a row at a time."""
    below, diagonal, above, rhs = (uniform(systems, n, seed=seed) for seed in range(4))
    inputs = below, diagonal + 3, above, rhs
    factors, x = (poisoned(systems, n, dtype=np.float64) for _ in range(2))
    return Case(thomas, systems, (*inputs, factors), x, "rows.thomas", 1e-12, peer_inputs=inputs)


@kp.kernel
def levenshtein(a, b, a_lengths, b_lengths, longest: kp.Const, out):
    pair = kp.global_id()
    costs = kp.local(longest + 1, kp.i32)
    n = b_lengths[pair]
    for j in range(n + 1):
        costs[j] = j
    for i in range(a_lengths[pair]):
        diagonal, costs[0] = costs[0], i + 1
        for j in range(n):
            cost = min(costs[j + 1] + 1, costs[j] + 1, diagonal + (a[pair, i] != b[pair, j]))
            diagonal, costs[j + 1] = costs[j + 1], cost
    out[pair] = costs[n]


def edit_distance(pairs: int, longest: int) -> Case:
    """Between strings of four letters and of uneven length."""
    generator = np.random.default_rng(0)
    strings = generator.integers(0, 4, (2, pairs, longest), np.uint8)
    lengths = generator.integers(longest // 3, longest + 1, (2, pairs), np.int32)
    inputs, out = (*strings, *lengths), poisoned(pairs, dtype=np.int32)
    return Case(levenshtein, pairs, (*inputs, longest), out, "rows.levenshtein", peer_inputs=inputs)


@kp.kernel
def warping_cost(a, b, length: kp.Const, out):
    pair = kp.global_id()
    costs = kp.local(length + 1, a.dtype)
    for j in range(length):
        costs[j + 1] = UNREACHABLE
    for i in range(length):
        diagonal, costs[0] = costs[0], UNREACHABLE
        for j in range(length):
            cost = abs(a[pair, i] - b[pair, j]) + min(costs[j + 1], costs[j], diagonal)
            diagonal, costs[j + 1] = costs[j + 1], cost
    out[pair] = costs[length]


def dtw(pairs: int, length: int) -> Case:
    """Dynamic time warping."""
    inputs = uniform(pairs, length), uniform(pairs, length, seed=1), length
    return Case(warping_cost, pairs, inputs, poisoned(pairs, dtype=np.float64), "rows.warping_cost", 1e-12)
