"""Carries variables across the points where control flow joins. It does the job of phi nodes, with cells.

    if c: y = 1         declare $y: f32
    else: y = x[i]  ->  if c: write $y, 1.0; else: write $y, x[i]
    f(y)                f(read $y)

Each path into a join is an `Edge`. A variable gets a *plan*, which has a cell for each number that differs between the
edges. The cell's type is the promotion of the values on them all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Cell, Const, broadcast, const
from kernelpy.ir.types import DType, f32, fixed, python_complex, python_float
from kernelpy.lang import aliases
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.frames import UNASSIGNED, Closure, Unreadable
from kernelpy.lang.guards import constant_key
from kernelpy.lang.iterables import RuntimeRange
from kernelpy.lang.promotion import joined_type, literal_const
from kernelpy.lang.scalars import Scalar, as_number, convert, describe, is_number, unify
from kernelpy.lang.streams import Stream
from kernelpy.lang.structs import are_alike, like
from kernelpy.lang.tracer import current
from kernelpy.lang.views import slots
from kernelpy.lang.views.slots import ArraySlot


@dataclass
class Edge:
    block: Block  # where its writes go
    variables: dict[str, Any]
    jump: Break | None = None  # ends the block, after the writes


@dataclass
class Slot:
    """The plan for a number. A tuple's plan is a tuple of plans, and a value that needs no cell is its own plan."""

    cell: Cell
    provisional: bool


def plan(name: str, values: Sequence[Any], before: Any = UNASSIGNED) -> Any:
    """How to carry a variable that has these `values` on the edges, and had the value `before` where they split."""
    first = values[0]
    if all(value is before for value in values):
        return before
    for value in values:
        if isinstance(value, Unreadable):
            return value
    if are_alike(values, first) and not _alike(values):
        earlier = before if are_alike([before], first) else [UNASSIGNED] * len(first)
        return _gathered(values, [plan(name, column, old) for old, *column in zip(earlier, *values, strict=True)])
    if _alike(values):
        return first
    if all(isinstance(value, ArrayView) for value in values):
        return slots.plan(name, values)
    if all(map(is_number, values)):
        numbers = [as_number(value) for value in values]
        try:
            dtype, provisional = unify(numbers, joined_type)
            shape = broadcast(*(number.value.shape for number in numbers if isinstance(number, Scalar)))
            for number in numbers:
                if not isinstance(number, Scalar):
                    literal_const(number, dtype)
        except CompileError as error:
            return Unreadable(f"has no one type here: {error.reason}", error.hint)
        return Slot(Cell(dtype, name, shape), provisional)
    kinds = list(dict.fromkeys(map(describe, values)))
    return Unreadable(
        f"is {' or '.join(kinds)} chosen at run time",
        "Only numbers, arrays, and tuples of one kind and length can differ between paths. Use each in its own branch.",
    )


def plan_loop_entry(name: str, value: Any) -> Any:
    """A first guess at how to carry a variable round a loop, from the value that it enters with."""
    if isinstance(value, tuple):
        return _gathered([value], [plan_loop_entry(name, item) for item in value])
    if not is_number(value):
        return value
    number = as_number(value)
    dtype, provisional = unify([number], joined_type)
    shape = number.value.shape if isinstance(number, Scalar) else ()
    provisional |= not isinstance(number, Scalar | bool)
    return Slot(Cell(fixed(dtype) if provisional and dtype.is_inexact else dtype, name, shape), provisional)


def replan(name: str, old: Any, values: Sequence[Any], loop_start: int) -> Any:
    """A plan that has cells wherever `old` has, widened to carry `values`."""
    if are_alike(values, old):
        parts = [replan(name, part, column, loop_start) for part, *column in zip(old, *values, strict=True)]
        return _gathered([old, *values], parts)
    if isinstance(old, Unreadable):
        return old
    if all(isinstance(value, ArrayView) for value in values) and any(value is not old for value in values):
        return slots.plan(name, values, old, loop_start)
    new = plan(name, values, old)
    if isinstance(old, Slot) and is_number(new):  # one constant on every edge, but the loop has read the cell
        return Slot(Cell(old.cell.dtype, name), provisional=False)
    if isinstance(old, Slot) and isinstance(new, Slot):
        # The loop's own guess says nothing about whether an enclosing loop is still guessing.
        is_guess_outside = isinstance(values[0], Scalar) and values[0].provisional
        if new.provisional and new.cell.dtype.real is f32 and not is_guess_outside:  # it met only Python's numbers
            new.cell.dtype = python_complex if new.cell.dtype.is_complex else python_float
        new.provisional &= is_guess_outside
    return new


def _gathered(models: Sequence[Any], parts: list[Any]) -> Any:
    if unreadable := next((part for part in parts if isinstance(part, Unreadable)), None):
        return unreadable
    kind = type(models[0]) if hasattr(models[0], "_make") else tuple
    if issubclass(kind, aliases.Shared):  # a row that no path changed is not the plan's own to mark
        parts = [tuple.__new__(type(part), part) if isinstance(part, tuple) else part for part in parts]
    return aliases.same_object(tuple.__new__(kind, parts), models)


def layout(of: Any) -> Any:
    """Equal for plans that carry a variable in the same way."""
    if isinstance(of, tuple):
        return tuple(map(layout, of))
    if isinstance(of, ArraySlot):
        return of.layout()
    return (of.cell.dtype, of.cell.shape) if isinstance(of, Slot) else isinstance(of, Unreadable)


def settle(of: Any, model: Any) -> None:
    """Copies from a plan of the same layout which cells are still provisional, and the origins of its vectors."""
    if isinstance(of, Slot):
        of.provisional = model.provisional
    elif isinstance(of, ArraySlot):
        of.loop_start = model.loop_start
    elif isinstance(of, tuple):
        aliases.same_object(of, [model])
        for pair in zip(of, model, strict=True):
            settle(*pair)


def declare(of: Any, value: Any = UNASSIGNED) -> None:
    if isinstance(of, Slot):
        dtype: DType = of.cell.dtype
        initial = const(dtype, 0) if value is UNASSIGNED else convert(as_number(value), dtype)
        current().emit(ops.DECLARE, initial, target=of.cell)
    elif isinstance(of, ArraySlot):
        of.declare(value)
    elif isinstance(of, tuple):
        for position, part in enumerate(of):
            declare(part, value if value is UNASSIGNED else value[position])


def write(of: Any, value: Any) -> None:
    if isinstance(of, Slot):
        current().write(of.cell, convert(as_number(value), of.cell.dtype))
    elif isinstance(of, ArraySlot):
        of.write(value)
    elif isinstance(of, tuple):
        for pair in zip(of, value, strict=True):
            write(*pair)


def read(of: Any) -> Any:
    if isinstance(of, Slot):
        value = current().read(of.cell)
        value.name = of.cell.name
        return Scalar(value, of.provisional)
    if isinstance(of, ArraySlot):
        return of.read()
    return aliases.same_object(like(of, map(read, of)), [of]) if _has_cells(of) else of


def open_join(edges: Sequence[Edge], before: Mapping[str, Any]) -> dict[str, Any]:
    """Declares cells for the variables in `before`, writes them on each edge, and returns the plans."""
    plans = {
        name: plan(name, [edge.variables.get(name, UNASSIGNED) for edge in edges], old) for name, old in before.items()
    }
    slots.share_selectors(plans, [edge.variables for edge in edges])
    for name, old in before.items():
        values, new = [edge.variables.get(name, UNASSIGNED) for edge in edges], plans[name]
        if _has_cells(new):
            initial = old if any(value is old for value in values) else UNASSIGNED
            declare(new, initial)
            for edge, value in zip(edges, values, strict=True):
                if value is not initial:
                    with current().inside(edge.block):
                        write(new, value)
    return plans


def close(edges: Sequence[Edge]) -> None:
    for edge in edges:
        if edge.jump is not None:
            edge.block.append(edge.jump)


def _has_cells(of: Any) -> bool:
    return isinstance(of, Slot | ArraySlot) or (isinstance(of, tuple) and any(map(_has_cells, of)))


def _alike(values: Sequence[Any]) -> bool:
    """Whether these are all the same thing, and one that means the same outside the block that made it."""
    return all(map(_is_scope_independent, values)) and len({_identity(value) for value in values}) == 1


def _identity(value: Any) -> Any:
    if isinstance(value, Scalar):
        return value.value
    return constant_key(value), *(part._origins for part in aliases.within(value))


def _is_scope_independent(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_scope_independent, value))
    if isinstance(value, Scalar):
        return isinstance(value.value, Const)
    return value.is_whole if isinstance(value, ArrayView) else not isinstance(value, Closure | RuntimeRange | Stream)
