"""Distances between points, which are the rows of an array."""

import math

import numpy as np

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels.case import Case, uniform


@kp.kernel
def nearest_centre(points, centres, labels):
    i = kp.global_id()
    least, label = math.inf, 0
    for centre in range(centres.shape[0]):
        squared = 0.0
        for axis in range(points.shape[1]):
            squared += (points[i, axis] - centres[centre, axis]) ** 2
        if squared < least:
            least, label = squared, centre
    labels[i] = label


def kmeans_assign(n: int, centres: int, dim: int) -> Case:
    inputs = uniform(n, dim, dtype=np.float32), uniform(centres, dim, dtype=np.float32, seed=1)
    return Case(nearest_centre, n, inputs, poisoned(n, dtype=np.int32), "points.nearest_centre")


@kp.kernel
def distances(a, b, out):
    i, j = kp.global_id(0), kp.global_id(1)
    squared = 0.0
    for axis in range(a.shape[1]):
        squared += (a[i, axis] - b[j, axis]) ** 2
    out[i, j] = math.sqrt(squared)


def pairwise(n: int, dim: int) -> Case:
    inputs = uniform(n, dim), uniform(n, dim, seed=1)
    return Case(distances, (n, n), inputs, poisoned(n, n, dtype=np.float64), "points.distances", 1e-12)
