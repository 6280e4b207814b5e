"""Arrays as kernel code sees them: indexing, with its bounds checks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.complex import as_written
from kernelpy.ir.nodes import Buffer, Const, Message, Value, const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, bool_, fixed, i32, is_python_int
from kernelpy.lang.aliases import same_object
from kernelpy.lang.promotion import common_type
from kernelpy.lang.scalars import (
    Number,
    Scalar,
    as_number,
    cast,
    convert,
    describe,
    is_complex,
    observed,
    require_range,
    select,
    typed,
    unify,
)
from kernelpy.lang.slices import Span
from kernelpy.lang.structs import are_alike, like
from kernelpy.lang.tracer import current


@dataclass
class Handle:
    """How the kernel reaches a buffer. An array that is passed twice has one buffer and two handles."""

    parameter: str = ""
    is_written: bool = False


Pick = Value | Span  # what a view keeps of one axis of its buffer: a checked index, or some elements


class ArrayView:
    """An array, or the part of one that indices and slices pick, as in `x[i]` or `x[a:b, 0]` of a matrix."""

    _DESCRIPTION = "an array"
    _HINT = "Index it, as in x[i], or reduce it, as in x.sum() or x.any()."
    _ATTRIBUTES = ("shape", "ndim", "size", "dtype")

    def __init__(self, buffer: Buffer, picks: tuple[Pick, ...] | None = None, handle: Handle | None = None) -> None:
        self.buffer = buffer = as_written(buffer)
        self.is_whole = picks is None
        self.picks = tuple(Span(0, 1, length) for length in buffer.shape) if picks is None else picks
        self.spans = {axis: pick for axis, pick in enumerate(self.picks) if isinstance(pick, Span)}
        self.handle = handle or Handle()

    @property
    def name(self) -> str:
        return self.handle.parameter or self.buffer.name

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Number, ...]:
        return tuple(span.count for span in self.spans.values())

    @property
    def lengths(self) -> tuple[Value, ...]:
        return tuple(span.length for span in self.spans.values())

    @property
    def ndim(self) -> int:
        return len(self.spans)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def length(self) -> Number:
        if not self.ndim:
            raise CompileError(f"{self.name} has no axes, so it has no length", "Read it as x[()].")
        return self.shape[0]

    def __getitem__(self, index: object) -> Scalar | ArrayView:
        part = self.part(index)
        return part if part.ndim else self.load(part.element(()))

    def __setitem__(self, index: object, value: object) -> None:
        self.store(self.element(index), value)

    def __repr__(self) -> str:
        return f"<{describe(self)}>" if (known := observed(self)) is None else repr(known)

    def __bool__(self) -> bool:
        raise CompileError("an array is neither true nor false", self._HINT)

    def part(self, index: object) -> ArrayView:
        """What `index` picks, without reading it. It has no axes if that is an element."""
        picks, (subject, lengths) = list(self.picks), self._described()
        for (axis, span), item in zip(self.spans.items(), self._items(index), strict=False):
            if not isinstance(item, slice):
                place = f"axis {axis} of {subject}, whose shape is {self._holes()}"
                picks[axis] = span.index(checked_index(item, span.length, place, lengths))
            elif any(bound is not None for bound in (item.start, item.stop, item.step)):
                picks[axis] = span.sliced(item)
        return ArrayView(self.buffer, tuple(picks), self.handle)

    def within(self, part: ArrayView) -> ArrayView:
        """What `part` picks of its own buffer, whose axes have the lengths of the first ones here."""
        picks = list(self.picks)
        for (axis, span), pick, whole in zip(self.spans.items(), part.picks, part.buffer.shape, strict=False):
            if not isinstance(pick, Span):
                picks[axis] = span.index(pick)
            elif pick.length is not whole or not pick.is_identity:
                picks[axis] = span.part(pick)
        return ArrayView(self.buffer, tuple(picks), self.handle)

    def element_at(self, offsets: Sequence[Value]) -> tuple[Value, ...]:
        """As `element`, for offsets that are known to be in range."""
        given = iter(offsets)
        return tuple(pick.index(next(given)) if isinstance(pick, Span) else pick for pick in self.picks)

    def element(self, index: object) -> tuple[Value, ...]:
        """Checked indices, one for every axis of the buffer."""
        part = self.part(index)
        if (subject := part._described()[0]) != self.name and part.ndim:
            raise CompileError(f"this is {subject}, and not one element", "Index each of its axes.")
        if part.ndim:
            raise self._rank_error(len(self.picks) - part.ndim)
        return tuple(pick for pick in part.picks if isinstance(pick, Value))

    def elements(self, shape: tuple[int, ...], subject: str) -> list[tuple[Value, ...]]:
        """All of them in C order, after a check that this view has the shape of `subject`, a vector or a matrix."""
        b, (name, lengths) = current(), self._described()
        if self.ndim != len(shape):
            raise CompileError(
                f"{subject} lies along the last {'axis' if len(shape) == 1 else 'two axes'} of an array, but "
                f"{self.name} has {len(self.picks)} and is indexed along {len(self.picks) - self.ndim}",
                "Index each of the others.",
            )
        needed, axes = ", ".join(map(str, shape)), [[pick] if isinstance(pick, Value) else [] for pick in self.picks]
        is_at_the_end = min(self.spans) == len(self.picks) - self.ndim
        rule = f"it must end in {needed}" if is_at_the_end else f"the axes that are left must have the lengths {needed}"
        problem = f"{name} has the shape {self._holes()}, but for {subject} {rule}"
        for (axis, span), wanted in zip(self.spans.items(), shape, strict=True):
            if not isinstance(span.length, Const):
                b.emit(ops.CHECK, b.emit(ops.EQ, span.length, wanted), *lengths, target=Message(problem, IndexError))
            elif span.length.value != wanted:
                raise CompileError(problem.format(*(getattr(each, "value", "?") for each in lengths)))
            axes[axis] = [span.index(const(span.length.dtype, at)) for at in range(wanted)]
        return list(itertools.product(*axes))

    def load(self, element: tuple[Value, ...]) -> Scalar:
        return Scalar(current().emit(ops.LOAD, *element, target=self.buffer))

    def store(self, element: tuple[Value, ...], value: object) -> None:
        self.write(ops.STORE, element, value)

    def write(self, op: Op, element: tuple[Value, ...], *values: object) -> Value:
        """Emits a store or an atomic."""
        self.handle.is_written = True
        return current().emit(op, *element, *map(self.storable, values), target=self.buffer)

    def access(self, op: Op, element: tuple[Value, ...], values: tuple[Value, ...]) -> Value:
        return self.load(element).value if op is ops.LOAD else self.write(op, element, *map(Scalar, values))

    def storable(self, value: object) -> Value:
        number = as_number(value)
        is_float = number.dtype.is_float if isinstance(number, Scalar) else isinstance(number, float)
        if is_complex(number) and not self.dtype.is_complex:
            reason = f"cannot store a complex number in {self.name}, which holds {self.dtype}"
            raise CompileError(reason, "Store its .real, .imag or abs().")
        if is_float and self.dtype.is_integer:
            raise CompileError(
                f"storing a float in {self.name}, which holds {self.dtype}, needs a cast",
                f"Write kp.{self.dtype}(...) to truncate it, or round(...) to round it.",
            )
        if self.dtype.is_integer:  # as `astype` does, a store wraps what has no more than 32 bits
            held = self.dtype if self.dtype.bits >= 32 else i32
            require_range(number, held.signed.min, held.max, f"for {self.name}, which holds {self.dtype}", held)
        return cast(number, self.dtype).value

    def _items(self, index: object) -> tuple[Any, ...]:
        """An index or a slice for each of the first axes."""
        given = index if isinstance(index, tuple) else (index,)
        dots = [at for at, item in enumerate(given) if item is Ellipsis]
        if len(dots) > 1 or any(item is None for item in given):
            raise CompileError("this index must be integers and slices, with at most one `...`")
        if len(given) - len(dots) > self.ndim:
            raise self._rank_error(len(self.picks) - self.ndim + len(given) - len(dots))
        if not dots:
            return given
        return *given[: dots[0]], *[slice(None)] * (self.ndim - len(given) + 1), *given[dots[0] + 1 :]

    def _described(self) -> tuple[str, tuple[Value, ...]]:
        """What a message calls this array, and the lengths that it shows."""
        whole = self.buffer.shape
        lengths = tuple(self.spans[axis].length if axis in self.spans else n for axis, n in enumerate(whole))
        return self.name if lengths == whole else f"a slice of {self.name}", lengths

    def _holes(self) -> str:
        """The shape, in a message."""
        rank = len(self.buffer.shape)
        return f"({', '.join(['{}'] * rank)}{',' * (rank == 1)})"

    def _rank_error(self, given: int) -> CompileError:
        rank = len(self.buffer.shape)
        return CompileError(
            f"{self.name} has {rank} {'axis' if rank == 1 else 'axes'}, but is indexed along {given}",
            "Give one index for each axis.",
        )


def pick(items: Sequence[Any], index: Scalar, subject: str = "a tuple") -> Any:
    """`items[index]` for a tuple of numbers, or of such tuples, and an index that is not known yet."""
    length = typed(len(items))
    if not items:
        raise CompileError("an empty tuple cannot be indexed")
    return _select_item(items, Scalar(checked_index(index, length, f"{subject} of length {{}}", (length,))))


def _select_item(items: Sequence[Any], index: Scalar) -> Any:
    if are_alike(items, items[0]):
        return same_object(like(items[0], [_select_item(column, index) for column in zip(*items, strict=True)]), items)
    numbers = [as_number(item) for item in items]
    dtype, _ = unify(numbers)
    result: Number = Scalar(convert(numbers[-1], dtype))
    for position, number in enumerate(numbers[:-1]):
        result = select(index == position, number, result)
    return result


def checked_index(item: object, length: Value, subject: str, details: tuple[Value, ...]) -> Value:
    """`item` as an offset from the start of an axis, in the type of `length`."""
    number = as_number(item)
    given = number.value.dtype if isinstance(number, Scalar) else fixed(common_type([], [number]))
    if given is bool_ or given.is_inexact:
        raise CompileError(f"an index must be an integer, but this is {describe(item)}", "Cast it with int(...).")
    b = current()
    wide = length.dtype if fixed(given).bits < length.dtype.bits else given
    if is_python_int(given):
        wide = b.python_type(fixed(wide))
    index, limit = convert(number, wide), b.cast(length, wide)
    if wide.kind == "u" or (isinstance(index, Const) and index.value >= 0):
        offset = index
    else:
        offset = b.emit(ops.WRAP, index, limit)
    message = Message(f"index {{}} is out of range for {subject}", IndexError)
    b.emit(ops.CHECK, b.emit(ops.IN_RANGE, offset, limit), index, *details, target=message)
    return b.cast(offset, length.dtype)
