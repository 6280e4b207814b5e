"""The main loop of a tiled matrix product, and the choice of its tile."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.operands import Place
from kernelpy.lib.products.matrices import fitting, load_tile
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import ceil_div

Store = Callable[[Any, Any], None]

MAX_VECTORS = 4  # with more rows than this, arithmetic matters as well as memory
# So many that one of them divides a product evenly, whatever the number of cores.
_CPU_SHAPES = [(512, 512), (256, 512), (256, 256), (128, 256), (128, 128), (64, 128), (64, 64), (24, 64), (12, 16)]
_AMX_SHAPES = [(512, 256), *_CPU_SHAPES[1:7], (32, 64)]  # the largest leaves room for its factors in the cache
_GPU_SHAPES = [(128, 128), (128, 64), (64, 64), (32, 32), (16, 16)]
# By the size of an element. With wide ones each warp loads all the columns itself.
_TENSOR_CORE_SHAPES = {
    2: [(128, 256), (128, 128), (64, 128), (64, 64)],
    4: [(256, 128), (128, 128), (64, 128), (64, 64)],
    8: [(256, 64), (128, 64), (64, 64), (64, 32)],
}
_GPU_TILES = 128  # enough to give each multiprocessor work
_CPU_SKINNY = 48, 1024, 32  # reading the matrix takes most of the time, and long rows stream
_AMX_SKINNY = {False: (48, 1024, 128), True: (48, 128, 1024)}  # by whether the matrix is transposed
_CPU_TRANSPOSED_BLOCK_K = 128  # each k of a transposed A is another row, and fewer of those stay in the cache
_CPU_SHORT_BLOCK_K = 128  # few rows use a packed B only briefly, so it should stay near the core
_CPU_MIN_SPLIT_K = 256
_GPU_MIN_SPLIT_K = 1024
_MAX_UNALIGNED_K = 2048


@dataclass(frozen=True)
class Gemm:
    rows: int
    columns: int
    block_k: int
    min_split_k: int
    transpose_a: bool
    transpose_b: bool
    tf32: bool

    workgroup = None

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, self.columns)

    def multiply(self, a: Any, b: Any, start: Any, split_k: Any, shape: Any, store: Store) -> None:
        rows, columns, block_k = self.rows, self.columns, self.block_k
        i, j = kp.global_id(1) * rows, kp.global_id(2) * columns
        acc = tile.zeros((rows, columns), working_dtype(a.dtype))
        for k in range(0, split_k, block_k):
            left = load_tile(a, self.transpose_a, (i, start + k), (rows, block_k))
            acc += tile.dot(left, load_tile(b, self.transpose_b, (start + k, j), (block_k, columns)), self.tf32)
        store((i, j), acc)


class Problem(NamedTuple):
    """A batch of products, each of an (m, k) matrix and a (k, n) one."""

    place: Place
    batch: int
    m: int
    n: int
    k: int
    dtype: kp.DType
    tf32: bool

    @property
    def has_tensor_cores(self) -> bool:
        return self.has_matrix_unit and self.place.capabilities.tiles_in_registers

    @property
    def has_matrix_unit(self) -> bool:
        is_allowed = self.tf32 or self.dtype is not kp.f32
        return is_allowed and self.dtype in self.place.capabilities.matrix_dtypes and self.m > MAX_VECTORS

    @property
    def parallelism(self) -> int:
        """How many tiles keep the device busy."""
        return _GPU_TILES if self.place.capabilities.hides_latency else self.place.capabilities.cores or 1

    @property
    def wants_aligned_rows(self) -> bool:
        """One wave of the smallest tiles fetches any rows in less time than the host takes to launch a copy."""
        tiles = self.batch * ceil_div(self.m, 64) * ceil_div(self.n, 64)
        return self.has_tensor_cores and (tiles > self.parallelism or self.k > _MAX_UNALIGNED_K)


def best(problem: Problem, transpose_a: bool, transpose_b: bool) -> Gemm:
    in_cache = not problem.place.capabilities.tiles_in_registers
    has_few_rows = problem.m <= _CPU_SKINNY[0] and 2 * problem.n >= _CPU_SKINNY[1]
    is_skinny = has_few_rows and not transpose_b
    if problem.m <= MAX_VECTORS:
        rows, columns, block_k = _for_vectors(problem, transpose_b)
    elif in_cache and problem.has_matrix_unit:
        rows, columns, block_k = _AMX_SKINNY[transpose_b] if has_few_rows else _for_matrices(problem)
    else:
        rows, columns, block_k = _CPU_SKINNY if in_cache and is_skinny else _for_matrices(problem)
        if in_cache and transpose_a:
            block_k = min(block_k, _CPU_TRANSPOSED_BLOCK_K)
    min_split_k = max(block_k, _CPU_MIN_SPLIT_K if in_cache else _GPU_MIN_SPLIT_K)
    return Gemm(rows, columns, block_k, min_split_k, transpose_a, transpose_b, problem.tf32)


def _for_vectors(problem: Problem, is_transposed: bool) -> tuple[int, int, int]:
    """For tiles in a cache: long along the matrix's rows in memory, so that it streams."""
    along = fitting(problem.k if is_transposed else problem.n, (64, 1024, 4096))
    return (problem.m, 64, along) if is_transposed else (problem.m, along, 256 if along == 1024 else 64)


def _for_matrices(problem: Problem) -> tuple[int, int, int]:
    """The tile that finishes first, counting its padding, the last wave, and the traffic that a small one adds."""
    place, batch, m, n, k, dtype, _ = problem
    in_cache = not place.capabilities.tiles_in_registers
    if in_cache and problem.has_matrix_unit:
        shapes, block_k, traffic = _AMX_SHAPES, fitting(k, (64, 256, 512)), 128
    elif in_cache:
        shapes, block_k, traffic = _CPU_SHAPES, 256 if k > 64 else 64, 16
    elif problem.has_tensor_cores:
        shapes, block_k, traffic = _TENSOR_CORE_SHAPES[dtype.itemsize], 128 // dtype.itemsize, 64
    else:
        shapes, block_k, traffic = _GPU_SHAPES[2 * (dtype is kp.f64) :], 1024 if k > 32 else 32, 16

    def time(shape: tuple[int, int]) -> float:
        waves = ceil_div(batch * ceil_div(m, shape[0]) * ceil_div(n, shape[1]), problem.parallelism)
        rows, columns = (min(m, shape[0]), min(n, shape[1])) if in_cache else shape
        return waves * (rows * columns + traffic * (rows + columns) + math.prod(shape) / 16)

    rows, columns = min(shapes, key=time)
    return (
        rows,
        columns,
        min(block_k, _CPU_SHORT_BLOCK_K) if in_cache and rows <= 64 and not problem.has_matrix_unit else block_k,
    )
