"""Jacobi's method: rotates pairs of columns until a symmetric matrix is diagonal, or the columns are orthogonal.

The pairs meet as the players of a round-robin tournament do. Each round pairs the same places, and then moves the
columns on by one, so the code for one round serves them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kernelpy.lang.intrinsics.maths import abs, copysign, fma, max, sqrt, where
from kernelpy.lang.intrinsics.matrices.arithmetic import Row, Rows, dot, dtype_of, epsilon
from kernelpy.lang.tracer import current, intrinsic, is_tracing

# The size to which a matrix is scaled first. Fourth powers of its entries fit an f32, down to those that matter.
SIZE = 2.0**24
_MOST_CYCLES = 40  # through all pairs. Convergence is quadratic, and a 16x16 matrix of f64 needs about 10.
_MOST_UNROLLED = 3  # rounds

State = tuple[Rows, Rows]  # the matrix, and the columns of the product of the rotations so far
Round = Callable[[State], tuple[State, Any]]  # also says whether any of its rotations was large


class _Rotation:
    """Makes the matrix `[[a, b], [b, d]]` diagonal, unless `b` is negligible beside `a` and `d`, or below `floor`."""

    def __init__(self, a: Any, b: Any, d: Any, size: int, floor: float) -> None:
        eps, square, diagonal = epsilon(a), b * b, abs(a * d)
        is_needed = square > max(diagonal * (size * eps * eps), floor * floor)
        gap = (d - a) * 0.5
        self.tangent = where(is_needed, b / (gap + copysign(sqrt(fma(gap, gap, square)), gap)), 0)
        secant = sqrt(fma(self.tangent, self.tangent, 1))
        self.sine, self.half_tangent = self.tangent / secant, self.tangent / (1 + secant)
        # After a cycle without a large rotation, what is left is of the second order, and so negligible.
        self.is_large = is_needed & ((square > diagonal * (eps / size)) | (abs(self.tangent) > (eps / size) ** 0.5))

    def of(self, x: Any, y: Any) -> tuple[Any, Any]:
        """As corrections to `x` and `y`. A cosine near 1 would be rounded up so often that the vectors would grow."""
        return fma(-self.sine, fma(self.half_tangent, x, y), x), fma(self.sine, fma(-self.half_tangent, y, x), y)

    def turn(self, columns: list[Row], p: int, q: int) -> None:
        columns[p], columns[q] = zip(*map(self.of, columns[p], columns[q]), strict=True)


def _circle(size: int) -> int:
    """How many columns move, which is also the number of rounds. Of an even number, the last stays in place."""
    return size - 1 + size % 2


def _pairs(size: int) -> list[tuple[int, int]]:
    circle = _circle(size)
    return [(at, circle - 1 - at) for at in range(circle // 2)] + [(circle // 2, circle)] * (circle < size)


def _moved(items: Row) -> tuple[Any, ...]:
    circle = _circle(len(items))
    return *items[1:circle], items[0], *items[circle:]


@intrinsic
def _one_sided_round(state: State) -> tuple[State, Any]:
    columns, vectors, is_large = list(state[0]), list(state[1]), False
    for p, q in _pairs(len(columns)):
        x, y = columns[p], columns[q]
        rotation = _Rotation(dot(x, x), dot(x, y), dot(y, y), len(x), (epsilon(x[0]) ** 2 * SIZE) ** 2)
        rotation.turn(columns, p, q)
        rotation.turn(vectors, p, q)
        is_large |= rotation.is_large
    return (_moved(columns), _moved(vectors)), is_large


@intrinsic
def _two_sided_round(state: State) -> tuple[State, Any]:
    lower, vectors, is_large = state[0], list(state[1]), False
    size = len(lower)
    a = [[lower[i][j] if j <= i else lower[j][i] for j in range(size)] for i in range(size)]
    for p, q in _pairs(size):
        rotation = _Rotation(a[p][p], a[p][q], a[q][q], size, epsilon(a[p][p]) ** 2 * SIZE)
        rotation.turn(vectors, p, q)
        for k in (k for k in range(size) if k not in (p, q)):
            a[k][p], a[k][q] = a[p][k], a[q][k] = rotation.of(a[k][p], a[k][q])
        a[p][p], a[q][q] = fma(-rotation.tangent, a[p][q], a[p][p]), fma(rotation.tangent, a[p][q], a[q][q])
        a[p][q] = a[q][p] = dtype_of(a[p][p])(0)
        is_large |= rotation.is_large
    return (tuple(_moved(row)[: at + 1] for at, row in enumerate(_moved(a))), _moved(vectors)), is_large


def _converged(one_round: Round, rounds: Any, state: State) -> tuple[State, Any]:
    """This is kernel code, since its loops run at run time."""
    is_large, cycles = True, 0
    while is_large and cycles < _MOST_CYCLES:
        is_large = False
        for _ in rounds:
            state, was_large = one_round(state)
            is_large |= was_large
        cycles += 1
    return state, not is_large


def _iterate(one_round: Round, rows: Rows) -> tuple[Rows, Rows, Any]:
    size, dtype = len(rows), dtype_of(rows[0][0])
    state: State = tuple(map(tuple, rows)), tuple(tuple(dtype(i == j) for i in range(size)) for j in range(size))
    rounds = range(_circle(size))
    run = functools.partial(_converged, one_round, tuple(rounds) if len(rounds) <= _MOST_UNROLLED else rounds, state)
    state, has_converged = current().call(run, [], {}) if is_tracing() else run()
    return *state, has_converged


def orthogonalised(columns: Rows) -> tuple[Rows, Rows, Any]:
    """The columns of `a @ v`, which are orthogonal; those of `v`; and whether the iteration converged."""
    return _iterate(_one_sided_round, columns)


def diagonalised(lower: Rows) -> tuple[Row, Rows, Any]:
    """From the lower triangle of a symmetric matrix: its eigenvalues, its eigenvectors, and whether they converged."""
    lower, vectors, has_converged = _iterate(_two_sided_round, lower)
    return [row[-1] for row in lower], vectors, has_converged
