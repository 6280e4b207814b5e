"""Tells which vectors and matrices may be one object when Python runs the kernel.

`v.x = 1` is translated as `v = v._replace(x=1)`. That is Python's meaning unless something else holds the same vector.
So each one gets a number when it is made, its *origin*, and has several after a join. A change makes every other
variable that shares an origin unreadable.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any, ClassVar, TypeVar

from kernelpy.lang.frames import Closure

Origins = frozenset[int]
T = TypeVar("T")


class Shared:
    """The base of vectors and matrices."""

    ndim: ClassVar[int]
    _origins: Origins = frozenset({0})  # older than any kernel
    _is_ndarray = False  # NumPy made it, so in Python `+=` would change it in place


def within(value: Any) -> Iterator[Shared]:
    """The vectors and matrices that can be reached from `value`, with their rows."""
    if isinstance(value, Shared):
        yield value
    if isinstance(value, MethodType):
        value = (value.__self__,)
    elif isinstance(value, Closure):
        value = tuple(parameter.default for parameter in value.signature.parameters.values())
    if isinstance(value, tuple) and not (isinstance(value, Shared) and value.ndim == 1):
        for item in value:
            yield from within(item)


def origins(*values: Any) -> Origins:
    return frozenset().union(*(each._origins for each in within(values)))


def same_object(made: T, models: Iterable[Any]) -> T:
    """Marks `made` as one of `models`, which have its shape. It does not look inside other tuples."""
    if isinstance(made, Shared):
        for part, *others in zip(within(made), *map(within, models), strict=True):
            part._origins = frozenset().union(*(other._origins for other in others))
            part._is_ndarray = any(other._is_ndarray for other in others)
    return made


def view(made: T, whole: Shared) -> T:
    """Marks a slice or a transpose, which in NumPy would share its memory with the whole."""
    for part in within(made):
        part._origins, part._is_ndarray = part._origins | origins(whole), whole._is_ndarray
    return made


def like_ndarray(made: T, operands: Iterable[Any] | None = None) -> T:
    """Marks what a function of NumPy's gives; or what an operator gives, if NumPy made one of its `operands`."""
    if operands is None or any(isinstance(each, Shared) and each._is_ndarray for each in operands):
        for part in within(made):
            part._is_ndarray = True
    return made


def pattern(values: tuple[Any, ...], since: int) -> list[object]:
    """Which of these may be one another, or something made before `since`. It settles as a loop is read again."""
    parts = list(within(values))
    older = [({origin for origin in part._origins if origin < since}, part._is_ndarray) for part in parts]
    return [*older, *(a._origins.isdisjoint(b._origins) for a, b in itertools.combinations(parts, 2))]
