"""Arrays that have an element, a row or a few channels for each thread, and indices that stay within them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpy.ir.types import DType
from kernelpy.testing.programs.arrays.plan import Axis, Plan, Span
from kernelpy.testing.programs.program import Fill
from kernelpy.testing.programs.reducible import optional


@dataclass(frozen=True)
class Field:
    name: str
    dtype: DType
    axes: tuple[Axis, ...]  # one for each of the grid's, with the place of this thread
    trailing: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]  # for each axis of the array, which of those above are flattened into it
    lengths: tuple[str, ...]

    @property
    def may_wrap(self) -> bool:
        """Whether a negative index counts from the end of its own axis."""
        return all(len(group) == 1 for group in self.groups)

    def at(self, *trailing: object, place: Sequence[str] = ()) -> str:
        indices = [*(place or [axis.position.text for axis in self.axes]), *map(str, trailing)]
        flattened = []
        for first, *rest in self.groups:
            text = indices[first]
            for axis in rest:
                text = f"{_operand(text)} * {self.lengths[axis]} + {_operand(indices[axis])}"
            flattened.append(text)
        return f"{self.name}[{', '.join(flattened)}]"

    def trailing_length(self, plan: Plan, axis: int = 0) -> str:
        group = (len(self.axes) + axis,)
        shapes = [f"{self.name}.shape[{self.groups.index(group)}]"] if group in self.groups else []
        return plan.length(self.trailing[axis], *shapes)


def _operand(text: str) -> str:
    return text if text.isalnum() else f"({text})"


def source(plan: Plan, dtype: DType, trailing: tuple[int, ...] = (), fill: Fill | None = None) -> Field:
    """An array to read. Threads may share an element."""
    axes = tuple(_moved(plan, axis, is_shared=True) if plan.chance(0.12) else axis for axis in plan.axes)
    return _field(plan, "src", dtype, axes, trailing, fill)


def output(plan: Plan, dtype: DType, trailing: tuple[int, ...] = ()) -> Field:
    """An array in which each thread has a place of its own."""
    axes = tuple(_moved(plan, axis, is_shared=False) if plan.chance(0.12) else axis for axis in plan.axes)
    return _field(plan, "out", dtype, axes, trailing, Fill.VARIED)


def _moved(plan: Plan, axis: Axis, is_shared: bool) -> Axis:
    (x, low, high), length, size = axis
    way = plan.pick("mirrored", "mirrored", "strided", "strided", "halved" if is_shared else "rolled")
    if way == "mirrored":
        return Axis(Span(f"{length} - 1 - {x}", size - 1 - high, size - 1 - low), length, size)
    if way == "halved":
        return Axis(Span(f"{x} // 2", low // 2, high // 2), length, size)
    if way == "rolled":
        return Axis(Span(f"({x} + {shift(plan, size).text}) % {length}", 0, size - 1), length, size)
    stride, phase = plan.pick((2, 0), (2, 1), (2, 1), (3, 2), (4, 1))
    position = Span(plus(f"{stride} * {x}", constant(phase)), stride * low + phase, stride * high + phase)
    return Axis(position, f"({stride} * {length})", stride * size)


def _field(
    plan: Plan, stem: str, dtype: DType, axes: tuple[Axis, ...], trailing: tuple[int, ...], fill: Fill | None
) -> Field:
    sizes = (*(axis.size for axis in axes), *trailing)
    outer, inner = tuple(range(len(axes))), tuple(range(len(axes), len(sizes)))
    groups: tuple[tuple[int, ...], ...]
    groups = tuple((axis,) for axis in plan.pick(*[outer + inner] * 8, inner + outer, outer[::-1] + inner))
    if plan.chance(0.15):
        groups = plan.pick((outer + inner,), (outer, *((axis,) for axis in inner)))
    is_flat = len(groups) == 1
    lengths = (*(axis.length for axis in axes), *(plan.length(size) if is_flat else "" for size in trailing))
    name = plan.array(stem, dtype, tuple(math.prod(sizes[axis] for axis in group) for group in groups), fill)
    return Field(name, dtype, axes, trailing, groups, lengths)


def constant(value: int) -> Span:
    return Span(str(value), value, value)


def shift(plan: Plan, size: int) -> Span:
    """An offset that is known only at the launch."""
    return plan.integer("shift", 0, 1, -1, 2, -3, 17, -20, size - 1, size, -size, size + 3, -2 * size - 1)


def plus(text: str, offset: Span) -> str:
    if offset.text == "0":
        return text
    return f"{text} - {offset.text[1:]}" if offset.text.startswith("-") else f"{text} + {offset.text}"


BOUNDARIES = ("clamp", "clamp", "other clamp", "periodic", "periodic", "wrap", "reflect", "select")


def neighbour(plan: Plan, axis: Axis, offset: Span, boundary: str, may_wrap: bool) -> str:
    """An index that is in range: the position plus the offset, except near the ends."""
    position, length, size = axis
    index, low, high = plus(position.text, offset), position.low + offset.low, position.high + offset.high
    if low >= 0 and high < size and (offset.text == "0" or plan.chance(0.7)):
        return index
    if boundary == "wrap" and may_wrap and low >= -size:
        past_the_end = f"{index} - {length}" if low >= 0 and high < 2 * size else f"min({index}, {length} - 1)"
        text = index if high < size else past_the_end
    elif boundary == "reflect" and max(-low, high) <= 2 * (size - 1):
        text = f"abs({index})" if max(-low, high) < size else f"{length} - 1 - abs({length} - 1 - abs({index}))"
    elif boundary == "periodic":
        text = f"({index}{plan.pick('', '', f' + {length}')}) % {length}"
    elif boundary == "select":
        text = f"({index} if 0 <= {index} < {length} else {plan.pick('0', position.text)})"
    elif (low >= 0 or high < size) and plan.chance(0.6):
        text = f"min({index}, {length} - 1)" if low >= 0 else f"max({index}, 0)"
    elif boundary == "other clamp":
        text = f"max(0, min({index}, {length} - 1))"
    else:
        text = f"min(max({index}, 0), {length} - 1)"
    return optional(text, "0")
