"""Broadcasting, loops over every element, and views whose axes are rearranged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Message, Value, const, is_const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import bool_
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.scalars import as_python, cast
from kernelpy.lang.tracer import current
from kernelpy.lang.virtual import VirtualBuffer

Offsets = tuple[Value, ...]  # from the start of each axis of a view, and known to be inside it

_ONLY_CONSTANTS = "A kernel broadcasts only the axes that are missing, or that None adds."


def is_array(thing: object) -> bool:
    return isinstance(thing, ArrayView) and thing.ndim > 0


def is_mask_of(array: ArrayView, index: Any) -> bool:
    """If it is, this checks its shape."""
    if not (is_array(index) and index.dtype is bool_ and index.ndim == array.ndim):
        return False
    problem = f"a mask of shape {holes(index.lengths)} does not fit an array of shape {holes(array.lengths)}"
    for pair in zip(index.lengths, array.lengths, strict=True):
        equal(*pair, problem, (*index.lengths, *array.lengths))
    return True


def zero() -> Const:
    return const(current().default_int, 0)


def broadcast(*arrays: ArrayView) -> tuple[Value, ...]:
    """The lengths of the result, after a check that the arrays fit together."""
    lengths = max((array.lengths for array in arrays), key=len)
    for array in arrays:
        problem, shown = f"arrays of shapes {holes(lengths)} and {holes(array.lengths)} do not fit together", lengths
        extra = len(lengths) - array.ndim
        lengths = lengths[:extra] + tuple(
            b if is_const(a, 1) else a if is_const(b, 1) else equal(a, b, problem, (*shown, *array.lengths))
            for a, b in zip(lengths[extra:], array.lengths, strict=True)
        )
    return lengths


def require_fit(source: ArrayView, place: ArrayView) -> None:
    problem = f"an array of shape {holes(source.lengths)} does not fit one of shape {holes(place.lengths)}"
    for given, wanted in zip(source.lengths[::-1], place.lengths[::-1], strict=False):
        if not is_const(given, 1):
            equal(given, wanted, problem, (*source.lengths, *place.lengths))


def equal(a: Value, b: Value, problem: str, shown: Sequence[Value]) -> Value:
    """Checks that two lengths are, and gives the one that says more."""
    if isinstance(a, Const) and isinstance(b, Const) and a.value != b.value:
        raise CompileError(problem.format(*(getattr(length, "value", "?") for length in shown)), _ONLY_CONSTANTS)
    if a is not b:
        message = Message(f"{problem}. {_ONLY_CONSTANTS}", ValueError)
        current().emit(ops.CHECK, current().emit(ops.EQ, a, b), *shown, target=message)
    return b if isinstance(b, Const) else a


def holes(lengths: Sequence[Value]) -> str:
    return f"({', '.join(['{}'] * len(lengths))}{',' * (len(lengths) == 1)})"


def element_of(operand: Any, offsets: Offsets) -> Any:
    """The element that broadcasting pairs with these offsets. What is no array stands for itself."""
    if not is_array(operand):
        return operand
    own = zip(operand.lengths, offsets[len(offsets) - operand.ndim :], strict=True)
    return operand.load(operand.element_at([zero() if is_const(length, 1) else offset for length, offset in own]))


@contextmanager
def every_element(lengths: Sequence[Value], is_backward: bool = False) -> Iterator[Offsets]:
    """A nest of loops in C order, or in the reverse of that."""
    b, offsets = current(), list[Value]()
    with ExitStack() as loops:
        for length in lengths:
            last = b.emit(ops.SUB, length, 1) if is_backward else None
            index = loops.enter_context(b.counting(length, "element")).index
            offsets.append(index if last is None else b.emit(ops.SUB, last, index))
        yield tuple(offsets)


def view_of(buffer: VirtualBuffer) -> ArrayView:
    """It is never `is_whole`, since it means nothing outside the block that made it."""
    return ArrayView(buffer, ArrayView(buffer).picks)


class Rearranged(VirtualBuffer):
    """A view of `base`. `move` gives the offsets there of each element."""

    def __init__(self, base: ArrayView, lengths: Sequence[Value], move: Callable[[Offsets], Sequence[Value]]) -> None:
        super().__init__(base.dtype, base.name, lengths)
        self.base, self._move = base, move

    def in_base(self, element: Offsets) -> Offsets:
        return self.base.element_at(self._move(element))

    def access(self, op: Op, element: Offsets, values: tuple[Value, ...]) -> Value:
        return self.base.access(op, self.in_base(element), values)


def _with_axes(array: ArrayView, axes: Sequence[int | None]) -> ArrayView:
    """None is a new axis."""
    lengths = [const(current().default_int, 1) if axis is None else array.lengths[axis] for axis in axes]
    return view_of(Rearranged(array, lengths, lambda at: [at[axes.index(axis)] for axis in range(array.ndim)]))


def transposed(array: ArrayView) -> ArrayView:
    return array if array.ndim < 2 else _with_axes(array, range(array.ndim)[::-1])


def reshaped(array: ArrayView, lengths: Sequence[Value]) -> ArrayView:
    """A view of the elements in C order. The caller has checked that there are as many."""

    def move(offsets: Offsets) -> list[Value]:
        place: Any = 0
        for offset, length in zip(offsets, lengths, strict=True):
            place = place * as_python(length) + as_python(offset)
        moved = []
        for length in array.lengths[:0:-1]:
            moved.append(place % as_python(length))
            place //= as_python(length)
        return [cast(each, current().default_int).value for each in (place, *moved[::-1])][: array.ndim]

    return view_of(Rearranged(array, lengths, move))


def with_new_axes(array: ArrayView, index: tuple[Any, ...]) -> ArrayView:
    """`array[index]`, where some items are None."""
    others = tuple(item for item in index if item is not None)
    part, axes = array.part(others), list[int | None]()
    kept = iter(range(part.ndim))
    for item in index:
        if item is None:
            axes.append(None)
        elif isinstance(item, slice) or item is Ellipsis:
            axes += [next(kept) for _ in range(array.ndim - len(others) + 1 if item is Ellipsis else 1)]
    return _with_axes(part, [*axes, *kept])
