"""Checks the operands, and takes the batch axes off and puts them back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.elementwise.broadcasting import broadcast_strides
from kernelpy.lib.linalg import cholesky_factor, lu, small, spectral, tall, triangular
from kernelpy.lib.linalg.copies import copy, stacked, swapped
from kernelpy.lib.operands import DeviceOption, Operand, Place, Shape, dtype_of
from kernelpy.lib.products.matrices import batch_of


def solve(a: Any, b: Any, *, device: DeviceOption = None) -> Any:
    """The `x` with `a @ x == b`. `b` is one vector, or matrices whose batch broadcasts with that of `a`."""
    system = _System("solve", device, a, b)
    if small.suits(system.a, system.b):
        return system.solution(small.solve(system.place, system.a, system.b))
    factors, x = lu.factor(system.place, system.a), copy(system.place, system.b)
    triangular.require_regular(factors.factors)
    lu.solve_in_place(system.place, factors, x)
    return system.solution(x)


def solve_triangular(a: Any, b: Any, *, upper: bool, unitriangular: bool = False, device: DeviceOption = None) -> Any:
    """As `solve`, by one triangle of `a`. With `unitriangular`, its diagonal counts as ones."""
    system = _System("solve_triangular", device, a, b)
    t, x = stacked(system.place, system.a), copy(system.place, system.b)
    if not unitriangular:
        triangular.require_regular(t)
    triangular.solve_in_place(system.place, t, x, upper=bool(upper), unit=bool(unitriangular))
    return system.solution(x)


class _System:
    """The right sides that share a matrix become its columns, so that it is factored once."""

    def __init__(self, name: str, device: DeviceOption, a: Any, b: Any) -> None:
        self.place = place = Place.of(device, a, b)
        self.a, b = _matrices(name, place, a, is_square=True), place.to_device(b)
        if dtype_of(b) is not dtype_of(self.a):
            raise TypeError(f"{name} takes one dtype, but got {dtype_of(self.a)} and {dtype_of(b)}; cast them")
        if b.ndim == 0 or b.shape[-min(2, b.ndim)] != self.a.shape[-1]:
            raise ValueError(f"{name} cannot solve matrices of shape {self.a.shape} for a right side of {b.shape}")
        self.is_vector = b.ndim == 1
        b = b[:, None] if self.is_vector else b
        batch = batch_of(name, self.a.shape, b.shape)
        b, rank = _broadcast(b, (*batch, *b.shape[-2:])), len(batch)
        own = (1,) * (rank + 2 - self.a.ndim) + self.a.shape[:-2]
        shared = [axis for axis in range(rank) if own[axis] != batch[axis]]
        self.order = *(axis for axis in range(rank) if axis not in shared), rank, *shared, rank + 1
        b = b.transpose(*self.order)
        self.shape, columns = b.shape, math.prod(b.shape[-1 - len(shared) :])
        self.b = stacked(place, b).reshape(math.prod(own), self.a.shape[-1], columns) if shared else b

    def solution(self, x: Operand) -> Any:
        x = x.reshape(self.shape).transpose(*map(self.order.index, range(len(self.order))))
        return self.place.to_caller(x[..., 0] if self.is_vector else x)


def inv(a: Any, *, device: DeviceOption = None) -> Any:
    """The inverse of each matrix."""
    place, a = _placed("inv", device, a, is_square=True)
    if small.suits(a):
        return _result(place, a, small.inv(place, a))
    factors = lu.factor(place, a)
    triangular.require_regular(factors.factors)
    return _result(place, a, lu.inverse(place, factors))


def det(a: Any, *, device: DeviceOption = None) -> Any:
    """The determinant of each matrix."""
    place, a = _placed("det", device, a, is_square=True)
    if small.suits(a):
        return _result(place, a, small.det(place, a))
    return _result(place, a, lu.determinant(place, lu.factor(place, a)).value)


def slogdet(a: Any, *, device: DeviceOption = None) -> tuple[Any, Any]:
    """The sign of each determinant, and the logarithm of its absolute value."""
    place, a = _placed("slogdet", device, a, is_square=True)
    _, sign, logarithm = lu.determinant(place, lu.factor(place, a))
    return _result(place, a, sign), _result(place, a, logarithm)


def adjugate(a: Any, *, device: DeviceOption = None) -> Any:
    """`det(a) * inv(a)`, or its limit if `a` is singular."""
    place, a = _placed("adjugate", device, a, is_square=True)
    return _result(place, a, lu.adjugate(place, lu.factor(place, a)))


def cholesky(a: Any, *, upper: bool = False, device: DeviceOption = None) -> Any:
    """The lower triangular `l` with `a == l @ l.mH`, or its adjoint. It reads only that triangle of `a`."""
    place, a = _placed("cholesky", device, a, is_square=True)
    if small.suits(a):
        return _result(place, a, small.cholesky(place, a, upper=bool(upper)))
    u = cholesky_factor.factor(place, copy(place, a, transposes=not upper, upper=True))
    return _result(place, a, u, transposes=not upper)


def qr(a: Any, *, mode: str = "reduced", device: DeviceOption = None) -> tuple[Any, Any]:
    """`(q, r)`, with orthonormal columns and an upper triangle. With the mode "complete", `q` is square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f'the mode of qr is "reduced" or "complete", not {mode!r}')
    place, a = _placed("qr", device, a)
    if small.suits(a):
        return _results(place, a, small.qr(place, a, mode))
    (m, n), is_reduced = a.shape[-2:], mode == "reduced"
    k, factors = min(m, n) if is_reduced else m, tall.QR(place, copy(place, a, transposes=True), may_cut=is_reduced)
    q = factors.multiply(kp.empty((len(factors.r), 0, 0), dtype_of(a), place.device), k, is_identity=True)
    r = copy(place, factors.r, (k, n), transposes=True, upper=True)
    return _result(place, a, q, transposes=True), _result(place, a, r)


def eigh(a: Any, *, device: DeviceOption = None) -> tuple[Any, Any]:
    """The ascending eigenvalues of Hermitian matrices, and eigenvectors as columns. It reads the lower triangle."""
    place, a = _placed("eigh", device, a, is_square=True)
    if small.suits(a):
        return _results(place, a, small.eigh(place, a, has_vectors=True))
    values, vectors = spectral.eigh(place, a, has_vectors=True)
    return _result(place, a, values), _result(place, a, vectors, transposes=True)


def eigvalsh(a: Any, *, device: DeviceOption = None) -> Any:
    """The eigenvalues of `eigh`."""
    place, a = _placed("eigvalsh", device, a, is_square=True)
    if small.suits(a):
        return _result(place, a, *small.eigh(place, a, has_vectors=False))
    return _result(place, a, *spectral.eigh(place, a, has_vectors=False))


def svd(a: Any, *, full_matrices: bool = True, device: DeviceOption = None) -> tuple[Any, Any, Any]:
    """`(u, s, vh)`, as in NumPy."""
    place, a = _placed("svd", device, a)
    if small.suits(a):
        return _results(place, a, small.svd(place, a, is_full=bool(full_matrices)))
    is_wide = a.shape[-2] < a.shape[-1]
    s, *vectors = spectral.svd(place, swapped(a) if is_wide else a, has_vectors=True, is_full=bool(full_matrices))
    u, vh = vectors[:: -1 if is_wide else 1]
    return _result(place, a, u, transposes=True), _result(place, a, s), _result(place, a, vh)


def svdvals(a: Any, *, device: DeviceOption = None) -> Any:
    """The singular values, descending."""
    place, a = _placed("svdvals", device, a)
    if small.suits(a):
        return _result(place, a, small.svdvals(place, a))
    upright = swapped(a) if a.shape[-2] < a.shape[-1] else a
    return _result(place, a, *spectral.svd(place, upright, has_vectors=False, is_full=False))


def _placed(name: str, device: DeviceOption, a: Any, *, is_square: bool = False) -> tuple[Place, Operand]:
    place = Place.of(device, a)
    return place, _matrices(name, place, a, is_square=is_square)


def _matrices(name: str, place: Place, a: Any, *, is_square: bool) -> Operand:
    x = place.to_device(a)
    if x.ndim < 2 or (is_square and x.shape[-1] != x.shape[-2]):
        raise np.linalg.LinAlgError(f"{name} takes {'square ' * is_square}matrices, but got the shape {x.shape}")
    if not (dtype := dtype_of(x)).is_inexact or dtype.is_narrow_float:
        raise TypeError(f"{name} takes real or complex floats of single or double precision, not {dtype}; cast them")
    return x


def _broadcast(x: Operand, shape: Shape) -> Operand:
    if isinstance(x, kp.Array):
        return x.as_strided(shape, broadcast_strides(x.shape, x.strides, shape))
    return np.broadcast_to(x, shape)


def _results(place: Place, a: Operand, results: list[Operand]) -> tuple[Any, ...]:
    return tuple(_result(place, a, x) for x in results)


def _result(place: Place, a: Operand, x: Operand, *, transposes: bool = False) -> Any:
    """With the batch axes of `a`."""
    x = x.reshape((*a.shape[:-2], *x.shape[1:]))
    return place.to_caller(swapped(x) if transposes else x)
