"""Cholesky's, QR, eigenvalues and singular values. A gradient that no result got comes as None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kernelpy import lib
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import autocast_f32
from tensor._ops.mapping import conjugated
from tensor.linalg._calls import adjoint, call, on_diagonal, quotient
from tensor.linalg._solving import solve_triangular

Gradients = tuple[Tensor | None, ...]


@autocast_f32
@logged
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower triangular factor of each positive definite matrix, or the upper. It reads only that triangle."""
    out: Tensor = call(lib.linalg.cholesky, x, upper=upper)
    return tape.derive(out, (x, _cholesky_gradient, out, bool(upper)))


def _cholesky_gradient(grad: Tensor, out: Tensor, upper: bool) -> Tensor:
    grad, u = (grad, out) if upper else (adjoint(grad), adjoint(out))
    middle = _hermitian(grad @ adjoint(u)) / 2
    return solve_triangular(adjoint(u), solve_triangular(u, middle, upper=True), upper=False, left=False)


def _hermitian(x: Tensor) -> Tensor:
    """The Hermitian matrices that have these upper triangles."""
    above = ops.triu(x, k=1)
    return on_diagonal(x, (x + conjugated(x)) / 2, above + adjoint(above))


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


@autocast_f32
def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Orthonormal columns and an upper triangle, whose product is `x`. With the mode "complete", Q is square."""
    return QRResult(*_qr(x, mode))


@logged
def _qr(x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q, r = call(lib.linalg.qr, x, mode=mode, can_fail=False)
    tape.record((q, r), (x,), _qr_backward, q, r)
    return q, r


def _qr_backward(grads: Gradients, wanted: Sequence[bool], q: Tensor, r: Tensor) -> list[Tensor]:
    k, (of_q, of_r) = min(r.shape[-2:]), _or_zeros(grads, (q, r))
    (q, of_q), r, of_r = _first_columns(q, of_q, k), r[..., :k, :], of_r[..., :k, :]
    if k == r.shape[-1]:
        return [_square_qr_gradient(of_q, of_r, q, r)]
    # Q comes from the first k columns alone, and the rest of R is Q's adjoint times the others.
    of_rest, rest = of_r[..., k:], q @ r[..., k:]
    first = _square_qr_gradient(of_q + rest @ adjoint(of_rest), of_r[..., :k], q, r[..., :k])
    return [ops.concat([first, q @ of_rest], axis=-1)]


def _square_qr_gradient(of_q: Tensor, of_r: Tensor, q: Tensor, r: Tensor) -> Tensor:
    middle = _hermitian(of_r @ adjoint(r) - adjoint(q) @ of_q)
    return solve_triangular(adjoint(r), of_q + q @ middle, upper=False, left=False)


def _or_zeros(grads: Gradients, results: tuple[Tensor, ...]) -> list[Tensor]:
    return [ops.zeros_like(x) if grad is None else grad for grad, x in zip(grads, results, strict=True)]


def _first_columns(q: Tensor, grad: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """With their gradient. The other columns count as turning no more than they must to stay orthogonal."""
    if k == q.shape[-1]:
        return q, grad
    first = q[..., :k]
    return first, grad[..., :k] - q[..., k:] @ (adjoint(grad[..., k:]) @ first)


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


@autocast_f32
def eigh(x: Tensor, /) -> EighResult:
    """The ascending eigenvalues of Hermitian matrices, and eigenvectors as columns. It reads the lower triangle."""
    return EighResult(*_eigh(x))


@autocast_f32
@logged
def eigvalsh(x: Tensor, /) -> Tensor:
    """The eigenvalues of `eigh`."""
    return _eigh(x)[0] if tape.is_tracked(x) else call(lib.linalg.eigvalsh, x)


@logged
def _eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = call(lib.linalg.eigh, x)
    tape.record((values, vectors), (x,), _eigh_backward, values, vectors)
    return values, vectors


def _eigh_backward(grads: Gradients, wanted: Sequence[bool], values: Tensor, v: Tensor) -> list[Tensor]:
    of_values, of_v = _or_zeros(grads, (values, v))
    if grads[1] is None:
        return [v * of_values[..., None, :] @ adjoint(v)]
    gaps = on_diagonal(v, 1, values[..., None, :] - values[..., None])
    return [v @ on_diagonal(v, of_values[..., None], quotient(_skew(adjoint(v) @ of_v), gaps)) @ adjoint(v)]


def _skew(x: Tensor) -> Tensor:
    return (x - adjoint(x)) / 2


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@autocast_f32
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular values, descending, between their vectors. With `full_matrices`, U and Vh are square."""
    return SVDResult(*_svd(x, bool(full_matrices)))


@autocast_f32
@logged
def svdvals(x: Tensor, /) -> Tensor:
    """The singular values of `svd`."""
    return _svd(x, False)[1] if tape.is_tracked(x) else call(lib.linalg.svdvals, x)


@logged
def _svd(x: Tensor, full_matrices: bool) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vh = call(lib.linalg.svd, x, full_matrices=full_matrices)
    tape.record((u, s, vh), (x,), _svd_backward, u, s, vh)
    return u, s, vh


def _svd_backward(grads: Gradients, wanted: Sequence[bool], u: Tensor, s: Tensor, vh: Tensor) -> list[Tensor]:
    k, (of_u, of_s, of_vh) = s.shape[-1], _or_zeros(grads, (u, s, vh))
    if grads[0] is None and grads[2] is None:
        return [u[..., :k] * of_s[..., None, :] @ vh[..., :k, :]]
    (u, of_u), (v, of_v) = _first_columns(u, of_u, k), _first_columns(adjoint(vh), adjoint(of_vh), k)
    in_u, in_v, across, down = adjoint(u) @ of_u, adjoint(v) @ of_v, s[..., None, :], s[..., None]
    # Turning U and V together is divided by differences of singular values, and turning them apart by sums.
    together = quotient(_skew(in_u + in_v), on_diagonal(in_u, 1, across - down))
    middle = on_diagonal(in_u, of_s[..., None], together) + quotient(_skew(in_u - in_v), across + down)
    left = u @ middle
    if u.shape[-2] > k:
        left = left + quotient(of_u - u @ in_u, across)
    if v.shape[-2] > k:
        return [left @ adjoint(v) + u @ adjoint(quotient(of_v - v @ in_v, across))]
    return [left @ adjoint(v)]
