"""A matrix product by tiles, and the choice of their shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.folds import working_dtype
from kernelpy.lib.operands import Place
from kernelpy.lib.products.matrices import fitting, window
from kernelpy.lib.teams import ceil_div

MAX_VECTORS = 4  # with more rows than this, arithmetic matters as well as memory
# So many that one of them deals a product out evenly, whatever the number of cores.
_CPU_SHAPES = [(512, 512), (256, 512), (256, 256), (128, 256), (128, 128), (64, 128), (64, 64), (24, 64), (12, 16)]
_GPU_SHAPES = [(128, 128), (128, 64), (64, 64), (32, 32), (16, 16)]
_GPU_THREADS = 128  # of the grid, to give each processor work
_CPU_SKINNY = 48, 2048, 32  # reading the matrix takes most of the time, and long rows stream
_CPU_TURNED_DEPTH = 128  # each step of a transposed left factor is another row, and fewer of them stay in the cache
_CPU_LEAST_SHARE = 256
_GPU_LEAST_SHARE = 1024
_MOST_UNALIGNED_DEPTH = 2048


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    least_share: int
    a_is_turned: bool
    b_is_turned: bool
    tf32: bool

    workgroup = None

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, self.columns)

    def multiply(self, a: Any, b: Any, start: Any, share: Any, shape: Any, put: Callable[[Any, Any], None]) -> None:
        rows, columns, depth = self.rows, self.columns, self.depth
        i, j = kp.global_id(1) * rows, kp.global_id(2) * columns
        total = tile.zeros((rows, columns), working_dtype(a.dtype))
        for step in range(0, share, depth):
            left = window(a, self.a_is_turned, (i, start + step), (rows, depth))
            total += tile.dot(left, window(b, self.b_is_turned, (start + step, j), (depth, columns)), self.tf32)
        put((i, j), total)


class Job(NamedTuple):
    """A batch of products, each with m rows, n columns and a depth of k."""

    place: Place
    batch: int
    m: int
    n: int
    k: int
    dtype: kp.DType
    tf32: bool

    @property
    def has_tensor_cores(self) -> bool:
        return self.place.is_cuda and (self.dtype.is_half or self.tf32) and self.m > MAX_VECTORS

    @property
    def at_once(self) -> int:
        """The threads of the grid that keep the device busy."""
        return (self.place.target.capabilities.cores or 1) if self.place.is_cpu else _GPU_THREADS

    @property
    def wants_aligned_rows(self) -> bool:
        """One wave of the smallest tiles fetches any rows in less time than the host takes to launch a copy."""
        tiles = self.batch * ceil_div(self.m, 64) * ceil_div(self.n, 64)
        return self.has_tensor_cores and (tiles > self.at_once or self.k > _MOST_UNALIGNED_DEPTH)


def best(job: Job, a_is_turned: bool, b_is_turned: bool) -> Tiling:
    is_skinny = job.m <= _CPU_SKINNY[0] and 2 * job.n >= _CPU_SKINNY[1] and not b_is_turned
    if job.m <= MAX_VECTORS:
        rows, columns, depth = _for_vectors(job, b_is_turned)
    else:
        rows, columns, depth = _CPU_SKINNY if job.place.is_cpu and is_skinny else _for_matrices(job)
        if job.place.is_cpu and a_is_turned:
            depth = min(depth, _CPU_TURNED_DEPTH)
    least_share = max(depth, _CPU_LEAST_SHARE if job.place.is_cpu else _GPU_LEAST_SHARE)
    return Tiling(rows, columns, depth, least_share, a_is_turned, b_is_turned, job.tf32)


def _for_vectors(job: Job, is_turned: bool) -> tuple[int, int, int]:
    """For a CPU: long along the matrix's rows in memory, so that it streams."""
    along = fitting(job.k if is_turned else job.n, (64, 1024, 4096))
    return (job.m, 64, along) if is_turned else (job.m, along, 256 if along == 1024 else 64)


def _for_matrices(job: Job) -> tuple[int, int, int]:
    """The tile that finishes first, counting its padding, the last wave, and the traffic that a small one adds."""
    place, batch, m, n, k, dtype, _ = job
    if place.is_cpu:
        shapes, depth, traffic = _CPU_SHAPES, 256 if k > 64 else 64, 16
    elif job.has_tensor_cores:
        largest = (128, 256) if dtype.is_half else (256, 128)  # for TF32, each warp loads all the columns itself
        shapes, depth, traffic = [largest, (128, 128), (64, 128), (64, 64)], 128 // dtype.itemsize, 64
    else:
        shapes, depth, traffic = _GPU_SHAPES[2 * (dtype is kp.f64) :], 1024 if k > 32 else 32, 16

    def time(shape: tuple[int, int]) -> float:
        waves = ceil_div(batch * ceil_div(m, shape[0]) * ceil_div(n, shape[1]), job.at_once)
        rows, columns = (min(m, shape[0]), min(n, shape[1])) if place.is_cpu else shape
        return waves * (rows * columns + traffic * (rows + columns) + math.prod(shape) / 16)

    return *min(shapes, key=time), depth
