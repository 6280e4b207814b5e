"""Evaluates the library's polynomials.

Each is a minimax fit for the error of the function that uses it. Its coefficients were rounded one at a
time, with the rest fitted again to make up for it.
"""

from __future__ import annotations

from collections.abc import Mapping

from kernelpy.ir.types import DType
from kernelpy.lang.intrinsics.maths import fma
from kernelpy.mathlib.primitives import Num

Polynomial = Mapping[DType, tuple[float, ...]]  # the coefficients for each float type, the constant term first


def horner(x: Num, polynomial: Polynomial) -> Num:
    coefficients = polynomial[x.dtype]
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd_series(x: Num, square: Num, polynomial: Polynomial) -> Num:
    """`x + x**3 * polynomial(x**2)`. The leading term joins last, so the others' rounding hardly shows."""
    return fma(x * square, horner(square, polynomial), x)
