"""Kernels that are written with whole rows, generators and swapped arrays. Numba's side is plain loops."""

import dataclasses

import numpy as np

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels import points, sparse
from benchmarks.thread_kernels.case import Case, uniform


@kp.kernel
def distances(a, b, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = np.linalg.norm(a[i] - b[j])


def pairwise(n: int, dim: int) -> Case:
    return dataclasses.replace(points.pairwise(n, dim), kernel=distances)


@kp.kernel
def nearest_centre(points, centres, labels):
    i = kp.global_id()
    labels[i] = min(range(len(centres)), key=lambda centre: ((points[i] - centres[centre]) ** 2).sum())


def kmeans_assign(n: int, centres: int, dim: int) -> Case:
    return dataclasses.replace(points.kmeans_assign(n, centres, dim), kernel=nearest_centre)


@kp.kernel
def standardised(x, out):
    i = kp.global_id()
    out[i] = (x[i] - x[i].mean()) / x[i].std()


def standardise(n: int, length: int) -> Case:
    x = uniform(n, length, dtype=np.float32)
    return Case(standardised, n, (x,), poisoned(n, length), "whole_rows.standardised", 1e-4)


@kp.kernel
def diffused(x, steps, out):
    i = kp.global_id()
    old, new = x[i].copy(), x[i].copy()
    for _ in range(steps):
        new[1:-1] = 0.5 * old[1:-1] + 0.25 * (old[:-2] + old[2:])
        old, new = new, old
    out[i] = old


def diffusion(n: int, length: int, steps: int) -> Case:
    x = uniform(n, length, dtype=np.float32)
    return Case(diffused, n, (x, steps), poisoned(n, length), "whole_rows.diffused", 1e-5)


@kp.kernel
def sparse_product(starts, columns, values, x, out):
    i = kp.global_id()
    out[i] = sum(values[k] * x[columns[k]] for k in range(starts[i], starts[i + 1]))


def csr(n: int, per_row: int) -> Case:
    return dataclasses.replace(sparse.csr_even(n, per_row), kernel=sparse_product)
