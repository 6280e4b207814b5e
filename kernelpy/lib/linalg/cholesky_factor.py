"""Cholesky's factorisation, a block of rows at a time."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.linalg.groups import SUBGROUP, block_size
from kernelpy.lib.linalg.updates import Product, product_for
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import ceil_div, unsigned


def factor(place: Place, a: kp.Array) -> kp.Array:
    """The upper triangular `u` with `a == u.mH @ u`. It reads the upper triangle of `a`, and destroys it."""
    batch, n = a.shape[:2]
    u, block, product = kp.zeros(a.shape, a.dtype, place.device), block_size(place, a.dtype, n), product_for(place, n)
    threads = block * (2 if block <= SUBGROUP else 4)
    factor_rows, update = _factor_kernel(block, threads), _update_kernel(product)
    for start in range(0, n, block):
        stop = min(start + block, n)
        workgroups = max(1, ceil_div(n - stop, threads - block))
        factor_rows[batch, workgroups * threads](a, u, start, stop)
        if stop < n:
            update[product.grid(batch, n - stop, n - stop)](a, u, start, stop)
    _require_positive[batch, n](u)
    return u


@cache
def _factor_kernel(block: int, threads: int) -> kp.Kernel:
    def factor_rows(a: Any, u: Any, start: int, stop: int) -> None:
        _factor_rows(a, u, start, stop, block)

    return kp.kernel(factor_rows, workgroup=(1, threads), checked=False)


def _factor_rows(a: Any, u: Any, start: Any, stop: Any, block: int) -> None:
    """A thread has a column. Every workgroup also factors the diagonal block, which costs less than a launch."""
    b, thread, threads = kp.global_id(0), kp.local_id(1), kp.group_size(1)
    is_diagonal = thread < block
    j = start + thread + (0 if is_diagonal else kp.group_id(1) * (threads - block))
    has_column = j < a.shape[2]
    rows, pivots = kp.shared((block, threads), a.dtype), kp.shared(block, a.dtype.real)
    if has_column:
        for i in range(stop - start):
            rows[i, thread] = a[b, start + i, unsigned(j)]
    for i in range(stop - start):
        value, takes_part = a.dtype(0), has_column and thread >= i
        if takes_part:
            value = rows[i, thread]
            for k in range(i):
                value -= kp.conj(rows[k, i]) * rows[k, thread]
        if thread == i:
            pivots[i] = kp.sqrt(value.real) if value.real > 0 else math.nan
        kp.barrier()
        if takes_part:
            rows[i, thread] = value = a.dtype(pivots[i]) if thread == i else value / pivots[i]
            if kp.group_id(1) == 0 or not is_diagonal:
                u[b, start + i, unsigned(j)] = value
        kp.barrier()


@cache
def _update_kernel(product: Product) -> kp.Kernel:
    def update_triangle(a: Any, u: Any, start: int, stop: int) -> None:
        b, (i, j) = kp.global_id(0), product.origin()
        if j + product.columns > i:
            rows = u[b, start:stop, stop:]
            product.multiply(a[b, stop:, stop:], rows, rows, True, True, False)

    return product.kernel(update_triangle)


@kp.kernel(workgroup=(1, SUBGROUP))
def _require_positive(u: Any) -> None:
    b, i = kp.global_id(0), kp.global_id(1)
    if i < u.shape[1] and kp.isnan(u[b, i, i].real):
        raise np.linalg.LinAlgError(f"matrix {b} is not positive definite")
