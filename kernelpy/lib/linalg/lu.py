"""LU with partial pivoting, and the solutions and determinants that come from it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.linalg import triangular
from kernelpy.lib.linalg.copies import copy, elementwise, identity, is_inside, position
from kernelpy.lib.linalg.groups import SUBGROUP, Group, group_for, grouped
from kernelpy.lib.linalg.scalars import EPSILON, magnitude, rough_magnitude, scale_of
from kernelpy.lib.linalg.updates import product_for, subtract_product
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.schedules import unsigned


class LU(NamedTuple):
    factors: kp.Array  # U, and below its diagonal L, whose own is ones
    pivots: kp.Array  # the row that each one in turn was swapped with


def factor(place: Place, x: Operand) -> LU:
    a = copy(place, x)
    batch, n = a.shape[:2]
    substitution = triangular.Substitution.of(place, a.dtype, n)
    block, group, product = substitution.block, group_for(place, n), product_for(place, n)
    panel = kp.empty((batch, min(block, n), n), a.dtype, place.device)
    pivots = kp.empty((batch, n), kp.i32, place.device)
    for start in range(0, n, block):
        stop = min(start + block, n)
        _load_panel[batch, stop - start, n - start](a, panel, start, stop)
        _factor_panel(group, batch, panel, pivots, start, stop, _Block(block))
        _store_panel[batch, n - start, stop - start](panel, a, start, stop)
        if n > block:
            _swap_rows[batch, n - (stop - start)](a, pivots, start, stop)
        if stop < n:
            triangular.substitute(substitution, a, a, (start, stop), stop, upper=False, unit=True)
            subtract_product(product, a, a, a, (stop, n), (stop, n), (start, stop))
    return LU(a, pivots)


class _Block(NamedTuple):
    """A constant among the arguments of a grouped kernel."""

    size: kp.Const


@elementwise
def _load_panel(a: Any, panel: Any, start: int, stop: int) -> None:
    """A panel holds some columns as its rows, so that neighbouring threads take neighbouring elements of one."""
    b, c, i = kp.global_id(0), kp.global_id(1), start + kp.global_id(2)
    if start + c < stop and i < a.shape[1]:
        panel[b, c, unsigned(i)] = a[b, unsigned(i), start + c]


@elementwise
def _store_panel(panel: Any, a: Any, start: int, stop: int) -> None:
    b, i, c = kp.global_id(0), start + kp.global_id(1), kp.global_id(2)
    if start + c < stop and i < a.shape[1]:
        a[b, i, unsigned(start + c)] = panel[b, unsigned(c), i]


@grouped
def _factor_panel(group: Group, panels: Any, pivots: Any, start: Any, stop: Any, block: _Block) -> None:
    """In Crout's order, which writes each element of a column once and then only reads it."""
    b, width, n = kp.global_id(0), stop - start, panels.shape[2]
    panel, dtype = panels[b], panels.dtype
    u, pivot_row = kp.shared((block.size, block.size), dtype), kp.shared(block.size, dtype)
    for c in range(width):
        j, largest, found = start + c, kp.i32(-1), kp.i32(n)
        for first in range(start, n, group.threads):
            if j <= (i := first + group.thread()) < n:
                panel[c, unsigned(i)] = value = _eliminated(panel[:, unsigned(i)], u, c, c)
                if rough_magnitude(value) > largest:
                    largest, found = rough_magnitude(value), kp.i32(i)
        pivot = kp.group_min(found if largest == kp.group_max(largest) else kp.i32(n))
        kp.barrier()
        _swap_in_panel(group, panel, pivot_row, width, j, pivot)
        kp.barrier()
        _finish_step(group, panel, u, pivot_row, width, c, j)
        if group.thread() == 0:
            pivots[b, j] = pivot
        kp.barrier()


def _eliminated(row: Any, u: Any, k: Any, steps: Any) -> Any:
    """`row[k] - row[:steps] @ u[:steps, k]`. L and U both come from this, so that equal rows cancel."""
    value = row[k]
    for step in range(steps):
        value -= row[step] * u[step, unsigned(k)]
    return value


def _swap_in_panel(group: Group, panel: Any, pivot_row: Any, width: Any, j: Any, pivot: Any) -> None:
    def swap(k: Any) -> None:
        pivot_row[k] = value = panel[k, pivot]
        panel[k, pivot] = panel[k, j]
        panel[k, j] = value

    group.each(0, width, swap)


def _finish_step(group: Group, panel: Any, u: Any, pivot_row: Any, width: Any, c: Any, j: Any) -> None:
    """Finds row `c` of U, and divides column `c` by its pivot."""

    def eliminate(k: Any) -> None:
        u[c, k] = panel[k, j] = _eliminated(pivot_row, u, k, c)

    def multiplier(i: Any) -> Any:
        """A row that repeats the pivot's must cancel, even where division is not exact."""
        quotient = column[i] / pivot
        return panel.dtype(1) if column[i] == pivot and kp.isfinite(pivot) else quotient

    group.each(c + 1, width, eliminate)
    column, pivot = panel[c], pivot_row[c]
    if pivot != 0:
        group.fill(column, j + 1, len(column), multiplier)


@kp.kernel(workgroup=(1, SUBGROUP), checked=False)
def _swap_rows(a: Any, pivots: Any, start: int, stop: int) -> None:
    """In every column but the panel's own."""
    b, j = kp.global_id(0), kp.global_id(1)
    j = unsigned(j if j < start else j + stop - start)
    if j < unsigned(a.shape[2]):
        for i in range(start, stop):
            other = unsigned(pivots[b, i])
            a[b, i, j], a[b, other, j] = a[b, other, j], a[b, i, j]


@kp.kernel(workgroup=(1, SUBGROUP), checked=False)
def _find_destinations(pivots: Any, out: Any) -> None:
    """Each thread follows one row through all the swaps."""
    b, i = kp.global_id(0), kp.global_id(1)
    if i < out.shape[1]:
        row = kp.i32(i)
        for j, pivot in enumerate(pivots[b]):
            row = pivot if row == j else kp.i32(j) if row == pivot else row
        out[b, i] = row


@elementwise
def _move_rows(x: Any, destinations: Any, out: Any) -> None:
    b, i, j = position()
    if is_inside(x, i, j):
        out[b, unsigned(destinations[b, i]), j] = x[b, i, j]


def solve_in_place(place: Place, lu: LU, x: kp.Array) -> None:
    destinations = kp.empty(lu.pivots.shape, kp.i32, place.device)
    _find_destinations[destinations.shape](lu.pivots, destinations)
    _move_rows[x.shape](copy(place, x), destinations, x)
    triangular.solve_in_place(place, lu.factors, x, upper=False, unit=True)
    triangular.solve_in_place(place, lu.factors, x, upper=True, unit=False)


class Determinant(NamedTuple):
    value: kp.Array
    sign: kp.Array
    logarithm: kp.Array  # of its absolute value


def determinant(place: Place, lu: LU) -> Determinant:
    batch, dtype = len(lu.factors), lu.factors.dtype
    result = Determinant(*(kp.empty(batch, each, place.device) for each in (dtype, dtype, dtype.real)))
    _determinant[batch](*lu, *result)
    return result


@kp.kernel(workgroup=SUBGROUP, checked=False)
def _determinant(factors: Any, pivots: Any, values: Any, signs: Any, logarithms: Any) -> None:
    """The product keeps its exponent apart, so that it overflows or underflows only if the result does."""
    b, dtype = kp.global_id(), logarithms.dtype
    if b >= len(factors):
        return
    product, exponent = factors.dtype(1), dtype(0)
    for i in range(factors.shape[1]):
        pivot, of_pivot = _split(factors[b, i, i])
        product, of_product = _split(product * (pivot if pivots[b, i] == i else -pivot))
        exponent += of_pivot + of_product
    size, half = abs(product), kp.floor(exponent / 2)
    value = _times_power(product, half, exponent - half) if kp.isfinite(size) else product
    values[b] = factors.dtype(0) if size == 0 else value
    signs[b] = factors.dtype(0) if size == 0 else kp.sign(product) if factors.dtype.is_float else product / size
    logarithms[b] = kp.log(size) + exponent * math.log(2)


def _split(x: Any) -> tuple[Any, Any]:
    """A number near 1, and the exponent of two that makes it `x`."""
    scale = scale_of(magnitude(x))
    return x * (1 / scale), kp.rint(kp.log2(scale))


def _times_power(x: Any, first: Any, second: Any) -> Any:
    return x * scale_of(1.5 * kp.exp2(first)) * scale_of(1.5 * kp.exp2(second))


def inverse(place: Place, lu: LU) -> kp.Array:
    batch, n = lu.pivots.shape
    out = identity(place, batch, (n, n), lu.factors.dtype)
    solve_in_place(place, lu, out)
    return out


def adjugate(place: Place, lu: LU) -> kp.Array:
    """A pivot of 0 first becomes far smaller than any other, which changes the result only by rounding."""
    _replace_zero_pivots[len(lu.factors)](lu.factors)
    out = inverse(place, lu)
    _multiply_each[out.shape](out, determinant(place, lu).value)
    return out


@elementwise
def _multiply_each(x: Any, factors: Any) -> None:
    b, i, j = position()
    if is_inside(x, i, j):
        x[b, i, j] = x[b, i, j] * factors[b]


@kp.kernel(workgroup=SUBGROUP, checked=False)
def _replace_zero_pivots(factors: Any) -> None:
    b, n, dtype = kp.global_id(), factors.shape[1], factors.dtype.real
    if b >= len(factors):
        return
    least = dtype(math.inf)
    for i in range(n):
        if factors[b, i, i] != 0:
            least = min(least, magnitude(factors[b, i, i]))
    if kp.isinf(least):  # with no pivot at all, L is the identity
        least = dtype(0)
        for i in range(n):
            for j in range(i, n):
                least = max(least, magnitude(factors[b, i, j]))
    for i in range(n):
        if factors[b, i, i] == 0:
            factors[b, i, i] = scale_of(least * EPSILON[dtype])
