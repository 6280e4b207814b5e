"""Linear systems, inverses and determinants."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from kernelpy import lib
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import autocast_f32
from tensor._ops.mapping import cast, conjugated, copy
from tensor.linalg._calls import adjoint, call, identity_like, require_matrices


@autocast_f32
@logged
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The `x` with `x1 @ x == x2`. `x2` is one vector, or matrices whose batch broadcasts with that of `x1`."""
    x: Tensor = call(lib.linalg.solve, x1, x2)
    tape.record(x, (x1, x2), _solve_backward, x1, x, x2.ndim == 1, None)
    return x


@autocast_f32
@logged
def solve_triangular(
    x1: Tensor, x2: Tensor, /, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """As `solve`, by one triangle of `x1`; or without `left`, the `x` with `x @ x1 == x2`."""
    if not left:
        require_matrices("solve_triangular", x1, square=True)
        turned = solve_triangular(x1.mT, x2.mT if x2.ndim > 1 else x2, upper=not upper, unitriangular=unitriangular)
        return turned.mT if x2.ndim > 1 else turned
    x: Tensor = call(lib.linalg.solve_triangular, x1, x2, upper=upper, unitriangular=unitriangular)
    tape.record(x, (x1, x2), _solve_backward, x1, x, x2.ndim == 1, (bool(upper), bool(unitriangular)))
    return x


def _solve_backward(
    grad: Tensor, wanted: Sequence[bool], a: Tensor, x: Tensor, is_vector: bool, triangle: tuple[bool, bool] | None
) -> list[Tensor | None]:
    grad, x = (grad[..., None], x[..., None]) if is_vector else (grad, x)
    if triangle is None:
        of_b = solve(adjoint(a), grad)
    else:
        of_b = solve_triangular(adjoint(a), grad, upper=not triangle[0], unitriangular=triangle[1])
    of_a = -(of_b @ adjoint(x)) if wanted[0] else None
    if of_a is not None and triangle is not None:
        of_a = ops.triu(of_a, k=triangle[1]) if triangle[0] else ops.tril(of_a, k=-triangle[1])
    return [of_a, of_b[..., 0] if is_vector else of_b]


@autocast_f32
@logged
def inv(x: Tensor, /) -> Tensor:
    """The inverse of each matrix."""
    out: Tensor = call(lib.linalg.inv, x)
    return tape.derive(out, (x, _inv_gradient, out))


def _inv_gradient(grad: Tensor, out: Tensor) -> Tensor:
    return -(adjoint(out) @ grad @ adjoint(out))


@autocast_f32
@logged
def det(x: Tensor, /) -> Tensor:
    """The determinant of each matrix."""
    return tape.derive(call(lib.linalg.det, x, can_fail=False), (x, _det_gradient, x))


def _det_gradient(grad: Tensor, x: Tensor) -> Tensor:
    adjugate = tape.derive(call(lib.linalg.adjugate, x, can_fail=False), (x, _adjugate_gradient, x))
    return grad[..., None, None] * adjoint(adjugate)


def _adjugate_gradient(grad: Tensor, x: Tensor) -> Tensor:
    inverse = adjoint(inv(x))
    trace = ops.sum(grad * inverse.mT, axis=(-2, -1), keepdims=True)
    return conjugated(det(x))[..., None, None] * (trace * inverse - inverse @ grad @ inverse)


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@autocast_f32
def slogdet(x: Tensor, /) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its absolute value. A singular matrix gives 0 and `-inf`."""
    return SlogdetResult(*_slogdet(x))


@logged
def _slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    sign, logarithm = call(lib.linalg.slogdet, x, can_fail=False)
    tape.record((sign, logarithm), (x,), _slogdet_backward, x, sign)
    return sign, logarithm


def _slogdet_backward(
    grads: tuple[Tensor | None, Tensor | None], wanted: Sequence[bool], x: Tensor, sign: Tensor
) -> list[Tensor | None]:
    of_sign, of_logarithm = grads
    factor = ops.zeros_like(sign) if of_logarithm is None else cast(of_logarithm, x.dtype)
    if of_sign is not None and x.dtype.is_complex:
        turn = of_sign * conjugated(sign)
        factor = factor + (turn - conjugated(turn)) / 2
    return [factor[..., None, None] * adjoint(inv(x))]


@autocast_f32
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Each matrix multiplied by itself `n` times, by squaring. A negative power is that of the inverse."""
    require_matrices("matrix_power", x, square=True)
    if (n := operator.index(n)) in (0, 1):
        return x.clone() if n else copy(identity_like(x), shape=x.shape)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        result = result @ base if bit == "1" else result
    return result
