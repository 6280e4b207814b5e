"""Expressions on arrays. Each element is computed where it is loaded, unless that would not be what Python means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Value
from kernelpy.ir.ops import Op
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import fixed
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.history import CopyNeeded, Origin
from kernelpy.lang.scalars import Scalar, describe, value_of
from kernelpy.lang.tracer import current
from kernelpy.lang.views.allocation import allocate, is_small
from kernelpy.lang.views.shapes import Offsets, broadcast, element_of, every_element, is_array, view_of
from kernelpy.lang.virtual import VirtualBuffer

Element = Callable[[Offsets], Any]

SCRATCH_HINT = "Write a loop over the elements, or keep them in an array argument that has a row for each thread."


class Computed(VirtualBuffer):
    def __init__(self, lengths: Sequence[Value], element: Element, operands: Sequence[Any]) -> None:
        b = current()
        inner = (x.buffer.depth for x in operands if is_array(x) and isinstance(x.buffer, Computed))
        self.depth: int = 1 + max(inner, default=0)
        limits.NESTING.check(b.budget.nesting + self.depth)
        self._element, self._where = element, b.where
        self._last: tuple[Block, Offsets, Value] | None = None
        with b.inside(trial := Block()):
            sample = self._compute(tuple(Value(length.dtype) for length in lengths))
        if sample.shape:
            raise CompileError(f"an array cannot be combined with {describe(Scalar(sample))}", "Load it as a tile.")
        super().__init__(fixed(sample.dtype), "this array", lengths)
        read = {instr.target for instr in instructions(trial) if isinstance(instr.target, Buffer)}
        self.origin = Origin((b.where, self.depth), b.history.now(), read)

    def access(self, op: Op, element: Offsets, values: tuple[Value, ...]) -> Value:
        b = current()
        if op is not ops.LOAD:
            raise CopyNeeded({self.origin.site: "it is changed in place"})
        b.history.note_use(self.origin)
        # Each step of a chain may use the one before twice, as in `d = d * d`.
        if not (self._last and self._last[0] is b.block and self._last[1] == element):
            self._last = b.block, element, self._compute(element)
        return self._last[2]

    def _compute(self, offsets: Offsets) -> Value:
        b = current()
        b.budget.spend(1)
        outer, b.where = b.where, self._where
        try:
            return value_of(self._element(offsets))
        finally:
            b.where = outer


def computed(lengths: Sequence[Value], element: Element, operands: Sequence[Any], is_costly: bool = False) -> ArrayView:
    """The array of `element(offsets)`. A costly one is kept if it is small, so that it is computed only once."""
    buffer = Computed(lengths, element, operands)
    reason = current().history.copied.get(buffer.origin.site)
    if reason is None and not (is_costly and is_small(lengths, buffer.dtype)):
        return view_of(buffer)
    return kept(view_of(buffer), f"this needs a local array, since {reason}")


def view_or_copy(view: ArrayView, user: str) -> ArrayView:
    """For what NumPy makes one or the other, by the strides. It is an error if that would make a difference."""
    buffer = Computed(view.lengths, lambda offsets: element_of(view, offsets), [view])
    if reason := current().history.copied.get(buffer.origin.site):
        problem = f"in NumPy, {user} may give a view or a copy, and that matters here, since {reason}"
        raise CompileError(problem, "Write .copy() first, or index the array itself.")
    return view_of(buffer)


def kept(array: ArrayView, problem: str) -> ArrayView:
    """A local array with the same elements."""
    copy = allocate(array.lengths, array.dtype, problem, SCRATCH_HINT)
    with every_element(array.lengths) as offsets:
        copy.store(offsets, element_of(array, offsets))
    return copy


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of each element, with broadcasting."""
    lengths = broadcast(*filter(is_array, operands))

    def result(offsets: Offsets) -> Any:
        return function(*(element_of(operand, offsets) for operand in operands))

    try:
        return computed(lengths, lambda offsets: _single(result(offsets)), operands)
    except _SeveralResults as several:
        parts = range(several.args[0])
        return tuple(computed(lengths, lambda at, part=part: result(at)[part], operands) for part in parts)  # type: ignore[misc]


class _SeveralResults(Exception):
    """As `divmod` has."""


def _single(result: Any) -> Any:
    if type(result) is tuple:
        raise _SeveralResults(len(result))
    return result


def gathered(array: ArrayView, index: tuple[Any, ...]) -> ArrayView:
    """`array[index]`, where one item is an array of integers."""
    places = [at for at, item in enumerate(index) if not isinstance(item, slice)]
    (at, indices), *others = [(at, item) for at, item in enumerate(index) if is_array(item)]
    if not indices.dtype.is_integer:
        hint = "A mask must be the whole index, and have the shape of the array."
        raise CompileError(f"an array of indices must hold integers, but this holds {indices.dtype}", hint)
    if others or places[-1] - places[0] >= len(places) or any(item is None or item is Ellipsis for item in index):
        raise CompileError("an index may have one array, with integers next to it and slices", "Index in two steps.")
    part, before = array.part((*index[:at], slice(None), *index[at + 1 :])), places[0]
    end = before + indices.ndim

    def element(offsets: Offsets) -> Any:
        rest: Any = part.part((*[slice(None)] * before, element_of(indices, offsets[before:end])))
        return rest.load(rest.element_at((*offsets[:before], *offsets[end:])))

    return computed((*part.lengths[:before], *indices.lengths, *part.lengths[before + 1 :]), element, (array, indices))
