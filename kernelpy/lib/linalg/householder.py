"""Householder reflectors, and QR.

Matrices are held transposed here, so a vector is a row in memory. A reflector is `I - tau * outer(v, conj(v))`. A block
of them is applied by two products, as `I - Z @ V.mH`: the WY form of Bischof and Van Loan.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.linalg.groups import Group, group_for, grouped
from kernelpy.lib.linalg.scalars import abs_squared, magnitude, scale_of
from kernelpy.lib.linalg.triangular import Substitution
from kernelpy.lib.linalg.updates import Product, Span, product_for
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import unsigned

_PANEL_THREADS = 512


def make_reflector(group: Group, x: Any, start: Any, v: Any) -> tuple[Any, Any]:
    """In a kernel: gives `(tau, beta)`, and stores `v[start:]`. The reflector's adjoint takes `x` to the real `beta`.

    The signs are LAPACK's. `x` is scaled, so its squares neither overflow nor underflow.
    """
    dtype, n = v.dtype.real, len(v)
    head, largest = x[start], group.largest(x, start + 1, n)
    scale = scale_of(max(largest, magnitude(head)))
    alpha = head * (1 / scale)
    norm = kp.sqrt(abs_squared(alpha) + group.sum(start + 1, n, lambda i: abs_squared(x[i] * (1 / scale)), dtype))
    beta, is_identity = -kp.copysign(norm, alpha.real), largest == 0 and head.imag == 0
    factor = v.dtype(0) if is_identity else 1 / (alpha - beta)
    group.fill(v, start, n, lambda i: v.dtype(1) if i == unsigned(start) else x[i] * (1 / scale) * factor)
    return (v.dtype(0), head.real) if is_identity else ((beta - alpha) / beta, beta * scale)


class Reflectors:
    """A sequence of reflectors. The `k`th is zero before position `k`."""

    def __init__(self, place: Place, vectors: kp.Array, taus: kp.Array) -> None:
        self.place, self.vectors, self.taus = place, vectors, taus
        count, length = vectors.shape[1:]
        self._substitution = Substitution.of(place, vectors.dtype, count)
        self._wide, self._deep = product_for(place, length), product_for(place, length, is_deep=True)
        self.block = self._substitution.block
        self.blocks = [(start, min(start + self.block, count)) for start in range(0, count, self.block)]
        self._z = kp.empty(vectors.shape, vectors.dtype, place.device)
        self._gathered: set[Span] = set()

    def apply(self, x: kp.Array, *, is_identity: bool = False) -> None:
        """Multiplies each vector of `x` by the product of the reflectors."""
        for block in reversed(self.blocks):
            self.apply_block(block, x, block[0] if is_identity else 0, adjoint=False)

    def apply_block(self, block: Span, x: kp.Array, first: int, *, adjoint: bool) -> None:
        """To the vectors of `x` from `first` on."""
        batch, count, length = x.shape
        if first >= count:
            return
        if block not in self._gathered:
            self._gathered.add(block)
            gram = self._project(self.vectors, block, self.vectors, block)
            _gather_kernel(self._substitution)[batch, 1, length - block[0]](
                gram, self.vectors, self.taus, self._z, *block
            )
        along, onto = (self._z, self.vectors) if adjoint else (self.vectors, self._z)
        weights, grid = self._project(x, (first, count), along, block), (batch, count - first, length - block[0])
        _reflect_kernel(self._wide)[self._wide.grid(*grid)](x, first, weights, onto, *block)

    def _project(self, x: kp.Array, rows: Span, vectors: kp.Array, block: Span) -> kp.Array:
        out = kp.empty((len(x), rows[1] - rows[0], self.block), x.dtype, self.place.device)
        grid = self._deep.grid(len(x), rows[1] - rows[0], block[1] - block[0])
        _project_kernel(self._deep)[grid](out, x, *rows, vectors, *block)
        return out


@cache
def _project_kernel(product: Product) -> kp.Kernel:
    def project(out: Any, x: Any, top: int, bottom: int, vectors: Any, start: int, stop: int) -> None:
        b = kp.global_id(0)
        parts = out[b, :, : stop - start], x[b, top:bottom, start:], vectors[b, start:stop, start:]
        product.multiply(*parts, False, False, True)

    return product.kernel(project)


@cache
def _reflect_kernel(product: Product) -> kp.Kernel:
    def reflect(x: Any, top: int, weights: Any, vectors: Any, start: int, stop: int) -> None:
        b = kp.global_id(0)
        parts = x[b, top:, start:], weights[b, :, : stop - start], vectors[b, start:stop, start:]
        product.multiply(*parts, True, False, False)

    return product.kernel(reflect)


@cache
def _gather_kernel(substitution: Substitution) -> kp.Kernel:
    def gather(gram: Any, vectors: Any, taus: Any, z: Any, start: int, stop: int) -> None:
        """`z[i] = tau[i] * (v[i] - gram[i, :i] @ z[:i])`."""
        b = kp.global_id(0)

        def coefficient(i: Any, k: Any) -> Any:
            return taus[b, start:][i] if i == k else gram[b, i, k]

        out, given = z[b, start:stop, start:], vectors[b, start:stop, start:]
        substitution.run(out, given, unsigned, coefficient, lambda x, tau: tau * x)

    return substitution.kernel(gather)


def factor(place: Place, a: kp.Array) -> Reflectors:
    """The QR of the transpose of `a`. R, transposed, takes the place of the lower triangle."""
    batch, n, m = a.shape
    count, group = min(m, n), group_for(place, m, _PANEL_THREADS)
    vectors, taus = kp.zeros((batch, count, m), a.dtype, place.device), kp.empty((batch, count), a.dtype, place.device)
    q = Reflectors(place, vectors, taus)
    for start, stop in q.blocks:
        _factor_panel(group, batch, a, vectors, taus, start, stop)
        q.apply_block((start, stop), a, stop, adjoint=True)
    return q


@grouped
def _factor_panel(group: Group, a: Any, vectors: Any, taus: Any, start: Any, stop: Any) -> None:
    """The workgroup makes each reflector, and then each subgroup applies it to some of the panel's later vectors."""
    b, subgroup = kp.global_id(0), group.subgroup
    for j in range(start, stop):
        x, v = a[b, j], vectors[b, j]
        tau, beta = make_reflector(group, x, j, v)
        kp.barrier()
        if group.thread() == 0:
            taus[b, j], x[j] = tau, beta
        for first in range(j + 1, stop, subgroup.count):
            c = first + subgroup.number()  # it starts with some of the zeros of `v`, so that its loads are aligned
            _reflect_vector(subgroup, a[b, min(c, stop - 1)], v, kp.conj(tau), start, len(v) if c < stop else 0)
        kp.barrier()


def _reflect_vector(group: Group, x: Any, v: Any, tau: Any, start: Any, stop: Any) -> None:
    weight = tau * group.sum(start, stop, lambda i: kp.conj(v[i]) * x[i], x.dtype)
    group.fill(x, start, stop, lambda i: x[i] - weight * v[i])
