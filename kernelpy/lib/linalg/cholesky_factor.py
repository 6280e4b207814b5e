"""Cholesky's factorisation, a block of rows at a time."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.linalg.groups import SUBGROUP
from kernelpy.lib.linalg.triangular import Substitution
from kernelpy.lib.linalg.updates import Product, product_for
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import ceil_div, unsigned


def factor(place: Place, a: kp.Array) -> kp.Array:
    """The upper triangular `u` with `a == u.mH @ u`. It reads the upper triangle of `a`, and destroys it."""
    batch, n = a.shape[:2]
    u = kp.zeros(a.shape, a.dtype, place.device)
    rows, product = Substitution.of(place, a.dtype, n, 2 * SUBGROUP), product_for(place, n)
    lanes = rows.block * (2 if rows.block <= SUBGROUP else 4)
    factor_rows, update = _factor_kernel(rows, lanes), _update_kernel(product)
    for start in range(0, n, rows.block):
        stop = min(start + rows.block, n)
        factor_rows[batch, 1, max(1, ceil_div(n - stop, lanes - rows.block)) * lanes](a, u, start, stop)
        if stop < n:
            update[product.grid(batch, n - stop, n - stop)](a, u, start, stop)
    _require_positive[batch, n](u)
    return u


@cache
def _factor_kernel(substitution: Substitution, lanes: int) -> kp.Kernel:
    block = substitution.block

    def factor_rows(a: Any, u: Any, start: int, stop: int) -> None:
        """A lane has a column. Every workgroup also factors the diagonal block, which costs less than a launch."""
        b, lane, n = kp.global_id(0), kp.local_id(2), stop - start
        j = start + lane + (0 if lane < block else kp.group_id(2) * (lanes - block))
        has_column, rows = j < a.shape[2], kp.shared((block, lanes), a.dtype)

        def load(i: Any) -> None:
            rows[i, lane] = a[b, start + i, unsigned(j)]

        def step(k: Any) -> None:
            """The square roots wait until the end, where they hold up no other row."""

            def eliminate(i: Any) -> None:
                rows[i, lane] = rows[i, lane] - kp.conj(rows[k, i]) * multiplier

            multiplier = rows[k, lane] / rows[k, k].real
            substitution.each_row(k + 1, n, eliminate)

        def store(i: Any) -> None:
            root = kp.sqrt(rows[i, i].real) if rows[i, i].real > 0 else math.nan
            if lane >= i:
                u[b, start + i, unsigned(j)] = a.dtype(root) if lane == i else rows[i, lane] / root

        if has_column:
            substitution.each_row(0, n, load)
        for k in range(n):
            kp.barrier()
            if has_column and lane > k:
                step(k)
        if has_column and (kp.group_id(2) == 0 or lane >= block):
            substitution.each_row(0, n, store)

    return kp.kernel(factor_rows, workgroup=(1, substitution.subgroups, lanes), checked=False)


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
