"""An array that differs between the paths to a line, as after `a, b = b, a` in a loop.

A join carries it as numbers: which of some *forms* it has, and the indices and bounds that those leave open. Views of
one buffer share a form, so choosing between two rows of an array takes no branch. With several forms, each access does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Space, Value, const
from kernelpy.ir.ops import Effect, Op, Rule
from kernelpy.ir.types import DType, void
from kernelpy.lang.arrays import ArrayView, Handle, Pick
from kernelpy.lang.frames import Unreadable
from kernelpy.lang.scalars import Scalar, as_python, cast
from kernelpy.lang.slices import Span
from kernelpy.lang.tracer import current
from kernelpy.lang.views.computed import Computed
from kernelpy.lang.views.shapes import Rearranged, view_of
from kernelpy.lang.virtual import VirtualBuffer


class Chosen(VirtualBuffer):
    """`alternatives[which]`."""

    def __init__(self, name: str, which: Value, alternatives: Sequence[ArrayView]) -> None:
        b = current()
        self.which, self.alternatives = which, alternatives
        self.tests = [b.emit(ops.EQ, which, at) for at in range(len(alternatives) - 1)]
        shape = [self.select(lengths) for lengths in zip(*(each.lengths for each in alternatives), strict=True)]
        super().__init__(alternatives[0].dtype, name, shape)

    def select(self, values: Sequence[Value]) -> Value:
        result = values[-1]
        for test, value in zip(self.tests, values, strict=False):
            result = result if value is result else current().emit(ops.SELECT, test, value, result)
        return result

    def cases(self) -> Iterator[ArrayView]:
        """Each alternative, while instructions go to the branch that is taken for it."""
        b, rest = current(), current().block
        for test, alternative in zip(self.tests, self.alternatives, strict=False):
            with b.inside(rest), b.when(test) as branch:
                yield alternative
            rest = branch.otherwise
        with b.inside(rest):
            yield self.alternatives[-1]

    def emit(self, op: Op, args: tuple[Value, ...], dtype: DType) -> Value:
        b, rank, is_of_tile = current(), len(self.shape), op.rule is Rule.TILE
        if is_of_tile and not all(each.is_whole for each in self.alternatives):
            raise CompileError(
                "for a tile, only whole arrays can be chosen at run time", "Keep the index in a variable."
            )
        if op.effect is Effect.ATOMIC and any(each.buffer.space is Space.LOCAL for each in self.alternatives):
            raise CompileError(f"kp.{op}() needs a global or shared array, but {self.name} may be a local one")
        cell = None if dtype is void else b.declare(self.name, const(dtype, 0))
        for each in self.cases():
            each.handle.is_written |= op.effect is not Effect.LOAD
            own = args if is_of_tile else (*each.element_at(args[:rank]), *args[rank:])
            result = b.instruction(op, own, dtype, each.buffer)
            if cell:
                cell.shape = result.shape
                b.write(cell, result)
        return b.read(cell) if cell else result


@dataclass(frozen=True, eq=False)
class _Form:
    """`numbers` has an index, or a start, a step and a length, for each axis. None is one that a cell holds."""

    buffer: Buffer
    handle: Handle
    kept_axes: tuple[int, ...]
    numbers: tuple[Any, ...]

    @staticmethod
    def of(array: ArrayView) -> _Form:
        numbers = tuple(number if current().is_in_scope(number) else None for number in _numbers(array))
        return _Form(array.buffer, array.handle, tuple(array.spans), numbers)

    @property
    def key(self) -> tuple[Any, ...]:
        return self.buffer, id(self.handle), self.kept_axes

    def merged(self, other: _Form) -> _Form:
        return replace(
            self, numbers=tuple(a if a == b else None for a, b in zip(self.numbers, other.numbers, strict=True))
        )

    def view(self, numbers: Iterator[Any]) -> ArrayView:
        def term() -> Any:
            return as_python(number) if isinstance(number := next(numbers), Value) else number

        picks: list[Pick] = [
            Span(term(), term(), next(numbers)) if axis in self.kept_axes else next(numbers)
            for axis in range(len(self.buffer.shape))
        ]
        whole, view = ArrayView(self.buffer, None, self.handle), ArrayView(self.buffer, tuple(picks), self.handle)
        return whole if _numbers(view) == _numbers(whole) and view.ndim == whole.ndim else view


class ArraySlot:
    """The plan for an array at a join."""

    def __init__(self, name: str, forms: Sequence[_Form]) -> None:
        cell = partial(Cell, current().default_int, name)
        self.name, self.forms, self.which = name, forms, cell()
        self.cells = [{at: cell() for at, number in enumerate(form.numbers) if number is None} for form in forms]

    def layout(self) -> Any:
        return [(form.key, [*cells]) for form, cells in zip(self.forms, self.cells, strict=True)]

    def declare(self, array: Any) -> None:
        for cell in (self.which, *(cell for cells in self.cells for cell in cells.values())):
            current().emit(ops.DECLARE, const(cell.dtype, 0), target=cell)
        if isinstance(array, ArrayView):
            self.write(array)

    def write(self, array: ArrayView) -> None:
        b, keys, places = current(), [form.key for form in self.forms], []
        for each in _alternatives(array):
            places.append(const(self.which.dtype, place := keys.index(_Form.of(each).key)))
            for at, cell in self.cells[place].items():
                number = _numbers(each)[at]
                b.write(cell, cast(Scalar(number) if isinstance(number, Value) else number, cell.dtype).value)
        b.write(self.which, array.buffer.select(places) if isinstance(array.buffer, Chosen) else places[0])

    def read(self) -> ArrayView:
        b = current()
        views = [
            form.view(b.read(cells[at]) if at in cells else number for at, number in enumerate(form.numbers))
            for form, cells in zip(self.forms, self.cells, strict=True)
        ]
        return views[0] if len(views) == 1 else view_of(Chosen(self.name, b.read(self.which), views))


def plan(name: str, arrays: Sequence[ArrayView], old: Any = None, loop_start: int | None = None) -> Any:
    """How to carry these. In a loop, `old` is the plan that it was last read with."""
    b = current()
    if len(kinds := dict.fromkeys(f"{array.ndim}-D {array.dtype}" for array in arrays)) > 1:
        hint = "Arrays that differ between paths need one dtype and one rank."
        return Unreadable(f"is an array of {' or '.join(kinds)}, chosen at run time", hint)
    if sites := [array.buffer.origin.site for array in arrays if isinstance(array.buffer, Computed)]:
        return Unreadable("", "", dict.fromkeys(sites, "it differs between paths"))
    with b.inside([]):
        views = [each for array in arrays for each in _alternatives(array)]
    if any(isinstance(x.buffer, Rearranged) or any(getattr(pick, "shape", ()) for pick in x.picks) for x in views):
        return Unreadable("is a rearranged array, chosen at run time", "Choose first, and then transpose or gather.")
    if loop_start is not None and any(b.history.allocated.get(each.buffer, -1) > loop_start for each in views):
        hint = f"Make it before the loop, and assign its elements, as in {name}[:] = ..."
        return Unreadable("is an array that an earlier iteration made", hint)
    forms = {form.key: form for form in old.forms} if isinstance(old, ArraySlot) else {}
    for form in map(_Form.of, views):
        forms[form.key] = forms.get(form.key, form).merged(form)
    return ArraySlot(name.strip(), [*forms.values()])


def _alternatives(array: ArrayView) -> list[ArrayView]:
    """The same part of each array that it may be."""
    if not isinstance(array.buffer, Chosen):
        return [array]
    return [each.within(array) for each in array.buffer.alternatives]


def _numbers(array: ArrayView) -> list[Any]:
    """Each is an int or a value."""
    groups = ((pick.start, pick.step, pick.length) if isinstance(pick, Span) else (pick,) for pick in array.picks)
    return [number.value if isinstance(number, Scalar) else number for group in groups for number in group]
