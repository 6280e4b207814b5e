"""Chooses the tile of a matrix product."""

from __future__ import annotations

import math
from typing import NamedTuple

import kernelpy as kp
from kernelpy.lib.matrices import fitting
from kernelpy.lib.operands import Place
from kernelpy.lib.teams import ceil_div

MAX_VECTORS = 4  # with more rows than this, arithmetic matters as well as memory
# So many that one of them deals a product out evenly, whatever the number of cores.
_CPU_SHAPES = [(512, 512), (256, 512), (256, 256), (128, 256), (128, 128), (64, 128), (64, 64), (24, 64), (12, 16)]
_GPU_THREADS = 128  # of the grid, to give each processor work


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int


_CPU_SKINNY = Tiling(48, 2048, 32)  # reading the matrix takes most of the time, and long rows stream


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
        return self.place.device.name.startswith("cuda") and (self.dtype.is_half or self.tf32) and self.m > MAX_VECTORS

    @property
    def at_once(self) -> int:
        """The threads of the grid that keep the device busy."""
        return int(self.place.device.info["limits"]["threads"]) if self.place.is_cpu else _GPU_THREADS


def best(job: Job, b_is_turned: bool) -> Tiling:
    if job.m <= MAX_VECTORS:
        return _for_vectors(job, b_is_turned)
    is_skinny = job.m <= _CPU_SKINNY.rows and 2 * job.n >= _CPU_SKINNY.columns and not b_is_turned
    return _CPU_SKINNY if job.place.is_cpu and is_skinny else _for_matrices(job)


def _for_vectors(job: Job, is_turned: bool) -> Tiling:
    """Long along the matrix's rows in memory, so that it streams."""
    along = fitting(job.k if is_turned else job.n, (64, 1024, 4096) if job.place.is_cpu else (64, 256, 1024))
    rows, across = (job.m, 64) if job.place.is_cpu else (1, 8192 // along)
    return Tiling(rows, across, along) if is_turned else Tiling(rows, along, across)


def _for_matrices(job: Job) -> Tiling:
    """The tile that finishes first, counting its padding, the last wave, and the traffic that a small one adds."""
    place, batch, m, n, k, dtype, _ = job
    if place.is_cpu:
        shapes, depth, traffic = _CPU_SHAPES, 256 if k > 64 else 64, 16
    elif job.has_tensor_cores:
        largest = (128, 256) if dtype.is_half else (256, 128)  # for TF32, each warp loads all the columns itself
        shapes, depth, traffic = [largest, (128, 128), (64, 128), (64, 64)], 128 // dtype.itemsize, 64
    else:
        shapes, depth, traffic = [(128, 128), (64, 64), (16, 64)][dtype is kp.f64 :], 256, 32

    def time(shape: tuple[int, int]) -> float:
        waves = ceil_div(batch * ceil_div(m, shape[0]) * ceil_div(n, shape[1]), job.at_once)
        rows, columns = (min(m, shape[0]), min(n, shape[1])) if place.is_cpu else shape
        return waves * (rows * columns + traffic * (rows + columns) + math.prod(shape) / 16)

    return Tiling(*min(shapes, key=time), depth)
