"""A banded CSR matrix times a vector, in f64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels.case import Case, uniform

_BAND = 2000


@kp.kernel
def product(starts, columns, values, x, out):
    row = kp.global_id()
    total = 0.0
    for k in range(starts[row], starts[row + 1]):
        total += values[k] * x[columns[k]]
    out[row] = total


def csr_even(rows: int, length: int) -> Case:
    return _case(np.full(rows, length))


def csr_power_law(rows: int) -> Case:
    """A few rows are very long, as in a graph."""
    lengths = 7 * (1 + np.random.default_rng(0).pareto(1.3, rows))
    return _case(lengths.clip(max=10_000).astype(int))


def _case(lengths: NDArray[Any]) -> Case:
    rows, entries = len(lengths), lengths.sum()
    starts = np.pad(lengths, (1, 0)).cumsum(dtype=np.int32)
    offsets = np.random.default_rng(0).integers(-_BAND, _BAND, entries, np.int32)
    columns = (np.arange(rows, dtype=np.int32).repeat(lengths) + offsets) % rows
    inputs = starts, columns, uniform(entries), uniform(rows)
    return Case(product, rows, inputs, poisoned(rows, dtype=np.float64), "sparse.product", 1e-12)
