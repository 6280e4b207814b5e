"""Solves triangular systems, by substitution in each block of rows and a product for the rows that remain."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.linalg.groups import SUBGROUP, block_size
from kernelpy.lib.linalg.updates import Span, product_for, subtract_product
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.reducers import Function
from kernelpy.lib.schedules import unsigned

_GPU_THREADS = 512


def solve_in_place(place: Place, t: Operand, x: kp.Array, *, upper: bool, unit: bool) -> None:
    """Replaces `x` by the solution of `t @ solution = x`. It reads only one triangle of `t`."""
    n, columns = x.shape[1], (0, x.shape[2])
    substitution, product = Substitution.of(place, x.dtype, n), product_for(place, n)
    for start in range(0, n, substitution.block)[:: -1 if upper else 1]:
        rows = start, min(start + substitution.block, n)
        substitute(substitution, t, x, rows, 0, upper=upper, unit=unit)
        subtract_product(product, x, t, x, (0, start) if upper else (rows[1], n), columns, rows)


@dataclass(frozen=True)
class Substitution:
    """A workgroup takes one block of rows. Each lane has a column, and the subgroups share out the rows."""

    block: int
    subgroups: int

    @staticmethod
    def of(place: Place, dtype: kp.DType, n: int, lanes: int = SUBGROUP) -> Substitution:
        subgroups = min(_GPU_THREADS, place.capabilities.workgroup_threads) // lanes
        is_shared = place.capabilities.hides_latency and n > SUBGROUP
        return Substitution(block_size(place, dtype, n), subgroups if is_shared else 1)

    def kernel(self, function: Callable[..., None]) -> kp.Kernel:
        return kp.kernel(function, workgroup=(1, self.subgroups, SUBGROUP), checked=False)

    def each_row(self, start: Any, n: Any, visit: Callable[[Any], None]) -> None:
        """In a kernel: this subgroup's share of the block's rows from `start` on."""
        if self.subgroups == 1:
            for i in range(start, n):
                visit(i)
        else:
            for first in kp.unroll(range(0, self.block, self.subgroups)):
                if start + first + kp.local_id(1) < n:
                    visit(start + first + kp.local_id(1))

    def run(self, out: Any, given: Any, row: Function, coefficient: Function, finish: Function) -> None:
        """In a kernel: `out[i] = finish(given[i] - c[i, :i] @ out[:i], c[i, i])`, with rows in the order of `row`."""
        lane, j = kp.local_id(2), unsigned(kp.global_id(2))
        n, has_column = len(out), kp.global_id(2) < out.shape[1]
        c, x = kp.shared((self.block, self.block), out.dtype), kp.shared((self.block, SUBGROUP), out.dtype)

        def load(i: Any) -> None:
            for first in kp.unroll(range(0, self.block, SUBGROUP)):
                if first + lane <= i:
                    c[i, first + lane] = coefficient(row(i), row(first + lane))
            if has_column:
                x[i, lane] = given[row(i), j]

        def step(k: Any) -> None:
            def eliminate(i: Any) -> None:
                x[i, lane] = x[i, lane] - c[i, k] * solved

            solved = finish(x[k, lane], c[k, k])
            self.each_row(k + 1, n, eliminate)
            if kp.local_id(1) == self.subgroups - 1:
                out[row(k), j] = solved

        self.each_row(0, n, load)
        for k in range(n):
            kp.barrier()
            if has_column:
                step(k)


def substitute(
    substitution: Substitution, t: Operand, x: kp.Array, rows: Span, first_column: int, *, upper: bool, unit: bool
) -> None:
    """Solves for these rows of `x` by the diagonal block of `t` that they share."""
    _substitute_kernel(substitution)[len(x), 1, x.shape[2] - first_column](t, x, *rows, first_column, upper, unit)


@cache
def _substitute_kernel(substitution: Substitution) -> kp.Kernel:
    def substitute(t: Any, x: Any, start: int, stop: int, first_column: int, upper: Any, unit: Any) -> None:
        b = kp.global_id(0)
        block, rows = t[b, start:stop, start:stop], x[b, start:stop, first_column:]

        def row(i: Any) -> Any:
            return unsigned(len(block) - 1 - i if upper else i)

        substitution.run(rows, rows, row, lambda i, k: block[i, k], lambda x, diagonal: x if unit else x / diagonal)

    return substitution.kernel(substitute)


def require_regular(t: Operand) -> None:
    _require_regular[t.shape[:2]](t)


@kp.kernel(workgroup=(1, SUBGROUP))
def _require_regular(t: Any) -> None:
    b, i = kp.global_id(0), kp.global_id(1)
    if i < t.shape[1] and t[b, i, i] == 0:
        raise np.linalg.LinAlgError(f"matrix {b} is singular")
