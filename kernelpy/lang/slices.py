"""What a slice keeps of an axis, by Python's rules, where the length and the bounds may be known only at run time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Message, Value
from kernelpy.ir.types import i32, is_python_int
from kernelpy.lang.scalars import Number, Scalar, apply, as_number, as_python, cast, describe, select, typed
from kernelpy.lang.tracer import current

GATHER_HINT = "To gather or scatter by tiles of indices, index every axis, as in x[rows, k + kp.tile.columns(n)]."


@dataclass(frozen=True, eq=False)
class Span:
    """The elements `start + k * step` of an array's axis, for each `k` below `length`."""

    start: Any  # a literal, or one of Python's integers at run time, as `step` is
    step: Any
    length: Value  # in the type of the array's indices

    @property
    def count(self) -> Any:
        """The length, as kernel code sees it."""
        return self.length.value if isinstance(self.length, Const) else as_python(self.length)

    @property
    def is_identity(self) -> bool:
        return _is(self.start, 0) and _is(self.step, 1)

    def index(self, offset: Value) -> Value:
        """Where an element of the span is in the array."""
        if self.is_identity:
            return offset
        return cast(self._place(as_python(offset)), offset.dtype).value

    def sliced(self, given: slice) -> Span:
        step, count = _step(given.step), self.count
        is_forward = step > 0
        first, last = select(is_forward, 0, -1), count - select(is_forward, 0, 1)

        def clamped(bound: Any, default: Number) -> Any:
            if bound is None:
                return default
            place = _integer(bound)
            if isinstance(place, Scalar):
                return select(place < 0, _most(_least(place, 0) + count, first), _least(place, last))
            return (
                _most(place + count, first) if place < 0 else 0 if place == 0 and _is(first, 0) else _least(place, last)
            )

        start = clamped(given.start, _choice(is_forward, first, last))
        if (
            _is(step, 1) and isinstance(given.start, int) and given.start >= 0
        ):  # past the end, the slice is empty anyway
            start = _integer(given.start)
        distance = clamped(given.stop, _choice(is_forward, last, first)) - start
        length = distance if _is(step, 1) else (distance - select(is_forward, 1, -1)) // step + 1
        length = cast(_most(length, 0), self.length.dtype).value
        current().between[length] = None, self.length
        return self.part(Span(start, step, length))

    def part(self, inner: Span) -> Span:
        """`inner` counts the elements of this span."""
        step = self.step if _is(inner.step, 1) else _integer(self.step * inner.step)
        return Span(self.start if _is(inner.start, 0) else self._place(inner.start), step, inner.length)

    def _place(self, offset: Any) -> Any:
        distance = offset if _is(self.step, 1) else offset * self.step
        return distance if _is(self.start, 0) else self.start + distance


def _step(given: Any) -> Any:
    step = 1 if given is None else _integer(given)
    if isinstance(step, Scalar):
        current().emit(ops.CHECK, typed(step != 0), target=Message("slice step cannot be zero", ValueError))
    elif step == 0:
        raise CompileError("slice step cannot be zero")
    return step


def _integer(given: Any) -> Any:
    """One of Python's. A literal is brought within the greatest length, which changes no slice."""
    number = as_number(given)
    if isinstance(number, Scalar) and isinstance(number.value, Const) and number.dtype.is_integer:
        number = number.value.value
    if isinstance(number, int):
        most = current().default_int.max
        return max(-most, min(int(number), most))
    if not isinstance(number, Scalar) or not number.dtype.is_integer or number.shape:
        reason = f"a slice's bounds must be single integers, but this is {describe(given)}"
        raise CompileError(reason, GATHER_HINT if getattr(number, "shape", ()) else "Cast a float with int(...).")
    if is_python_int(number.value.dtype):
        return Scalar(number.value)
    return as_python(cast(number, i32).value if number.dtype.bits < 32 else number.value)


def _is(number: Any, literal: int) -> bool:
    return isinstance(number, int) and number == literal


def _choice(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A literal stays one, so that the usual slices cost no arithmetic."""
    return select(condition, if_true, if_false) if isinstance(condition, Scalar) else if_true if condition else if_false


def _least(a: Any, b: Any) -> Any:
    return apply(ops.MIN, a, b) if isinstance(a, Scalar) or isinstance(b, Scalar) else min(a, b)


def _most(a: Any, b: Any) -> Any:
    return apply(ops.MAX, a, b) if isinstance(a, Scalar) or isinstance(b, Scalar) else max(a, b)
