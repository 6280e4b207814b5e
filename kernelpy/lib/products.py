"""Matrix products: tiles of the result in general, and one pass over the matrix where the other side is a vector."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy import Const, kernel, tile
from kernelpy.lib.matrices import Factor, count, entry, turned, window
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of

_MAX_VECTORS = 4  # more rows than this are worth a tile
_GPU_THREADS = 128  # of the grid, to give each processor work
_MIN_SPLIT_DEPTH = 256


class _Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int


def matmul(a: Any, b: Any, *, tf32: bool = False, device: DeviceOption = None) -> Any:
    """`a @ b` as in NumPy, for floats of one dtype. Halves accumulate in f32; `tf32` is as in `tile.dot`."""
    place = Place.of(device, a, b)
    a, b = place.take(a), place.take(b)
    dtype = dtype_of(a)
    if dtype_of(b) is not dtype or not dtype.is_float:
        raise TypeError(f"matmul takes floats of one dtype, but got {dtype} and {dtype_of(b)}; cast them")
    if tf32 and dtype is not kp.f32:
        raise TypeError(f"tf32 is for products of f32, but this is one of {dtype}")
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"matmul cannot multiply the shapes {a.shape} and {b.shape}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if max(a.ndim, b.ndim) > 2 else ()
    result = place.empty((*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1)), dtype)
    if result.size:
        out = result if min(a.ndim, b.ndim) > 1 else result.reshape(*batch, left.shape[-2], right.shape[-1])
        _multiply(place, Factor.of(left), Factor.of(right), out, bool(tf32))
    return place.give(result)


def _multiply(place: Place, a: Factor, b: Factor, out: Operand, tf32: bool) -> None:
    (*batch, m, n), k, dtype = out.shape, a.shape[1], dtype_of(out)
    if n <= _MAX_VECTORS < m or n < m <= _MAX_VECTORS:
        return _multiply(place, b.T, a.T, turned(out), tf32)
    if m <= _MAX_VECTORS:
        tiling = _vector_tiling(place, n, k, b.is_turned)
    else:
        has_tensor_cores = place.device.name.startswith("cuda") and (dtype.is_half or tf32)
        tiling = _tiling(place, math.prod(batch), m, n, k, dtype, has_tensor_cores)
        if has_tensor_cores:
            a, b = a.aligned(place), b.aligned(place)
    grid = math.prod(batch), count(m, tiling.rows), count(n, tiling.columns)

    # Too few tiles to fill the device share the depth between several threads each.
    parts = max(1, min(_wanted_threads(place) // math.prod(grid), k // max(_MIN_SPLIT_DEPTH, tiling.depth)))
    share = max(1, count(count(k, parts), tiling.depth)) * tiling.depth
    parts = max(1, count(k, share))
    totals = out[None] if parts == 1 else kp.empty((parts, *out.shape), _accumulator(dtype), place.device)
    plan = a.is_turned, b.is_turned, *tiling, tf32
    _tile_of_product[parts * grid[0], grid[1], grid[2]](a.array, b.array, totals, share, plan, device=place.device)
    if parts > 1:
        _add_parts[grid[0], m, n](totals, out, device=place.device)


def _wanted_threads(place: Place) -> int:
    return int(place.device.info["limits"]["threads"]) if place.is_cpu else _GPU_THREADS


def _vector_tiling(place: Place, n: int, k: int, is_turned: bool) -> _Tiling:
    """Long along the matrix's rows in memory, so that it streams."""
    along = next((size for size in (64, 256) if size >= (k if is_turned else n)), 1024)
    across = 8 if place.is_cpu else 8192 // along
    return _Tiling(1, across, along) if is_turned else _Tiling(1, along, across)


@lru_cache(maxsize=1024)
def _tiling(place: Place, batch: int, m: int, n: int, k: int, dtype: kp.DType, has_tensor_cores: bool) -> _Tiling:
    """The tile that finishes first, counting its padding, the last wave, and the traffic that a small one adds."""
    if place.is_cpu:
        shapes, depth, traffic = [(384, 512), (192, 256), (96, 128), (24, 64)], 256 if k > 64 else 64, 24
    elif has_tensor_cores:
        largest = (128, 256) if dtype.is_half else (256, 128)  # for TF32, each warp loads all the columns itself
        shapes, depth, traffic = [largest, (128, 128), (64, 128), (64, 64)], 128 // dtype.itemsize, 64
    else:
        shapes, depth, traffic = [(128, 128), (64, 64), (16, 64)][dtype is kp.f64 :], 256, 32
    at_once = _wanted_threads(place)

    def time(shape: tuple[int, int]) -> float:
        waves = count(batch * count(m, shape[0]) * count(n, shape[1]), at_once)
        rows, columns = (min(m, shape[0]), min(n, shape[1])) if place.is_cpu else shape
        return waves * (rows * columns + traffic * (rows + columns) + math.prod(shape) / 16)

    return _Tiling(*min(shapes, key=time), depth)


@kernel
def _tile_of_product(a: Any, b: Any, totals: Any, share: int, plan: Const) -> None:
    """The first axis of the grid counts the parts of the depth, and within each the batch."""
    a_is_turned, b_is_turned, rows, columns, depth, tf32 = plan
    part, number = divmod(kp.global_id(0), kp.grid_size(0) // len(totals))
    batch, wide = totals.shape[1:-2], _accumulator(a.dtype)
    left, right = entry(a, batch, number), entry(b, batch, number)
    i, j, start = kp.global_id(1) * rows, kp.global_id(2) * columns, part * share
    total = tile.zeros((rows, columns) if rows > 1 else (columns, depth) if b_is_turned else (depth, columns), wide)
    for step in range(0, share, depth):
        at = start + step
        if rows > 1:
            rows_of_a = window(left, a_is_turned, (i, at), (rows, depth))
            total += tile.dot(rows_of_a, window(right, b_is_turned, (at, j), (depth, columns)), tf32)
        elif b_is_turned:
            vector = window(left, a_is_turned, (i, at), (1, depth))
            total = kp.fma(wide(vector), wide(tile.load(right, (j, at), (columns, depth))), total)
        else:
            vector = window(left, not a_is_turned, (at, i), (depth, 1))
            total = kp.fma(wide(vector), wide(tile.load(right, (at, j), (depth, columns))), total)
    if rows == 1:
        total = tile.sum(total, axis=1).T if b_is_turned else tile.sum(total, axis=0)
    tile.store(entry(totals[part], batch, number), (i, j), total)


@kernel
def _add_parts(totals: Any, out: Any) -> None:
    batch, number, i, j = out.shape[:-2], kp.global_id(0), kp.global_id(1), kp.global_id(2)
    total = totals.dtype(0)
    for part in totals:
        total += entry(part, batch, number)[i, j]
    entry(out, batch, number)[i, j] = total


def _accumulator(dtype: kp.DType) -> kp.DType:
    return kp.f64 if dtype is kp.f64 else kp.f32
