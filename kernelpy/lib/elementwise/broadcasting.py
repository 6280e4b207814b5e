"""How a kernel finds each operand's element, for a position in the shape that they all broadcast to.

Axes are merged wherever every operand allows, and then put in *groups*. A position has one number for each group.
An operand that steps evenly through a group is indexed by that number, and one that is constant there by nothing.
For any other, division splits the number into *digits*, one for each axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.teams import unsigned

Shape = tuple[int, ...]
View = Callable[[Any], Operand]

# An array's shape, strides, dtype and device (None for NumPy); or a scalar's type. It is all that a plan depends on.
Form = tuple[Shape, Shape, Any, str | None] | type


def form_of(operand: Any) -> Form:
    if type(operand) is kp.Array:
        return operand.shape, operand.strides, operand.dtype.name, operand.device.name
    if isinstance(operand, np.ndarray):
        return operand.shape, operand.strides, operand.dtype, None
    return type(operand)


def types(forms: Sequence[Form]) -> Hashable:
    """A kernel for each of these launches faster than one that must tell them apart."""
    return tuple(form if isinstance(form, type) else form[2:] for form in forms)


def place_of(device: str | kp.Device | None, forms: Sequence[Form]) -> Place:
    """Without any array, a `kp.Device` asks for a `kp.Array`."""
    for form in forms:
        if isinstance(form, type) and not issubclass(form, int | float | np.generic):
            raise TypeError(f"an operand must be a NumPy array, a kp.Array or a number, not a {form.__name__}")
    homes = [form[3] for form in forms if isinstance(form, tuple)]
    place = Place.among(device, [kp.device(home) for home in homes if home])
    return place._replace(returns_numpy=False) if isinstance(device, kp.Device) and not homes else place


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # of each operand; 0 where it is constant

    def continues(self, outer: Axis) -> bool:
        return outer.strides == tuple(stride * self.length for stride in self.strides)


def axes_of(shape: Shape, forms: Sequence[Form]) -> list[Axis]:
    columns = [broadcast_strides(*form[:2], shape) if isinstance(form, tuple) else (0,) * len(shape) for form in forms]
    return [Axis(length, tuple(column[axis] for column in columns)) for axis, length in enumerate(shape)]


@lru_cache(1024)
def broadcast_strides(own: Shape, strides: Shape, shape: Shape) -> Shape:
    missing = len(shape) - len(own)
    if missing < 0 or any(n not in (1, wanted) for n, wanted in zip(own, shape[missing:], strict=True)):
        raise ValueError(f"an operand of shape {own} does not broadcast to the shape {shape}")
    return *[0] * missing, *(0 if n == 1 else stride for n, stride in zip(own, strides, strict=True))


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """As few axes as walk the same elements in the same order."""
    fewest: list[Axis] = []
    for axis in axes:
        if fewest and axis.length != 1 and axis.continues(fewest[-1]):
            fewest[-1] = Axis(fewest[-1].length * axis.length, axis.strides)
        elif axis.length != 1:
            fewest.append(axis)
    return fewest


class Indexing(NamedTuple):
    """What a kernel is compiled for. Its arguments are the operands, and then the divisors."""

    divisions: tuple[int, ...]  # in each group
    picks: tuple[tuple[tuple[int, int], ...] | None, ...]  # an array's indices: each a group, and 0 or a digit from 1


def indices(indexing: Indexing, position: Any, arguments: Any) -> tuple[Any, ...]:
    """In a kernel: each operand's index, or None for a scalar."""
    divisions, picks = indexing
    divisors = arguments[len(picks) :]
    numbers: tuple[Any, ...] = ()
    for number, count in zip(position, divisions, strict=True):
        rest, digits = unsigned(number), ()
        for divisor in reversed(divisors[:count]):
            rest, digits = rest // rest.dtype(divisor), (rest % rest.dtype(divisor), *digits)  # type: ignore[assignment]
        numbers, divisors = (*numbers, (number, rest, *digits)), divisors[count:]
    return tuple(None if own is None else tuple(numbers[group][part] for group, part in own) for own in picks)


def elements(operands: Any, own_indices: Any) -> tuple[Any, ...]:
    """In a kernel: what the operands hold at those indices."""
    return tuple(x if index is None else x[index] for x, index in zip(operands, own_indices, strict=False))


class Arrangement(NamedTuple):
    indexing: Indexing
    lengths: Shape  # of the groups
    divisors: Shape
    views: tuple[tuple[int, View], ...]  # for each operand that needs one: its position, and what makes it

    @staticmethod
    def of(groups: Sequence[Sequence[Axis]], forms: Sequence[Form], upload: Place | None) -> Arrangement:
        """NumPy arrays are moved to `upload`, so that a launch need not wait to copy them."""
        picks: list[tuple[tuple[int, int], ...] | None] = []
        views = []
        for position, form in enumerate(forms):
            if isinstance(form, type):
                picks.append(None)
                continue
            own = [found for number, group in enumerate(groups) for found in _own_axes(number, group, position)]
            picks.append(tuple(pick for pick, _, _ in own))
            view = _view(form, tuple(length for _, length, _ in own), tuple(stride for _, _, stride in own))
            if upload and not upload.is_cpu and not form[3]:
                view = partial(_uploaded, upload, view)
            if view:
                views.append((position, view))
        return Arrangement(
            Indexing(tuple(len(group[1:]) for group in groups), tuple(picks)),
            tuple(math.prod(axis.length for axis in group) for group in groups),
            tuple(axis.length for group in groups for axis in group[1:]),
            tuple(views),
        )

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        """An array that is given twice is viewed once, which keeps a launch on its short path."""
        arguments, seen = [*operands, *self.divisors], {}
        for position, view in self.views:
            key = id(operands[position])
            if key not in seen:
                seen[key] = view(operands[position])
            arguments[position] = seen[key]
        return arguments


def _own_axes(number: int, group: Sequence[Axis], operand: int) -> list[tuple[tuple[int, int], int, int]]:
    """The pick, length and stride of each axis that an operand has in this group."""
    own = [(length, strides[operand]) for length, strides in group]
    if own and own[-1][1] and all(outer == length * stride for (_, outer), (length, stride) in pairwise(own)):
        return [((number, 0), math.prod(length for length, _ in own), own[-1][1])]
    return [((number, digit), length, stride) for digit, (length, stride) in enumerate(own, 1) if stride]


def _view(form: tuple[Shape, Shape, Any, str | None], shape: Shape, strides: Shape) -> View | None:
    def walk(shape: Shape, strides: Shape) -> list[Axis]:
        return merged(Axis(length, (stride,)) for length, stride in zip(shape, strides, strict=True))

    if walk(*form[:2]) == walk(shape, strides):
        return None if shape == form[0] else methodcaller("reshape", shape)
    if form[3]:
        return methodcaller("as_strided", shape, strides)
    return partial(_numpy_view, shape, strides)


def _numpy_view(shape: Shape, strides: Shape, x: Any) -> Operand:
    """It keeps a subclass, so that a launch still refuses a masked array."""
    return np.lib.stride_tricks.as_strided(x, shape, strides, subok=True)


def _uploaded(place: Place, view: View | None, x: Any) -> Operand:
    return place.take(view(x) if view else x)
