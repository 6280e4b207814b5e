"""Carries an array across a join, as numbers: which of some *forms* it has, and the indices that those leave open.

Views of one buffer share a form, so choosing between two rows of an array takes no branch.

An array that a loop makes, as in `y = y + step`, has the same buffer in every iteration. So it is carried as a number
is in a cell: copied out at the end of an iteration, and copied into a new array at the start of the next.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Const, Value, const, constants
from kernelpy.lang.arrays import ArrayView, Handle, Pick
from kernelpy.lang.frames import Unreadable
from kernelpy.lang.scalars import Scalar, as_python, cast
from kernelpy.lang.slices import Span
from kernelpy.lang.tracer import current
from kernelpy.lang.views.allocation import new_buffer
from kernelpy.lang.views.choices import Chosen, Selector, alternatives
from kernelpy.lang.views.computed import Computed
from kernelpy.lang.views.shapes import Rearranged, every_element, view_of


@dataclass(frozen=True, eq=False)
class _Form:
    """`numbers` has an index, or a start, a step and a length, for each axis. None is one that a cell holds."""

    buffer: Buffer
    handle: Handle
    kept_axes: tuple[int, ...]
    numbers: tuple[Any, ...]
    is_copy: bool  # then the buffer is the slot's own

    def merged(self, other: _Form) -> _Form:
        pairs = zip(self.numbers, other.numbers, strict=True)
        return replace(self, numbers=tuple(a if a == b else None for a, b in pairs))

    def view(self, numbers: Iterator[Any]) -> ArrayView:
        def term() -> Any:
            return as_python(number) if isinstance(number := next(numbers), Value) else number

        picks: list[Pick] = []
        for axis, whole in enumerate(self.buffer.shape):
            picks.append(pick := Span(term(), term(), next(numbers)) if axis in self.kept_axes else next(numbers))
            if isinstance(pick, Span) and pick.length is not whole and not isinstance(pick.length, Const):
                current().between.setdefault(pick.length, (None, whole))
        every, view = ArrayView(self.buffer, None, self.handle), ArrayView(self.buffer, tuple(picks), self.handle)
        return every if view.ndim == every.ndim and _numbers(view) == _numbers(every) else view


class ArraySlot:
    """The plan for an array at a join. It copies those that were allocated after the time `loop_start`."""

    def __init__(self, name: str, views: Sequence[ArrayView], old: Any, loop_start: float) -> None:
        self.name, self.loop_start = name, loop_start
        self.forms: dict[Hashable, _Form] = dict(old.forms) if isinstance(old, ArraySlot) else {}
        self.why_read_only: str = old.why_read_only if isinstance(old, ArraySlot) else ""
        for view in views:
            numbers = tuple(number if current().is_in_scope(number) else None for number in _numbers(view))
            is_copy = is_made_after(view, loop_start)
            buffer = _like(view.buffer) if is_copy else view.buffer
            form = _Form(buffer, view.handle, tuple(view.spans), numbers, is_copy)
            self.forms[self._key(view)] = self.forms.get(self._key(view), form).merged(form)
        cell = partial(Cell, current().default_int, name)
        self.selector = Selector(name, len(self.forms))
        self.follows: int | None = (
            None  # the position in the join of the slot that writes the selector, if another does
        )
        self.cells = {
            key: {at: cell() for at, number in enumerate(form.numbers) if number is None}
            for key, form in self.forms.items()
        }

    @property
    def has_copies(self) -> bool:
        return any(form.is_copy for form in self.forms.values())

    def layout(self) -> Any:
        return [(key, [*cells]) for key, cells in self.cells.items()], bool(self.why_read_only), self.follows

    def declare(self, array: Any) -> None:
        for cell in (
            *[self.selector.cell] * (self.follows is None),
            *(cell for cells in self.cells.values() for cell in cells.values()),
        ):
            current().emit(ops.DECLARE, const(cell.dtype, 0), target=cell)
        if isinstance(array, ArrayView):
            self.write(array)

    def write(self, array: ArrayView) -> None:
        b, views = current(), alternatives(array)
        cases = array.buffer.cases() if isinstance(array.buffer, Chosen) else views
        if self.follows is None:
            numbers = [const(b.default_int, place) for place in self.written_for(array)[1]]
            b.write(
                self.selector.cell, array.buffer.select(numbers) if isinstance(array.buffer, Chosen) else numbers[0]
            )
        for view, _ in zip(views, cases, strict=True):
            key = self._key(view)
            for at, cell in self.cells[key].items():
                number = _numbers(view)[at]
                b.write(cell, cast(Scalar(number) if isinstance(number, Value) else number, cell.dtype).value)
            if self.forms[key].is_copy:
                _copy(view, self.forms[key].buffer)

    def written_for(self, array: Any) -> tuple[Selector | None, tuple[int, ...]]:
        """What its selector gets: one of these numbers, by another selector."""
        places = tuple([*self.forms].index(self._key(view)) for view in _views_in(array))
        return array.buffer.selector if isinstance(array.buffer, Chosen) else None, places

    def read(self) -> ArrayView:
        b, views = current(), list[ArrayView]()
        for form, cells in zip(self.forms.values(), self.cells.values(), strict=True):
            view = form.view(b.read(cells[at]) if at in cells else number for at, number in enumerate(form.numbers))
            if form.is_copy:
                with b.when(self.selector.tests()[len(views)]):
                    view = _copy(view, _like(form.buffer))
                b.history.read_only |= {view.buffer: self.why_read_only} if self.why_read_only else {}
            views.append(view)
        return views[0] if len(views) == 1 else view_of(Chosen(self.name, self.selector, views))

    def _key(self, view: ArrayView) -> Hashable:
        is_copy = is_made_after(view, self.loop_start)
        return view.buffer.shape if is_copy else (view.buffer, id(view.handle)), tuple(view.spans)


def plan(name: str, arrays: Sequence[ArrayView], old: Any = None, loop_start: float = math.inf) -> Any:
    """How to carry these. In a loop, `old` is the plan that it was last read with."""
    b = current()
    if len(kinds := dict.fromkeys(f"{array.ndim}-D {array.dtype}" for array in arrays)) > 1:
        hint = "Arrays that differ between paths need one dtype and one rank."
        return Unreadable(f"is an array of {' or '.join(kinds)}, chosen at run time", hint)
    if sites := [array.buffer.origin.site for array in arrays if isinstance(array.buffer, Computed)]:
        return Unreadable("", "", dict.fromkeys(sites, "it differs between paths"))
    views = _views_in(tuple(arrays))
    if any(isinstance(x.buffer, Rearranged) or any(getattr(pick, "shape", ()) for pick in x.picks) for x in views):
        return Unreadable("is a rearranged array, chosen at run time", "Choose first, and then transpose or gather.")
    # Copies are made only if the next iteration reads the variable.
    if any(is_made_after(view, loop_start) for view in views) and (site := (b.where, name)) not in b.history.copied:
        return Unreadable("", "", {site: "the next iteration reads it"})
    return ArraySlot(name.strip(), views, old, loop_start)


def share_selectors(plans: Mapping[str, Any], edges: Sequence[Mapping[str, Any]]) -> None:
    """Selectors that get the same number on every edge become one. So swapped arrays never seem to be the same."""
    if not any(slot for of in plans.values() for slot in _slots_in(of, of)):
        return
    rows = ([pair for name, of in plans.items() for pair in _slots_in(of, variables[name])] for variables in edges)
    leaders: dict[Hashable, tuple[int, ArraySlot]] = {}
    for position, column in enumerate(zip(*rows, strict=True)):
        slot = column[0][0]
        writes = len(slot.forms), *(slot.written_for(array) for _, array in column)
        at, leader = leaders.setdefault(writes, (position, slot))
        if leader is not slot:
            slot.selector, slot.follows = leader.selector, at


def protect_shared(plans: Mapping[str, Any], edges: Sequence[Mapping[str, Any]], loop_start: float) -> list[Buffer]:
    """A copy no longer changes with the other names of its array, so such an array may not change. Returns them."""
    found: list[Buffer] = []
    for name, variables in itertools.product(plans, edges):
        for slot, array in _slots_in(plans[name], variables[name]):
            held = Counter(view.buffer for view in _views_in(tuple(variables.values())))
            own = [view.buffer for view in _views_in(array) if is_made_after(view, loop_start)]
            if shared := [buffer for buffer in own if held[buffer] > 1 or buffer in current().history.read_only]:
                slot.why_read_only = f"a loop carries it as {name}, and under another name too"
                found += shared
    return found


def has_copies(of: Any) -> bool:
    return any(slot.has_copies for slot, _ in _slots_in(of, of))


def is_made_after(view: ArrayView, time: float) -> bool:
    return current().history.allocated.get(view.buffer, -1) > time


def _slots_in(of: Any, value: Any) -> Iterator[tuple[ArraySlot, Any]]:
    if isinstance(of, ArraySlot):
        yield of, value
    elif isinstance(of, tuple):
        for pair in zip(of, value, strict=True):
            yield from _slots_in(*pair)


def _views_in(value: Any) -> list[ArrayView]:
    if isinstance(value, tuple):
        return [view for item in value for view in _views_in(item)]
    with current().inside([]):
        return alternatives(value) if isinstance(value, ArrayView) else []


def _like(buffer: Buffer) -> Buffer:
    return new_buffer(buffer.dtype, constants(buffer.shape))


def _copy(view: ArrayView, buffer: Buffer) -> ArrayView:
    """The same part of another buffer, with the same elements."""
    copy = ArrayView(buffer, None if view.is_whole else view.picks)
    with every_element(view.lengths) as offsets:
        copy.store(copy.element_at(offsets), view.load(view.element_at(offsets)))
    return copy


def _numbers(array: ArrayView) -> list[Any]:
    """Each is an int or a value."""
    groups = ((pick.start, pick.step, pick.length) if isinstance(pick, Span) else (pick,) for pick in array.picks)
    return [number.value if isinstance(number, Scalar) else number for group in groups for number in group]
