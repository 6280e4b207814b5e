"""Ranks, pseudo-inverses and least squares. The gradients hold the rank fixed, and allow equal singular values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensor import _ops as ops
from tensor._core import tape
from tensor._core.modes import no_grad
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import autocast_f32
from tensor._ops.mapping import conjugated
from tensor.linalg._calls import adjoint, floats, require_matrices
from tensor.linalg._decompositions import svd, svdvals

Tolerance = float | Tensor | None


def _are_kept(x: Tensor, s: Tensor, rtol: Tolerance) -> Tensor:
    """Which of the singular values of `x` count as more than 0."""
    if rtol is None:
        rtol = max(x.shape[-2:]) * float(ops.finfo(s.dtype).eps)
    return s > (rtol[..., None] if isinstance(rtol, Tensor) else float(rtol)) * s[..., :1]


@autocast_f32
@logged
def matrix_rank(x: Tensor, /, *, rtol: Tolerance = None) -> Tensor:
    """How many singular values exceed `rtol` times the greatest. The default is `max(m, n)` times the epsilon."""
    require_matrices("matrix_rank", x)
    with no_grad():
        return ops.count_nonzero(_are_kept(x, svdvals(x), rtol), axis=-1)


class _Inverse(NamedTuple):
    """A pseudo-inverse, as `left @ right`."""

    left: Tensor
    right: Tensor
    s: Tensor
    are_kept: Tensor

    @staticmethod
    def of(x: Tensor, rtol: Tolerance) -> _Inverse:
        u, s, vh = svd(x, full_matrices=False)
        are_kept = _are_kept(x, s, rtol)
        return _Inverse(ops.where(are_kept[..., None, :], adjoint(vh) / s[..., None, :], 0), adjoint(u), s, are_kept)


@autocast_f32
@logged
def pinv(x: Tensor, /, *, rtol: Tolerance = None) -> Tensor:
    """The pseudo-inverse of each matrix, from the singular values that `matrix_rank` counts."""
    require_matrices("pinv", x)
    with no_grad():
        inverse = _Inverse.of(x, rtol)
        out = inverse.left @ inverse.right
    return tape.derive(out, (x, _pinv_gradient, x, out))


def _pinv_gradient(grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
    """Golub and Pereyra's, with no square matrix of the longer side."""
    if x.shape[-2] < x.shape[-1]:
        return _pinv_gradient(grad.mT, x.mT, p.mT).mT
    turned, gram, projection = p @ adjoint(grad), p @ adjoint(p), p @ x
    left = adjoint(grad) - x @ turned
    return left @ gram + adjoint(p) @ (turned - turned @ projection - adjoint(turned))


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


@autocast_f32
def lstsq(a: Tensor, b: Tensor, rcond: Tolerance = None) -> LstsqResult:
    """The shortest `x` that minimises the norm of `a @ x - b`, as in NumPy, but for batches too.

    `residuals` has the sum of squares for each column of `b`; it is empty unless `a` has more rows than columns.
    """
    require_matrices("lstsq", a)
    return LstsqResult(*_lstsq(a, b, rcond))


@logged
def _lstsq(a: Tensor, b: Tensor, rcond: Tolerance) -> tuple[Tensor, ...]:
    a, b = floats("lstsq", a, b)
    if b.ndim == 0 or b.shape[-min(2, b.ndim)] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"lstsq cannot fit matrices of shape {a.shape} to a right side of {b.shape}")
    if not isinstance(rcond, Tensor) and rcond is not None and rcond < 0:
        rcond = float(ops.finfo(a.dtype).eps)
    columns = b[:, None] if b.ndim == 1 else b
    with no_grad():
        inverse = _Inverse.of(a, rcond)
        x = inverse.left @ (inverse.right @ columns)
    tape.record(x, (a, columns), _lstsq_backward, a, columns, x, rcond)
    if a.shape[-2] > a.shape[-1]:
        errors = a @ x - columns
        residuals = ops.sum(ops.real(errors * conjugated(errors)), axis=-2)
    else:
        residuals = ops.zeros((*x.shape[:-2], 0), dtype=inverse.s.dtype, device=x.device)
    s = svdvals(a) if tape.is_tracked(a) else inverse.s
    return x[..., 0] if b.ndim == 1 else x, residuals, ops.count_nonzero(inverse.are_kept, axis=-1), s


def _lstsq_backward(
    grad: Tensor, wanted: Sequence[bool], a: Tensor, b: Tensor, x: Tensor, rcond: Tolerance
) -> list[Tensor | None]:
    p = pinv(a, rtol=rcond)
    of_b = adjoint(p) @ grad
    if not wanted[0]:
        return [None, of_b]
    in_null_space = grad - p @ (a @ grad)
    return [(b - a @ x) @ adjoint(p @ of_b) - of_b @ adjoint(x) + adjoint(p) @ x @ adjoint(in_null_space), of_b]
