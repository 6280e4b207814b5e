"""Assigns to every element of a row or a slice. As in NumPy, the whole right side is read before anything is stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Message, Space, Value
from kernelpy.ir.traversal import instructions
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.rows.overlap import Hazard, hazards
from kernelpy.lang.scalars import Scalar, as_python, describe, typed, updating
from kernelpy.lang.tracer import current
from kernelpy.lang.views.allocation import is_small
from kernelpy.lang.views.choices import Chosen
from kernelpy.lang.views.computed import SCRATCH_HINT, kept
from kernelpy.lang.views.shapes import Offsets, Rearranged, element_of, every_element, is_array, require_fit

Operator = Callable[[Any, Any], Any]

_OVERLAP = "the right side overlaps the left in a way that needs a copy"


class Masked(NamedTuple):
    """The target `array[mask]`."""

    array: ArrayView
    mask: ArrayView


def assign(place: ArrayView | Masked, source: Any, operator: Operator | None = None) -> None:
    """`place[...] = source`, or the augmented assignment by `operator`."""

    def store(array: ArrayView, offsets: Offsets, value: Any) -> None:
        if operator:
            _update(array, array.element_at(offsets), operator, updating(array.dtype, value))
        else:
            array.store(array.element_at(offsets), value)

    def store_if(array: ArrayView, offsets: Offsets, is_on: Scalar) -> None:
        with current().when(is_on.value):
            store(array, offsets, source)

    if getattr(source, "shape", ()) and (isinstance(place, Masked) or not is_array(source)):
        hint = "Write x[:] = np.where(mask, new, x)." if is_array(source) else "Use kp.tile.store(array, origin, tile)."
        raise CompileError(f"{describe(source)} cannot be assigned to these elements", hint)
    if isinstance(place, Masked):
        _for_each_element(place.array, place.mask, store_if)
    else:
        _for_each_element(place, source, store)


def _for_each_element(place: ArrayView, source: Any, store: Callable[[ArrayView, Offsets, Any], None]) -> None:
    """Calls `store` with each element of `source`, in an order in which none is overwritten before it is read."""
    b = current()
    if is_array(source):
        if source.ndim > place.ndim:
            axes = "1 axis" if source.ndim == 1 else f"{source.ndim} axes"
            wanted = f"one with {place.ndim}" if place.ndim else "a single element"
            raise CompileError(f"an array with {axes} does not fit {wanted}", source._HINT)
        require_fit(source, place)

    def step(source: Any, offsets: Offsets) -> None:
        store(place, offsets, element_of(source, offsets))

    def loop(source: Any = source, is_backward: bool = False) -> None:
        with every_element(place.lengths, is_backward) as offsets:
            step(source, offsets)

    with b.history.one_step():
        with b.inside(iteration := Block()):
            step(source, offsets := tuple(Value(length.dtype) for length in place.lengths))
        found = hazards(iteration, offsets) if is_array(source) else []
        match list({hazard.lead for hazard in found}):
            case [] | [1]:
                loop()
            case [-1]:
                loop(is_backward=True)
            case [tuple() as terms]:
                with b.when(typed(sum(as_python(value) * factor for value, factor in terms) >= 0)) as branch:
                    loop()
                with b.inside(branch.otherwise):
                    loop(is_backward=True)
            case _:
                _through_a_copy(loop, source, found)


def require_unwritten(place: ArrayView, time: int) -> None:
    """Python reads an element before the right side of its update, but that of a virtual array is read after."""
    with current().inside(reading := Block()):
        place.load(place.element(()))
    read = {instr.buffer for instr in instructions(reading) if instr.op is ops.LOAD}
    if written := current().history.written_since(time, read):
        raise CompileError(f"the right side of this update writes {written.name} too", "Compute it first.")


def _through_a_copy(loop: Callable[..., None], source: ArrayView, found: Sequence[Hazard]) -> None:
    b = current()
    if not all(hazard.branches or hazard.pairs for hazard in found):
        return loop(kept(source, _OVERLAP))
    overlaps = reduce(partial(b.emit, ops.OR), map(_happens, found))
    if not is_small(source.lengths, source.dtype):  # a copy that is seldom made is not worth much local memory
        message = Message(f"{_OVERLAP}, and is too long for one. {SCRATCH_HINT}", ValueError)
        b.emit(ops.CHECK, b.emit(ops.NOT, overlaps), target=message)
        return loop()
    with b.when(overlaps) as branch:
        loop(kept(source, _OVERLAP))
    with b.inside(branch.otherwise):
        return loop()


def _happens(hazard: Hazard) -> Value:
    b = current()
    sides = [test if side else b.emit(ops.NOT, test) for test, side in hazard.branches]
    return b.all_of([*sides, *(b.emit(ops.EQ, *pair) for pair in hazard.pairs)])


def _update(array: ArrayView, element: Offsets, operator: Operator, operand: Any) -> None:
    """The load and the store of an update must be of one buffer, in one block."""
    if isinstance(buffer := array.buffer, Rearranged):
        _update(buffer.base, buffer.in_base(element), operator, operand)
    elif isinstance(buffer, Chosen):
        for each in buffer.cases():
            _update(each, each.element_at(element), operator, operand)
    elif buffer.space is Space.LOCAL:
        array.store(element, operator(array.load(element), operand))
    else:
        old: Scalar = array.load(element)
        array.write(ops.UPDATE, element, old, operator(old, operand))
