"""Large batches of small real matrices. Each thread takes one, and keeps it in registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.linalg.copies import stacked
from kernelpy.lib.operands import Operand, Place, Shape, dtype_of

_LONGEST = 8  # beyond it, the registers spill
_FEWEST = 256  # each shape compiles a kernel of its own, which fewer matrices would not repay

Function = Callable[..., tuple[Any, ...]]  # of the matrix's number, and then of the matrices themselves


def suits(*operands: Operand) -> bool:
    are_small = all(0 < length <= _LONGEST for x in operands for length in x.shape[-2:])
    return are_small and math.prod(operands[0].shape[:-2]) >= _FEWEST and dtype_of(operands[0]).is_float


def solve(place: Place, a: Operand, b: Operand) -> Operand:
    return _map(place, _solve, (a, b), b.shape[-2:])[0]


def inv(place: Place, a: Operand) -> Operand:
    return _map(place, _inv, (a,), a.shape[-2:])[0]


def det(place: Place, a: Operand) -> Operand:
    return _map(place, _det, (a,), ())[0]


def cholesky(place: Place, a: Operand, *, upper: bool) -> Operand:
    return _map(place, _cholesky, (a,), a.shape[-2:], options=(upper,))[0]


def qr(place: Place, a: Operand, mode: str) -> list[Operand]:
    m, n = a.shape[-2:]
    k = m if mode == "complete" else min(m, n)
    return _map(place, _qr, (a,), (m, k), (k, n), options=(mode,))


def eigh(place: Place, a: Operand, *, has_vectors: bool) -> list[Operand]:
    shapes = a.shape[-1:], a.shape[-2:]
    return _map(place, _eigh, (a,), *shapes[: 1 + has_vectors])


def svd(place: Place, a: Operand, *, is_full: bool) -> list[Operand]:
    m, n = a.shape[-2:]
    k = min(m, n)
    return _map(place, _svd, (a,), (m, m if is_full else k), (k,), (n if is_full else k, n), options=(is_full,))


def svdvals(place: Place, a: Operand) -> Operand:
    return _map(place, _svdvals, (a,), (min(a.shape[-2:]),))[0]


def _map(
    place: Place, function: Function, operands: tuple[Operand, ...], *shapes: Shape, options: tuple[Any, ...] = ()
) -> list[Operand]:
    """The first results of `function` for each matrix, which have these shapes."""
    count, dtype = math.prod(operands[0].shape[:-2]), dtype_of(operands[0])
    outs = [place.empty((count, *shape), dtype) for shape in shapes]
    kinds = tuple(kp.mat(*x.shape[-2:]) for x in operands)
    _each[count](function, kinds, options, *(stacked(place, x) for x in operands), *outs, device=place.device)
    return outs


@kp.kernel
def _each(function: kp.Const, kinds: kp.Const, options: kp.Const, *arrays: Any) -> None:
    b = kp.global_id()
    results = function(b, *[kind(x[b]) for kind, x in zip(kinds, arrays, strict=False)], *options)
    for out, result in zip(arrays[len(kinds) :], results, strict=False):
        out[b] = result


def _solve(b: Any, a: Any, right: Any) -> tuple[Any, ...]:
    x = kp.solve(a, right)
    # NaN has other causes too: an operand that is not finite, and an overflow as the rows are combined.
    if kp.isnan(x[0, 0]) and kp.isnan(kp.solve(a, kp.vec(len(a))(0))[0]) and kp.max(abs(a)) < a.dtype.max / 2**_LONGEST:
        raise np.linalg.LinAlgError(f"matrix {b} is singular")
    return (x,)


def _inv(b: Any, a: Any) -> tuple[Any, ...]:
    return _solve(b, a, np.eye(len(a)))


def _det(b: Any, a: Any) -> tuple[Any, ...]:
    return (np.linalg.det(a),)


def _cholesky(b: Any, a: Any, upper: bool) -> tuple[Any, ...]:
    factor = kp.cholesky(a, upper=upper)
    if kp.isnan(factor[0, 0]):
        raise np.linalg.LinAlgError(f"matrix {b} is not positive definite")
    return (factor,)


def _qr(b: Any, a: Any, mode: str) -> Any:
    return kp.qr(a, mode)


def _eigh(b: Any, a: Any) -> tuple[Any, ...]:
    values, vectors = kp.eigh(a)
    return _finite(b, values), vectors


def _svd(b: Any, a: Any, is_full: bool) -> tuple[Any, ...]:
    u, s, vh = kp.svd(a, is_full)
    return u, _finite(b, s), vh


def _svdvals(b: Any, a: Any) -> tuple[Any, ...]:
    return (_finite(b, kp.svd(a, compute_uv=False)),)


def _finite(b: Any, values: Any) -> Any:
    if kp.isnan(values[0]):
        raise np.linalg.LinAlgError(f"matrix {b} has an infinity or a NaN, so its decomposition cannot converge")
    return values
