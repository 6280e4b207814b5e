"""What `cmath`, and NumPy's functions of complex numbers, mean inside a kernel."""

from __future__ import annotations

import cmath
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelpy.lang.complex import exponential
from kernelpy.lang.intrinsics import maths
from kernelpy.lang.operators import is_traced
from kernelpy.lang.scalars import pair
from kernelpy.lang.vectors import componentwise

_SAME_NAME = "sqrt exp log log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh isnan isinf isfinite"


def _on_complex(function: Callable[..., Any], *operands: Any) -> Any:
    """`cmath` takes a real number as a complex one, so its root of -1 is `1j`."""
    return function(*map(componentwise(maths.to_complex), operands))


@componentwise
def _rect(length: Any, angle: Any) -> Any:
    if not is_traced((length, angle)):
        return cmath.rect(length, angle)
    polar = pair(length, angle)
    return exponential.rect(polar.real, polar.imag)


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    allowed = maths.max(rel_tol * maths.max(maths.abs(a), maths.abs(b)), abs_tol)
    return (a == b) | (maths.isfinite(a) & maths.isfinite(b) & (maths.abs(a - b) <= allowed))


IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(cmath, name): partial(_on_complex, getattr(maths, name)) for name in _SAME_NAME.split()},
    complex: maths.to_complex,
    cmath.phase: maths.angle,
    cmath.polar: lambda z: (maths.abs(maths.as_float(z)), maths.angle(z)),
    cmath.rect: _rect,
    cmath.isclose: _isclose,
    np.real: maths.real,
    np.imag: maths.imag,
    np.conjugate: maths.conj,
    np.angle: maths.angle,
    np.iscomplex: lambda z: maths.imag(z) != 0,
    np.iscomplexobj: lambda z: z.dtype.kind == "c" if hasattr(z, "dtype") else isinstance(z, complex),
    np.isreal: lambda z: maths.imag(z) == 0,
}
