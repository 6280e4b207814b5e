"""Checks the operands of a function of matrices, and brings them to the type in which it computes."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelpy.ir.types import c128, f32, f64
from kernelpy.lang.intrinsics import maths
from kernelpy.lang.scalars import Scalar, cast, describe
from kernelpy.lang.structs import like
from kernelpy.lang.tracer import is_tracing
from kernelpy.lang.vector_parts import dtype_of, of_one_type, usage_error
from kernelpy.lang.vectors import Compound, Matrix, of_shape


def of_kind(user: str, given: Any, kind: type[Compound]) -> Any:
    if isinstance(given, np.ndarray) and given.ndim in (1, 2):
        given = of_shape(*given.shape)(given)
    if not isinstance(given, kind):
        wanted, example = ("a matrix", "mat3") if kind is Matrix else ("a vector", "vec3")
        raise usage_error(
            f"kp.{user}() needs {wanted}, but this is {describe(given)}", f"Make one with kp.{example}(...)."
        )
    return given._of(given.flat)  # a constant from outside the kernel takes the kernel's arithmetic


def square(user: str, given: Any) -> Any:
    matrix = of_kind(user, given, Matrix)
    if matrix.shape[0] != matrix.shape[1]:
        raise usage_error(f"kp.{user}() needs a square matrix, but this is {describe(matrix)}")
    return matrix


def option(user: str, name: str, given: Any, *choices: Any) -> Any:
    if isinstance(given, Scalar) or given not in choices:
        raise usage_error(f"the {name} of kp.{user}() must be the constant {' or '.join(map(repr, choices))}")
    return given


def in_floats(function: Callable[..., Any], *operands: Compound) -> Any:
    """`function` of operands that are all f32 or all f64. The results get the type that the operands had together."""
    if any(each.dtype.is_complex for each in operands):
        raise usage_error("a complex matrix cannot be decomposed by one thread", "Use T.linalg.")
    return in_floats_or_complex(function, *operands)


def in_floats_or_complex(function: Callable[..., Any], *operands: Compound) -> Any:
    example = maths.as_float(of_one_type([number for each in operands for number in each.flat])[0])
    dtype = dtype_of(example)
    if not isinstance(example, Scalar | np.generic):  # literals are computed now, in double precision
        wide, kind = (c128, complex) if dtype.is_complex else (f64, float)
        return _converted(contextvars.Context().run(lambda: in_floats_or_complex(function, *_as(wide, operands))), kind)
    with np.errstate(all="ignore"):
        result = function(*_as(f32 if dtype.is_narrow_float else dtype, operands))
        return _converted(result, lambda number: cast(number, dtype) if is_tracing() else dtype(number))


def _as(dtype: Any, operands: tuple[Compound, ...]) -> list[Compound]:
    return [each.astype(dtype) for each in operands]


def _converted(result: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(result, Compound):
        return result._of(list(map(convert, result.flat)))
    return (
        like(result, [_converted(part, convert) for part in result]) if isinstance(result, tuple) else convert(result)
    )
