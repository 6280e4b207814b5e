"""NumPy's functions that make or take small arrays. In a kernel, those are vectors and matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.lang.aliases import like_ndarray
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.intrinsics import linear_algebra, maths
from kernelpy.lang.intrinsics.matrices import elimination, householder, spectral
from kernelpy.lang.intrinsics.matrices.operands import in_floats_or_complex, square
from kernelpy.lang.iterables import items_of
from kernelpy.lang.scalars import Scalar, constant_int, describe, is_number
from kernelpy.lang.tracer import current
from kernelpy.lang.vectors import Compound, Matrix, of_shape

_FOR_ARRAYS = "Make a longer array with kp.local(shape, dtype), or pass it in."


def _kind(shape: Any) -> Any:
    lengths = items_of(shape) if isinstance(shape, tuple | list) else (shape,)
    try:
        return of_shape(*(constant_int(n, "the shape of a vector or a matrix") for n in lengths))
    except CompileError as error:
        raise CompileError(error.reason, f"{error.hint} {_FOR_ARRAYS}") from None


def _array(items: Any, dtype: Any = None) -> Any:
    if isinstance(items, ArrayView):
        raise CompileError("np.array() in a kernel cannot take an array", "Load it by its size, as in kp.vec3(x[i]).")
    rows = items_of(items)
    if all(map(is_number, rows)):
        return _kind(len(rows))(*rows, dtype=dtype)
    rows = tuple(map(_array, rows))
    return _kind((len(rows), *rows[0].shape))(*rows, dtype=dtype)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    if not is_number(fill_value):
        raise CompileError(f"a kernel fills an array with a number, but this is {describe(fill_value)}")
    return _kind(shape)(fill_value, dtype=dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    if not isinstance(a, Compound):
        raise CompileError(f"expected a vector or a matrix, but this is {describe(a)}", _FOR_ARRAYS)
    return _full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    kind, offset = _kind((N, N if M is None else M)), constant_int(k, "the diagonal of np.eye()")
    return kind(*(float(i + offset == j) for i, j in np.ndindex(kind.shape)), dtype=dtype)


def _diag(v: Any) -> Any:
    if not isinstance(v, Matrix):
        return linear_algebra.diag(v)
    return _array([v[at, at] for at in range(min(v.shape))])


def _typed(made: Any) -> Any:
    """Literals would give way to the types that they meet, as NumPy's arrays do not."""
    if not isinstance(made, Compound) or isinstance(first := made.flat[0], Scalar):
        return made
    return made.astype(current().default_float if isinstance(first, float) else made.dtype)


def _marking(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def marked(*args: Any, **keywords: Any) -> Any:
        return like_ndarray(_typed(function(*args, **keywords)))

    return marked


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.eye: _eye,
    np.identity: lambda n, dtype=None: _eye(n, dtype=dtype),
    np.full: _full,
    np.zeros: lambda shape, dtype=None: _full(shape, 0.0, dtype),
    np.ones: lambda shape, dtype=None: _full(shape, 1.0, dtype),
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.diag: _diag,
    np.vdot: lambda a, b: linear_algebra.dot(maths.conj(a), b),
    np.trace: linear_algebra.trace,
    np.linalg.norm: linear_algebra.norm,
    np.linalg.det: lambda a: in_floats_or_complex(elimination.pivoted_determinant, square("determinant", a)),
    np.linalg.inv: lambda a: in_floats_or_complex(elimination.pivoted_inverse, square("inverse", a)),
    np.linalg.solve: elimination.solve,
    np.linalg.cholesky: elimination.cholesky,
    np.linalg.qr: householder.qr,
    np.linalg.svd: spectral.svd,
    np.linalg.svdvals: lambda x: spectral.svd(x, compute_uv=False),
    np.linalg.eigh: spectral.eigh,
    np.linalg.eigvalsh: lambda a, UPLO="L": spectral.eigh(a, UPLO).eigenvalues,
}
IMPLEMENTATIONS = {name: _marking(function) for name, function in _FUNCTIONS.items()}
