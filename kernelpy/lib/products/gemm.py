"""The main loop of a tiled matrix product, and the choice of its tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.operands import Place
from kernelpy.lib.products.matrices import fitting, load_tile
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import ceil_div

Store = Callable[[Any, Any], None]
Tile = tuple[int, int, int]  # rows, columns and depth

MAX_VECTORS = 4  # with more rows than this, arithmetic matters as well as memory
# So many that one of them divides a product evenly, whatever the number of cores.
_CPU_SHAPES = [(512, 512), (256, 512), (256, 256), (128, 256), (128, 128), (64, 128), (64, 64), (24, 64), (12, 16)]
_AMX_SHAPES = [(512, 256), *_CPU_SHAPES[1:7], (32, 64)]  # the largest leaves room for its factors in the cache
_GPU_SHAPES = [(128, 128), (128, 64), (64, 64), (32, 32), (16, 16)]
# By the size of an element. With wide ones each warp loads all the columns itself.
_TENSOR_CORE_SHAPES = {
    1: [(256, 128), (128, 128), (64, 128), (64, 64)],
    2: [(128, 256), (128, 192), (128, 128), (64, 128), (64, 64), (64, 32), (32, 32), (16, 32)],
    4: [(256, 128), (128, 128), (64, 128), (64, 64)],
    8: [(256, 64), (128, 64), (64, 64), (64, 32)],
}
# Three warpgroups are slower for their size, and have no registers for an epilogue. But their splits may fill the GPU.
_DEEP_SHAPE, _DEEP_COST, _DEEP_K = (192, 192), 1.15, 8192
_SPLIT_COST = 30_000_000  # the launch that adds splits takes as long as so many multiplications on one multiprocessor
_GPU_TILES = 128  # enough to give each multiprocessor work
_CPU_SKINNY = 48, 1024, 32  # reading the matrix takes most of the time, and long rows stream
# Parts of rows may fall in only some sets of a cache, so a thread takes whole ones, and fewer of them.
_CPU_WHOLE_ROWS, _WHOLE_ROWS_MIN_SPLIT_K = (8, 2048, 32), 128
_CPU_DEEP = 16, 64, 1024  # for a transposed matrix, which is read once and in place
_AMX_SKINNY = {False: (48, 1024, 128), True: (48, 128, 1024)}  # by whether the matrix is transposed
# Few rows use a packed B only briefly, so it should stay near the core. And each k of a transposed A is another row.
_CPU_SHORT_BLOCK_K = 128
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
        if self.has_tensor_cores and self.place.capabilities.cores:
            return self.place.capabilities.cores
        return _GPU_TILES if self.place.capabilities.hides_latency else self.place.capabilities.cores or 1

    @property
    def wants_aligned_rows(self) -> bool:
        """One wave of the smallest tiles fetches any rows in less time than the host takes to launch a copy."""
        return self.has_tensor_cores and (self.tiles((64, 64)) > self.parallelism or self.k > _MAX_UNALIGNED_K)

    def tiles(self, shape: tuple[int, int]) -> int:
        return self.batch * ceil_div(self.m, shape[0]) * ceil_div(self.n, shape[1])


def best(problem: Problem, transpose_a: bool, transpose_b: bool) -> Gemm:
    in_cache = not problem.place.capabilities.tiles_in_registers
    if problem.m <= MAX_VECTORS:
        rows, columns, block_k = _for_vectors(problem, transpose_b)
    elif in_cache and problem.has_matrix_unit:
        rows, columns, block_k = _for_amx(problem, transpose_b)
    elif in_cache:
        rows, columns, block_k = _for_cpu(problem, transpose_a, transpose_b)
    else:
        rows, columns, block_k = _for_tensor_cores(problem) if problem.has_tensor_cores else _for_gpu(problem)
    min_split_k = max(block_k, _CPU_MIN_SPLIT_K if in_cache else _GPU_MIN_SPLIT_K)
    if (rows, columns, block_k) == _CPU_WHOLE_ROWS:
        min_split_k = _WHOLE_ROWS_MIN_SPLIT_K
    return Gemm(rows, columns, block_k, min_split_k, transpose_a, transpose_b, problem.tf32)


def _for_vectors(problem: Problem, is_transposed: bool) -> Tile:
    """For tiles in a cache: long along the matrix's rows in memory, so that it streams."""
    along = fitting(problem.k if is_transposed else problem.n, (64, 1024, 4096))
    return (problem.m, 64, along) if is_transposed else (problem.m, along, 256 if along == 1024 else 64)


def _is_skinny(problem: Problem) -> bool:
    return problem.m <= _CPU_SKINNY[0] and problem.n >= _CPU_SKINNY[1]


def _for_amx(problem: Problem, transpose_b: bool) -> Tile:
    if _is_skinny(problem):
        return _AMX_SKINNY[transpose_b]
    return *_fastest(problem, _AMX_SHAPES, traffic=128), fitting(problem.k, (64, 256, 512))


def _for_cpu(problem: Problem, transpose_a: bool, transpose_b: bool) -> Tile:
    if _is_skinny(problem) and not transpose_b:
        return _CPU_WHOLE_ROWS if problem.m <= _CPU_WHOLE_ROWS[0] else _CPU_SKINNY
    if _is_skinny(problem) and not transpose_a:
        if problem.m <= _CPU_DEEP[0] and problem.k >= _CPU_DEEP[2] // 2:
            return fitting(problem.m, (6, 8, _CPU_DEEP[0])), *_CPU_DEEP[1:]
        if problem.m <= 2 * MAX_VECTORS:
            return _for_vectors(problem._replace(m=ceil_div(problem.m, 2)), is_transposed=True)
    rows, columns = _fastest(problem, _CPU_SHAPES, traffic=16)
    return rows, columns, 64 if problem.k <= 64 else _CPU_SHORT_BLOCK_K if transpose_a or rows <= 64 else 256


def _for_gpu(problem: Problem) -> Tile:
    return *_fastest(problem, _GPU_SHAPES[2 * (problem.dtype is kp.f64) :], traffic=16), 1024 if problem.k > 32 else 32


def _fastest(problem: Problem, shapes: Sequence[tuple[int, int]], traffic: int) -> tuple[int, int]:
    """The tile that finishes first, counting its padding, the last wave, and the traffic that a small one adds."""
    in_cache = not problem.place.capabilities.tiles_in_registers

    def time(shape: tuple[int, int]) -> float:
        rows, columns = (min(problem.m, shape[0]), min(problem.n, shape[1])) if in_cache else shape
        waves = ceil_div(problem.tiles(shape), problem.parallelism)
        return waves * (rows * columns + traffic * (rows + columns) + math.prod(shape) / 16)

    return min(shapes, key=time)


def _for_tensor_cores(problem: Problem) -> Tile:
    """As by `_fastest`, but large tiles are so much faster that it may pay to split K among them."""
    k, dtype = problem.k, problem.dtype
    most = problem.place.capabilities.accumulator_bytes // working_dtype(dtype).itemsize

    def time(shape: tuple[int, int]) -> float:
        tiles = problem.tiles(shape)
        splits = max(1, min(problem.parallelism // tiles, k // _GPU_MIN_SPLIT_K))
        each = (math.prod(shape) + 64 * sum(shape)) * k / splits * (_DEEP_COST if shape == _DEEP_SHAPE else 1)
        return ceil_div(tiles, problem.parallelism) * each + _SPLIT_COST * (splits > 1)

    shapes = [shape for shape in _TENSOR_CORE_SHAPES[dtype.itemsize] if math.prod(shape) <= most]
    if dtype.is_half and most >= 128 * 256 and k > _DEEP_K and 2 * problem.tiles(_DEEP_SHAPE) <= problem.parallelism:
        shapes.append(_DEEP_SHAPE)
    rows, columns = min(shapes, key=time)
    is_small = (
        dtype.is_half and columns <= 32 and k > 128
    )  # then the barriers of a shallow iteration would take longer than its product
    return rows, columns, 256 if is_small else min(64, 128 // dtype.itemsize)
