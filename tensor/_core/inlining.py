"""Lets a kernel compute a pending value as it reads it, as the reductions of `kp.lib` do.

The kernel indexes the value by *groups* of axes. With the groups `(0, 2, 3), (1,)`, a channels-last `x * scale` is
read at `(pixel, channel)`, as `x[pixel, channel] * scale[channel]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from kernelpy.interop.traces import Descriptor
from tensor._core import fusion
from tensor._core.expressions import function_of
from tensor._core.orders import dense
from tensor._core.values import Function, Operand, Shape, Value, unchanged

Groups = tuple[tuple[int, ...], ...]


class _View(NamedTuple):
    groups: tuple[int, ...]  # those along which the leaf varies
    shape: Shape
    strides: Shape


class Inlined(NamedTuple):
    read: Function  # in a kernel, `read(index, arguments)` is an element
    views: tuple[_View | None, ...]  # of the leaves; None for a number
    op_count: int

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        """From the arrays and numbers of the leaves."""
        pairs = zip(leaves, self.views, strict=True)
        return [x if view is None else x.as_strided(view.shape, view.strides) for x, view in pairs]


def inlined(value: Value, groups: Groups) -> tuple[Inlined, list[Operand]]:
    """Also gives the leaves. If one index cannot walk a group in each of them, `value` is stored in that order."""
    expression = fusion.partition(value, takes_product=False)
    leaves = expression.leaves
    layouts = tuple([x.descriptor if type(x) is Value else None for x in leaves])
    if found := _plan(tuple(expression.instructions), layouts, value.shape, groups):
        return found, leaves
    like = dense(value.shape, value.dtype, value.device, sum(groups, ()))
    if value.array is not None or value.descriptor.strides != like.strides:
        value = fusion.pending(unchanged, (value,), like)
    fusion.evaluate(value)
    return inlined(value, groups)


@lru_cache(1024)
def _plan(instructions: Any, leaves: tuple[Descriptor | None, ...], shape: Shape, groups: Groups) -> Inlined | None:
    views = tuple([None if leaf is None else _view(leaf, shape, groups) for leaf in leaves])
    if any(leaf and not view for leaf, view in zip(leaves, views, strict=True)):
        return None
    read = _reader(function_of(instructions), tuple([view and view.groups for view in views]))
    return Inlined(read, views, len(instructions))


def _view(leaf: Descriptor, shape: Shape, groups: Groups) -> _View | None:
    missing = len(shape) - len(leaf.shape)
    strides = [0] * missing + [0 if n == 1 else stride for n, stride in zip(leaf.shape, leaf.strides, strict=True)]
    kept = []
    for number, group in enumerate(groups):
        long = [axis for axis in group if shape[axis] != 1]
        if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(long)):
            return None
        if long and (strides[long[-1]] or 0 in shape):
            kept.append((number, math.prod(shape[axis] for axis in long), strides[long[-1]]))
    return _View(*zip(*kept, strict=True)) if kept else _View((), (), ())


@lru_cache(1024)
def _reader(function: Function, subscripts: tuple[tuple[int, ...] | None, ...]) -> Function:
    def read(index: Any, arguments: Any) -> Any:
        pairs = zip(arguments, subscripts, strict=True)
        return function(*[x if own is None else x[tuple(index[group] for group in own)] for x, own in pairs])

    return read
