"""Reduces a Hermitian matrix to real tridiagonal form, and a square one to real bidiagonal form, by reflectors.

Each step makes a reflector from a row, and multiplies the rows below by it. That product waits to be subtracted until
the matrix is next read, so a step reads and writes it once. For a bidiagonal form, the steps alternate between two
*sides*, which are the adjoint of the matrix and the matrix itself. Thus both read along rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.linalg.groups import Group, group_for, grouped
from kernelpy.lib.linalg.householder import Reflectors, make_reflector
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import WORKGROUP_THREADS, ceil_div

_CPU_ELEMENTS = 1 << 14  # for each workgroup; fewer do not repay waking a thread
_PRODUCTS = 3  # the last two steps', and this one's


class Tridiagonal(NamedTuple):
    """Real and symmetric. `off_diagonal[:, k]` joins `k` to `k + 1`, and the last is 0."""

    diagonal: kp.Array
    off_diagonal: kp.Array


def reduce(place: Place, a: kp.Array) -> tuple[Tridiagonal, Reflectors]:
    """`a` has the shape `(batch, sides, n, n)`, and is destroyed. The reflectors have a matrix for each side.

    A bidiagonal matrix comes as the tridiagonal one of Golub and Kahan, which has zeros on its diagonal, and the
    singular values and their negatives as eigenvalues.
    """
    (batch, sides, n), device = a.shape[:3], place.device
    vectors, taus = kp.zeros(a.shape, a.dtype, device), kp.zeros((batch, sides, n), a.dtype, device)
    products = kp.zeros((batch, _PRODUCTS, n), a.dtype, device)
    result = Tridiagonal(*(kp.zeros((batch, sides * n), a.dtype.real, device) for _ in range(2)))
    group = group_for(place, n, WORKGROUP_THREADS)
    for step in range(sides * n):
        left = n - 1 - step // sides
        rows = group.subgroup.count if place.capabilities.hides_latency else ceil_div(_CPU_ELEMENTS, left + 1)
        _reflect_row(group, batch, a, vectors, taus, products, *result, step)
        _multiply_rows(group, (batch, ceil_div(left, rows)), a, vectors, taus, products, step, rows)
    return result, Reflectors(place, vectors.reshape(batch * sides, n, n), taus.reshape(batch * sides, n))


class _Step(NamedTuple):
    """In a kernel: one step on one matrix."""

    side: Any
    row: Any
    column: Any  # where the reflector starts
    vector: Any
    product: Any  # of the matrix, the vector and tau

    @staticmethod
    def at(vectors: Any, products: Any, number: Any) -> _Step:
        """A step before the first has a product of zeros."""
        b, sides = kp.global_id(0), vectors.shape[1]
        row, side = divmod(max(number, 0), sides)
        return _Step(
            side,
            row,
            row + 1 - (side + 1 < sides),
            vectors[b, side, row],
            products[b, (number + _PRODUCTS) % _PRODUCTS],
        )


def _updated(x: Any, i: Any, own: _Step, other: _Step) -> Any:
    """Gives the elements of row `i`, after the last step on its own side and that on the other, which may be one."""
    own_weight, other_weight = own.product[i], other.vector[i]
    return lambda j: x[j] - (own_weight * kp.conj(own.vector[j]) + other_weight * kp.conj(other.product[j]))


@grouped
def _reflect_row(
    group: Group, a: Any, vectors: Any, taus: Any, products: Any, diagonal: Any, off_diagonal: Any, number: Any
) -> None:
    b, sides, n = kp.global_id(0), a.shape[1], a.shape[2]
    step, own, other = [_Step.at(vectors, products, number - back) for back in (0, sides, 1)]
    if sides == 1 and number > 0:  # the product then serves both sides of the matrix
        v, product = own.vector, own.product
        half = kp.conj(taus[b, 0, own.row]) * group.sum(step.row, n, lambda j: kp.conj(v[j]) * product[j], a.dtype) / 2
        group.fill(product, step.row, n, lambda j: product[j] - half * v[j])
        kp.barrier()
    x = a[b, step.side, step.row]
    element = _updated(x, step.row, own, other)
    group.fill(x, step.row, n, lambda j: kp.conj(element(j)))
    kp.barrier()
    if sides == 1 and group.thread() == 0:
        diagonal[b, number] = x[number].real
    if step.column < n:
        tau, beta = make_reflector(group, x, step.column, step.vector)
        if group.thread() == 0:
            taus[b, step.side, step.row], off_diagonal[b, number] = tau, beta


@grouped
def _multiply_rows(group: Group, a: Any, vectors: Any, taus: Any, products: Any, number: Any, rows: Any) -> None:
    """A subgroup takes a row at a time."""
    b, sides, n, subgroup = kp.global_id(0), a.shape[1], a.shape[2], group.subgroup
    step, own, other = [_Step.at(vectors, products, number - back) for back in (0, sides, 1)]
    start = step.row + 1 + kp.group_id(1) * rows
    for first in range(start, min(start + rows, n), subgroup.count):
        i = first + subgroup.number()
        x = a[b, step.side, min(i, n - 1)]
        total = _update_and_multiply(subgroup, x, _updated(x, min(i, n - 1), own, other), step, n if i < n else 0)
        if i < n and subgroup.thread() == 0:
            step.product[i] = taus[b, step.side, step.row] * total


def _update_and_multiply(group: Group, x: Any, element: Any, step: _Step, stop: Any) -> Any:
    def add(total: Any, j: Any, loaded: Any) -> Any:
        x[j] = loaded[0]
        return total + loaded[0] * loaded[1]

    return group.total(group.fold(step.column, stop, lambda j: (element(j), step.vector[j]), add, x.dtype(0)))
