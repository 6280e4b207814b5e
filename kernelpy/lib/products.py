"""Matrix products: tiles of the result in general, and one pass over the matrix where the other side is a vector."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import kernel, tile
from kernelpy.lib import tilings
from kernelpy.lib.folding import working_dtype
from kernelpy.lib.matrices import Factor, batch_of, entry, turned, window
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of
from kernelpy.lib.teams import ceil_div
from kernelpy.lib.tilings import MAX_VECTORS, Job, Tiling

_MIN_SPLIT_DEPTH = 256


class _Plan(NamedTuple):
    kernel: kp.Kernel
    grid: tuple[int, int, int]
    parts: int  # of the depth
    share: int  # the depth of each
    has_tensor_cores: bool


def matmul(a: Any, b: Any, *, tf32: bool = False, device: DeviceOption = None) -> Any:
    """`a @ b` as in NumPy, for floats of one dtype. Halves accumulate in f32; `tf32` is as in `tile.dot`."""
    place = Place.of(device, a, b)
    a, b = place.take(a), place.take(b)
    dtype = dtype_of(a)
    if dtype_of(b) is not dtype or not dtype.is_float:
        raise TypeError(f"matmul takes floats of one dtype, but got {dtype} and {dtype_of(b)}; cast them")
    if tf32 and dtype is not kp.f32:
        raise TypeError(f"tf32 is for products of f32, but this is one of {dtype}")
    shape, as_matrices = _shapes(a.shape, b.shape)
    result = place.empty(shape, dtype)
    if 0 not in shape:
        left, right = Factor.of(a[None] if a.ndim == 1 else a), Factor.of(b[:, None] if b.ndim == 1 else b)
        out, (m, n) = result if shape == as_matrices else result.reshape(as_matrices), as_matrices[-2:]
        if n < m and n <= MAX_VECTORS:
            left, right, out = right.T, left.T, turned(out)
        _multiply(place, left, right, out, dtype, a.shape[-1], bool(tf32))
    return place.give(result)


@lru_cache(1024)
def _shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The result's, and what that would be if vectors were matrices."""
    if not (a and b) or a[-1] != b[-min(2, len(b))]:
        raise ValueError(f"matmul cannot multiply the shapes {a} and {b}")
    batch, rows, columns = batch_of("matmul", a, b), a[-2:-1], b[-1:] * (len(b) > 1)
    return (*batch, *rows, *columns), (*batch, *(rows or (1,)), *(columns or (1,)))


def _multiply(place: Place, a: Factor, b: Factor, out: Operand, dtype: kp.DType, depth: int, tf32: bool) -> None:
    plan = _plan(place, out.shape, depth, dtype, a.is_turned, b.is_turned, tf32)
    if plan.has_tensor_cores:
        a, b = a.aligned(place), b.aligned(place)
    totals = out if plan.parts == 1 else kp.empty((plan.parts, *out.shape), working_dtype(dtype), place.device)
    plan.kernel[plan.grid](a.array, b.array, totals, plan.share, device=place.device)
    if plan.parts > 1:
        _add_parts[math.prod(out.shape[:-2]), *out.shape[-2:]](totals, out, device=place.device)


@lru_cache(1024)
def _plan(
    place: Place, shape: tuple[int, ...], k: int, dtype: kp.DType, a_is_turned: bool, b_is_turned: bool, tf32: bool
) -> _Plan:
    batch, (m, n) = math.prod(shape[:-2]), shape[-2:]
    job = Job(place, batch, m, n, k, dtype, tf32 and m > MAX_VECTORS)
    tiling = tilings.best(job, b_is_turned)
    tiles = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)

    # Too few tiles to fill the device share the depth between several threads each.
    parts = max(1, min(job.at_once // (batch * math.prod(tiles)), k // max(_MIN_SPLIT_DEPTH, tiling.depth)))
    share = max(1, ceil_div(ceil_div(k, parts), tiling.depth)) * tiling.depth
    parts = max(1, ceil_div(k, share))
    sums_last = tiling.rows == 1 and not place.is_cpu
    product = _kernel(tiling, a_is_turned, b_is_turned, job.tf32, is_split=parts > 1, sums_last=sums_last)
    return _Plan(product, (parts * batch, *tiles), parts, share, job.has_tensor_cores)


@cache
def _kernel(
    tiling: Tiling, a_is_turned: bool, b_is_turned: bool, tf32: bool, *, is_split: bool, sums_last: bool
) -> kp.Kernel:
    rows, columns, depth = tiling

    def of_matrices(left: Any, right: Any, i: Any, j: Any, start: Any, share: Any) -> Any:
        total = tile.zeros((rows, columns), working_dtype(left.dtype))
        for step in range(0, share, depth):
            rows_of_a = window(left, a_is_turned, (i, start + step), (rows, depth))
            total += tile.dot(rows_of_a, window(right, b_is_turned, (start + step, j), (depth, columns)), tf32)
        return total

    def of_a_vector(left: Any, right: Any, i: Any, j: Any, start: Any, share: Any) -> Any:
        """A GPU's threads keep their own sums to the end, where a product would pass through shared memory."""
        wide, order = working_dtype(left.dtype), -1 if b_is_turned else 1
        total = tile.zeros((depth, columns)[::order], wide)
        line = (1, depth) if b_is_turned else (depth, 1)
        for step in range(0, share, depth):
            vector = window(left, a_is_turned == b_is_turned, (start + step, i)[::order], line)
            total = kp.fma(wide(vector), wide(tile.load(right, (start + step, j)[::order], total.shape)), total)
        return tile.sum(total, axis=1).T if b_is_turned else tile.sum(total, axis=0)

    @kernel
    def matmul(a: Any, b: Any, totals: Any, share: int) -> None:
        """The first axis of the grid counts the parts of the depth, and within each the batch."""
        part, number = divmod(kp.global_id(0), kp.grid_size(0) // len(totals)) if is_split else (0, kp.global_id(0))
        out = totals[part] if is_split else totals
        left, right, out = (entry(x, out.shape[:-2], number) for x in (a, b, out))
        i, j = kp.global_id(1) * rows, kp.global_id(2) * columns
        tile.store(out, (i, j), (of_a_vector if sums_last else of_matrices)(left, right, i, j, part * share, share))

    return matmul


@kernel
def _add_parts(totals: Any, out: Any) -> None:
    batch, number, i, j = out.shape[:-2], kp.global_id(0), kp.global_id(1), kp.global_id(2)
    total = totals.dtype(0)
    for part in totals:
        total += entry(part, batch, number)[i, j]
    entry(out, batch, number)[i, j] = total
