"""What a `for` loop can run over: a count known at run time, or items known at compile time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Message, Value
from kernelpy.ir.types import fixed
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.costly_calls import check_range
from kernelpy.lang.promotion import joined_type
from kernelpy.lang.records import Records, loaded
from kernelpy.lang.scalars import Scalar, apply, as_number, constant_int, convert, describe, is_number, typed, unify
from kernelpy.lang.tables import captured
from kernelpy.lang.tracer import current, intrinsic
from kernelpy.lang.views.allocation import pinned


@dataclass(frozen=True, eq=False)
class RuntimeRange:
    """`item(index)` for each index in `range(start, stop, step)`."""

    _DESCRIPTION = "a run-time range"

    start: Any
    stop: Any
    step: Any = 1
    item: Callable[[Scalar], Any] = lambda index: index

    def __bool__(self) -> bool:
        raise CompileError(f"{self._DESCRIPTION} is neither true nor false", "Compare its bounds.")

    def is_known(self) -> bool:
        bounds = self.start, self.stop, self.step
        return all(not isinstance(bound, Scalar) or isinstance(bound.value, Const) for bound in bounds)

    def count(self) -> Any:
        if self._is_from_zero():
            return apply(ops.MAX, self.stop, 0)
        self.bounds()
        return apply(ops.MAX, -((self.start - self.stop) // self.step), 0)

    def at(self, position: Any) -> Any:
        return self.item(position if self._is_from_zero() else self.start + position * self.step)

    def _is_from_zero(self) -> bool:
        return type(self.start) is type(self.step) is int and (self.start, self.step) == (0, 1)

    def bounds(self) -> list[Value]:
        numbers = [as_number(bound) for bound in (self.start, self.stop, self.step)]
        dtype, _ = unify([*numbers, 0], joined_type)
        if not dtype.is_integer:
            raise CompileError(f"range() needs integers, but one of these is {fixed(dtype)}", "Cast it with int(...).")
        values = [convert(number, current().python_type(fixed(dtype))) for number in numbers]
        message = Message("the step of range() is zero", ValueError)
        current().emit(ops.CHECK, current().emit(ops.NE, values[2], 0), target=message)
        return values


def as_runtime_range(iterable: Any) -> RuntimeRange | None:
    if isinstance(iterable, range):
        return RuntimeRange(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, ArrayView):
        return RuntimeRange(0, iterable.length(), item=iterable.__getitem__)
    if isinstance(iterable, Records) and iterable.ndim:
        return RuntimeRange(0, iterable.frame.length(), item=iterable.part)
    return iterable if isinstance(iterable, RuntimeRange) else None


def items_of(iterable: Any) -> tuple[Any, ...]:
    """The items of something that is unrolled or unpacked."""
    counted = as_runtime_range(iterable)
    if counted is not None:
        if isinstance(iterable, ArrayView):
            counted = replace(counted, stop=pinned(iterable.lengths[0]) or counted.stop)
        what = f"this unrolls {describe(iterable)}, whose length"
        hint = "Write a plain `for` loop, or take the length from a literal, a global or a kp.Const parameter."
        indices = range(*(constant_int(bound, what, hint) for bound in (counted.start, counted.stop, counted.step)))
        check_range(indices)
        current().budget.spend_on_items(len(indices))
        return tuple(map(counted.item, indices))  # type: ignore[arg-type]
    if isinstance(iterable, Records):
        return tuple(map(loaded, iterable))
    if not isinstance(iterable, tuple | list | dict | str):
        raise CompileError(f"{describe(iterable)} has no items", "Use a range, a tuple or an array.")
    limits.ITEMS.check(len(iterable))
    current().budget.spend_on_items(len(iterable))
    items = iterable if isinstance(iterable, tuple) else current().guards.observe(tuple, iterable)
    return tuple(captured(item, "an item") for item in items)


@intrinsic
def unroll(iterable: Iterable[Any]) -> tuple[Any, ...]:
    """Repeats a loop's body for each item at compile time, so that the loop variable is a constant."""
    return items_of(iterable)


def range_(*bounds: Any) -> range | RuntimeRange:
    if not any(isinstance(as_number(bound), Scalar) for bound in bounds):
        return range(*bounds)
    if len(bounds) > 3:
        raise TypeError("range() takes at most 3 arguments")
    return RuntimeRange(0, bounds[0]) if len(bounds) == 1 else RuntimeRange(*bounds)


def reversed_(iterable: Any) -> Any:
    if isinstance(iterable, range):
        return iterable[::-1]
    counted = as_runtime_range(iterable)
    if counted is None:
        return items_of(iterable)[::-1]
    if constant_int(counted.step, "the step of a reversed range") != 1:
        raise CompileError("reversed() needs a range with a step of 1", "Write the range with a negative step.")
    first, stop = counted.start, counted.stop
    return RuntimeRange(first, stop, item=lambda index: counted.item(stop - 1 - (index - first)))


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    counted = as_runtime_range(iterable)
    if counted is None:
        return tuple((start + position, item) for position, item in enumerate(items_of(iterable)))
    first, step = counted.start, counted.step
    return RuntimeRange(first, counted.stop, step, lambda index: (start + (index - first) // step, counted.item(index)))


def zip_(*iterables: Any, strict: bool = False) -> Any:
    counted: list[Any] = list(map(as_runtime_range, iterables))
    are_arrays = not strict and all(isinstance(iterable, ArrayView) for iterable in iterables)
    if not counted or None in counted or (not are_arrays and all(each.is_known() for each in counted)):
        return tuple(zip(*map(items_of, iterables), strict=strict))
    count, *others = (each.count() for each in counted)
    for other in others:
        if strict:
            current().emit(ops.CHECK, typed(count == other), target=Message("zip() has unequal lengths", ValueError))
        count = apply(ops.MIN, count, other)
    return RuntimeRange(0, count, item=lambda index: tuple(each.at(index) for each in counted))


def length(sized: Any) -> Any:
    if isinstance(sized, Records) and sized.ndim:
        return sized.frame.length()
    if isinstance(sized, ArrayView):
        return sized.length()
    if is_number(sized) or isinstance(sized, RuntimeRange):
        raise CompileError(f"{describe(sized)} has no length")
    return len(sized) if isinstance(sized, tuple) else current().guards.observe(len, sized)
