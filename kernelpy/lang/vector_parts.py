"""The components of vectors and matrices: which type they have, and which of them an index picks."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.ir.types import DType, as_dtype, fixed
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.scalars import Scalar, as_number, cast, convert, describe, is_number, unify
from kernelpy.lang.tracer import is_tracing


def usage_error(reason: str, hint: str = "") -> Exception:
    return CompileError(reason, hint) if is_tracing() else TypeError(f"{reason}. {hint}".removesuffix(". "))


def dtype_of(number: Any) -> DType:
    if is_tracing():
        return fixed(unify([as_number(number)])[0])
    return as_dtype(getattr(number, "dtype", None) or type(number))


def of_one_type(given: Sequence[Any]) -> list[Any]:
    """Literals alone stay literals, and so take the type of whatever they meet."""
    numbers: list[Any] = [
        number[()] if isinstance(number, np.ndarray) and not number.ndim else number for number in given
    ]
    for number in numbers:
        if not is_number(number):
            hint = "Load an array by itself, as in kp.vec4(kp.vec3(x[i]), 1)." * isinstance(number, ArrayView)
            raise usage_error(f"a component must be a number, but this is {describe(number)}", hint)
    if not any(isinstance(number, Scalar | np.generic) for number in numbers):
        holders: dict[type, Any] = {bool: bool, int: int, float: int | float, complex: object}
        kind = next(kind for kind, held in holders.items() if all(isinstance(number, held) for number in numbers))
        return list(map(kind, numbers))
    if not is_tracing():
        return list(map(np.result_type(*numbers).type, numbers))
    numbers = list(map(as_number, numbers))
    dtype, provisional = unify(numbers)
    return [_of_type(number, dtype, provisional) for number in numbers]


def _of_type(number: Any, dtype: DType, provisional: bool) -> Scalar:
    """The same object if it will do, so that a join sees which components have not changed."""
    if isinstance(number, Scalar) and number.value.dtype is dtype and number.provisional == provisional:
        return number
    return Scalar(convert(number, dtype), provisional)


def storable(number: Any, old: Any, subject: str, is_ndarray: bool) -> Any:
    """`number`, to replace `old`. A vector keeps its type, unless it holds Python's numbers and so has none yet."""
    dtype, given = dtype_of(old), dtype_of(number)
    is_typed = isinstance(old, np.generic) or (
        isinstance(old, Scalar) and not old.provisional and old.value.dtype is dtype
    )
    if not (is_typed or is_ndarray):
        return number
    if (given.is_complex and not dtype.is_complex) or (given.is_float and dtype.is_integer):
        hint = f"Write kp.{dtype}(...), or give the vector another type with .astype()."
        raise usage_error(f"storing {given} in {subject} of {dtype} needs a cast", hint)
    if not is_tracing():
        return dtype(number)
    if is_typed or dtype.kind == "b":
        return Scalar(convert(as_number(number), dtype))
    # NumPy's default types are wide, so what is stored first must not narrow them for what comes later.
    is_narrow = isinstance(number, Scalar) and given.bits < dtype.bits
    return cast(number, dtype) if is_narrow or (dtype.is_inexact and not given.is_inexact) else number


class Pick(NamedTuple):
    """What an index picks along one axis."""

    places: list[tuple[int, Any, int]]  # a position, whether it is picked, and which item of the value goes there
    shape: tuple[int, ...]  # empty if the axis is dropped


def picks_of(index: Sequence[Any], shape: tuple[int, ...], subject: str) -> list[Pick]:
    """Each item is an integer, a slice, a list of integers, or a run-time offset that has been checked."""
    if len(index) > len(shape):
        axes = "1 axis" if len(shape) == 1 else "2 axes"
        raise IndexError(f"{subject} has {axes}, but is indexed along {len(index)}")
    picks = []
    for item, length in itertools.zip_longest(index, shape, fillvalue=slice(None)):
        positions = range(length)  # type: ignore[arg-type]
        if isinstance(item, Scalar):
            picks.append(Pick([(at, item == at, 0) for at in positions], ()))
        elif isinstance(item, slice | list):
            kept = positions[item] if isinstance(item, slice) else [positions[at] for at in item]
            picks.append(Pick([(at, True, source) for source, at in enumerate(kept)], (len(kept),)))
        elif operator.index(item) in range(-len(positions), len(positions)):
            picks.append(Pick([(positions[item], True, 0)], ()))
        else:
            raise IndexError(f"index {item} is out of range for {subject}")
    return picks
