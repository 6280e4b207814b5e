"""Solves triangular systems, by substitution in each block of rows and a product for the rows that remain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.linalg.groups import SUBGROUP, block_size
from kernelpy.lib.linalg.updates import Span, product_for, subtract_product
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.schedules import unsigned

by_columns = kp.kernel(workgroup=(1, SUBGROUP), checked=False)


def solve_in_place(place: Place, t: Operand, x: kp.Array, *, upper: bool, unit: bool) -> None:
    """Replaces `x` by the solution of `t @ solution = x`. It reads only one triangle of `t`."""
    n, columns = x.shape[1], (0, x.shape[2])
    block, product = block_size(place, dtype_of(t), n), product_for(place, n)
    for start in range(0, n, block)[:: -1 if upper else 1]:
        rows = start, min(start + block, n)
        substitute(t, x, rows, 0, block, upper=upper, unit=unit)
        subtract_product(product, x, t, x, (0, start) if upper else (rows[1], n), columns, rows)


def substitute(t: Operand, x: kp.Array, rows: Span, first_column: int, block: int, *, upper: bool, unit: bool) -> None:
    """Solves for these rows of `x` by the diagonal block of `t` that they share."""
    _substitute[len(x), x.shape[2] - first_column](t, x, *rows, first_column, upper, unit, block)


@by_columns
def _substitute(
    t: Any, x: Any, start: int, stop: int, first_column: int, upper: Any, unit: Any, block: kp.Const
) -> None:
    b, j = kp.global_id(0), first_column + kp.global_id(1)

    def row(i: Any) -> Any:
        return unsigned(stop - 1 - i if upper else start + i)

    def finish(i: Any, value: Any, diagonal: Any) -> Any:
        x[b, row(i), unsigned(j)] = solved = value if unit else value / diagonal
        return solved

    forward_substitution(
        stop - start,
        j < x.shape[2],
        lambda i, k: t[b, row(i), row(k)],
        lambda i: x[b, row(i), unsigned(j)],
        finish,
        block,
        x.dtype,
    )


def forward_substitution(
    n: Any,
    has_column: Any,
    coefficient: Callable[[Any, Any], Any],
    given: Callable[[Any], Any],
    finish: Callable[[Any, Any, Any], Any],
    block: int,
    dtype: kp.DType,
) -> None:
    """In a kernel, for each thread's column: `x[i] = finish(i, given(i) - c[i, :i] @ x[:i], c[i, i])`."""
    thread = kp.local_id(1)
    c, x = kp.shared((block, block), dtype), kp.shared((block, SUBGROUP), dtype)
    for i in range(n):
        for first in kp.unroll(range(0, block, SUBGROUP)):
            if first + thread <= i:
                c[i, first + thread] = coefficient(i, first + thread)
        if has_column:
            x[i, thread] = given(i)
    kp.barrier()
    if has_column:
        for i in range(n):
            value = x[i, thread]
            for k in range(i):
                value -= c[i, k] * x[k, thread]
            x[i, thread] = finish(i, value, c[i, i])


def require_regular(t: Operand) -> None:
    _require_regular[t.shape[:2]](t)


@kp.kernel(workgroup=(1, SUBGROUP))
def _require_regular(t: Any) -> None:
    b, i = kp.global_id(0), kp.global_id(1)
    if i < t.shape[1] and t[b, i, i] == 0:
        raise np.linalg.LinAlgError(f"matrix {b} is singular")
