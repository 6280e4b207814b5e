"""NumPy's structured arrays. A launch passes a view of each field, and a kernel indexes them all together."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.ir.nodes import const
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.scalars import describe, is_number
from kernelpy.lang.slices import Span
from kernelpy.lang.tracer import intrinsic
from kernelpy.lang.views.computed import elementwise
from kernelpy.lang.virtual import VirtualBuffer


class Records(tuple[Any, ...]):
    """Some records, or one if it has no axes. As in NumPy, either is a view.

    Each item is a field: an array with these axes and then its own, other records, or a number in a copy.
    """

    __slots__ = ()
    names: ClassVar[tuple[str, ...]]
    ndim: ClassVar[int]
    _DESCRIPTION: ClassVar[str]
    _HINT = "Take one field, as in p[i].x."
    _ATTRIBUTES = ("shape", "ndim", "size", "copy")

    @classmethod
    def _make(cls, fields: Iterable[Any]) -> Self:
        return tuple.__new__(cls, fields)

    @property
    def frame(self) -> ArrayView:
        """An array with these axes and no elements, which checks an index once for all the fields."""
        first = self[0].frame if isinstance(self[0], Records) else self[0]
        return ArrayView(
            VirtualBuffer(first.dtype, first.name.rpartition(".")[0] or first.name, first.lengths[: self.ndim])
        )

    def part(self, index: object) -> Any:
        """What `index` picks, without reading it."""
        if isinstance(index, str):
            if index not in self.names:
                hint = f"Its fields that hold numbers are {', '.join(self.names)}."
                raise CompileError(f"{self._DESCRIPTION} has no field {index!r}", hint)
            return self[self.names.index(index)]
        if not self.ndim:
            return self if index == () else self[index]  # type: ignore[call-overload]
        picked = self.frame.part(index)
        return self._mapped(lambda field: field.within(picked), self.ndim - picked.ndim)

    def item(self, index: object) -> Any:
        return loaded(self.part(index))

    def attribute(self, name: str) -> Any:
        if name not in self._ATTRIBUTES or (name in self.names and not self.ndim):
            return self.item(name)
        return self.copy if name == "copy" else getattr(self.frame, name) if self.ndim else getattr(np.empty(()), name)

    @intrinsic
    def copy(self) -> Records:
        return self._mapped(lambda field: elementwise(lambda number: number, field) if field.ndim else loaded(field), 0)

    def fields_with(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """Each field, and what assigning `value` gives it. As in NumPy, fields are paired by position."""
        if is_number(value):
            return [(field, value) for field in self]
        if not isinstance(value, tuple) or len(value) != len(self):
            count = f" of {len(value)}" if isinstance(value, tuple) else ""
            raise CompileError(
                f"a record of {len(self)} fields cannot be assigned {describe(value)}{count}", self._HINT
            )
        return zip(self, map(loaded, value), strict=True)

    def _mapped(self, function: Callable[[Any], Any], axes_lost: int) -> Records:
        fields = (each._mapped(function, axes_lost) if isinstance(each, Records) else function(each) for each in self)
        return records_type(self.names, self.ndim - axes_lost)._make(fields)


@cache
def records_type(names: tuple[str, ...], ndim: int) -> type[Records]:
    description = "a structured array" if ndim else "a record"
    return type("Records", (Records,), {"__slots__": (), "names": names, "ndim": ndim, "_DESCRIPTION": description})


def numeric_fields(dtype: np.dtype[Any]) -> tuple[str, ...]:
    """Those that a kernel can see. It leaves any others, such as strings, as they are."""

    def is_numeric(field: np.dtype[Any]) -> bool:
        return bool(numeric_fields(field)) if field.names else field.kind not in "OSUMm" and field.type is not np.void

    return tuple(name for name in dtype.names or () if is_numeric(dtype[name].base))


def records_of(dtype: np.dtype[Any], ndim: int, fields: Iterable[Any]) -> Records:
    """From a whole array for each field. The lengths that the dtype fixes become constants."""

    def with_constants(field: Any, shape: tuple[int, ...]) -> Any:
        if not (shape and isinstance(field, ArrayView)):
            return field
        own = (Span(0, 1, const(field.lengths[0].dtype, length)) for length in shape)
        return ArrayView(field.buffer, (*field.picks[:ndim], *own), field.handle)

    names = numeric_fields(dtype)
    return records_type(names, ndim)._make(map(with_constants, fields, (dtype[name].shape for name in names)))


def loaded(field: Any) -> Any:
    return field[()] if isinstance(field, ArrayView) and not field.ndim else field
