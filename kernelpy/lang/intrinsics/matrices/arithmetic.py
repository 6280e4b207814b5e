"""What the decompositions share: sums of products, exact scaling, and results with their derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kernelpy.ir.types import DType, as_dtype
from kernelpy.lang.intrinsics.derivatives import detach, varying_as
from kernelpy.lang.intrinsics.maths import bitcast, clip, fma, max, sqrt, where
from kernelpy.lang.scalars import is_complex
from kernelpy.lang.vectors import of_shape

Row = Sequence[Any]
Rows = Sequence[Row]


def dtype_of(number: Any) -> DType:
    """That of its parts, if it is complex."""
    return as_dtype(number.dtype).real


def parts_of(numbers: Iterable[Any]) -> tuple[Any, ...]:
    """Each complex number gives two real ones."""
    return tuple(part for z in numbers for part in ((z.real, z.imag) if is_complex(z) else (z,)))


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    return x * y + z if any(map(is_complex, (x, y, z))) else fma(x, y, z)


def epsilon(number: Any) -> float:
    return float(np.finfo(dtype_of(number).dtype).eps)


def transposed(rows: Rows) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


def dot(a: Row, b: Row) -> Any:
    return plus_dot(a[0] * b[0], a[1:], b[1:])


def plus_dot(total: Any, a: Row, b: Row) -> Any:
    for x, y in zip(a, b, strict=True):
        total = multiply_add(x, y, total)
    return total


def dots(left: Rows, right: Rows) -> list[list[Any]]:
    """`left @ right.T`."""
    return [[dot(a, b) for b in right] for a in left]


def swapped(condition: Any, a: Row, b: Row) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(a, b, strict=True))
    return [where(condition, y, x) for x, y in pairs], [where(condition, x, y) for x, y in pairs]


def bits(dtype: DType, number: float) -> int:
    return int(dtype(number).view(dtype.signed.dtype))


def largest_exponent(numbers: Iterable[Any]) -> Any:
    """The greatest of their exponent fields, in place in an integer."""
    numbers = detach(parts_of(numbers))
    dtype = dtype_of(numbers[0])
    return functools.reduce(max, (bitcast(number, dtype.signed) & bits(dtype, math.inf) for number in numbers))


def are_finite(numbers: Row) -> Any:
    """By their bits, since a GPU's driver may assume that floats are."""
    return largest_exponent(numbers) < bits(dtype_of(numbers[0]), math.inf)


def scales(numbers: Row, target: float = 1) -> tuple[Any, Any]:
    """A power of two that brings the largest number near `target`, and its reciprocal. Scaling by them is exact."""
    dtype = dtype_of(numbers[0])
    one, least = bits(dtype, 1), bits(dtype, float(np.finfo(dtype.dtype).tiny))
    exponent = largest_exponent(numbers)
    exponent = clip(exponent if target == 1 else exponent - (bits(dtype, target) - one), least, 2 * one - least)
    return bitcast(2 * one - exponent, dtype), bitcast(exponent, dtype)


def length(numbers: Row) -> Any:
    down, up = scales(numbers)
    scaled = [number * down for number in numbers]
    return sqrt(dot(scaled, scaled)) * up


def vector(numbers: Row, is_valid: Any, changes: Row | None = None) -> Any:
    """A result, or NaN unless it is valid. For a gradient it changes as `changes` do, if there are any."""
    values = [where(is_valid, number, math.nan) for number in numbers]
    if changes is not None:
        slope = where(is_valid, dtype_of(values[0])(1), math.nan)
        values = [varying_as(change, value, slope) for value, change in zip(values, changes, strict=True)]
    return of_shape(len(values))._of(values)


def matrix(rows: Rows, is_valid: Any, changes: Rows | None = None) -> Any:
    made = [vector(row, is_valid, changes and changes[at]) for at, row in enumerate(rows)]
    return of_shape(len(rows), len(rows[0]))._make(made)


def skew(lower: dict[tuple[int, int], Any], columns: Rows) -> list[list[Any]]:
    """The columns of `Q @ W`, given those of `Q`, and the entries below the diagonal of a skew-symmetric `W`.

    That is how a matrix changes if it stays orthogonal.
    """
    weights = lower | {(j, i): -weight for (i, j), weight in lower.items()}
    changes = []
    for j, column in enumerate(columns):
        terms = [(weights[i, j], other) for i, other in enumerate(columns) if (i, j) in weights]
        factors = [weight for weight, _ in terms]
        changes.append([dot(factors, [other[at] for _, other in terms]) if terms else 0 for at in range(len(column))])
    return changes
