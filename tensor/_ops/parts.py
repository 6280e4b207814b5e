"""Puts together the gradient of a tensor from those of its slices, in one array.

After `q, k, v = p[0], p[1], p[2]`, each gradient is written to its own third of that of `p`. If they already lie side
by side in memory, as attention's do, nothing is written at all.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelpy.interop.traces import Descriptor, contiguous
from tensor._core import fusion, orders, tape
from tensor._core.layouts import Layout
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, stored
from tensor._ops.creation import zeros

Key = Sequence[Any]  # as `Layout.indexed` takes it


class Part(NamedTuple):
    """Stands for a gradient that is 0 but at `key`."""

    gradient: Tensor
    key: Key


def assembled(parts: Sequence[Part], like: Descriptor) -> Tensor:
    """Their sum, in the shape, the dtype and the memory order of `like`."""
    order, keys = orders.order_of(like), [part.key for part in parts]
    whole, are_disjoint = Layout.contiguous(like.shape, order), _are_disjoint(keys, like.shape)
    is_covered = are_disjoint and sum(part.gradient.size for part in parts) == like.size
    if not (is_covered and like.size) or (out := _lying_together(parts, whole)) is None:
        out = Tensor(stored(orders.empty(like.shape, like.dtype, like.device, order)))
        if not is_covered:
            fusion.write(out._value, zeros((), dtype=like.dtype, device=like.device)._value)
        for gradient, key in parts:
            place, value = stored(whole.indexed(key).view_of(out._array()), out._value.memory), gradient._value
            if not are_disjoint:
                value = fusion.pending(operator.add, (place, value), contiguous(place.shape, like.dtype, like.device))
            fusion.write(place, value, is_last_use=True)
    tape.record(out, [part.gradient for part in parts], _taken_apart, keys)
    return out


def _taken_apart(grad: Tensor, wanted: Sequence[bool], keys: list[Key]) -> list[Tensor]:
    return [grad[*key] for key in keys]


def _are_disjoint(keys: Sequence[Key], shape: Shape) -> bool:
    """Whether along some axis no position is in two of them. That is so for the pieces of a split."""
    by_axis = zip(*([item for item in key if item is not None] for key in keys), strict=True)
    return len(keys) == 1 or any(map(_have_no_overlap, by_axis, shape))


def _have_no_overlap(items: Sequence[int | slice], length: int) -> bool:
    ranges = [range(length)[item] if isinstance(item, slice) else [item % length] for item in items]
    count = sum(map(len, ranges))
    return count <= length and count == len(set().union(*ranges))


def _lying_together(parts: Sequence[Part], whole: Layout) -> Tensor | None:
    """A view of their memory, if each lies there just as it would in `whole`."""
    first, starts = parts[0].gradient._value, set()
    for gradient, key in parts:
        value, wanted = gradient._value, whole.indexed(key)
        if value.array is None or value.memory is not first.memory or value.array._storage is not first.array._storage:  # type: ignore[union-attr]
            return None
        own = Layout.of(value.array)
        if own.broadcast(own.shape).strides != wanted.broadcast(own.shape).strides:
            return None
        starts.add(own.offset - wanted.offset)
    if len(starts) > 1:
        return None
    return Tensor(stored(whole._replace(offset=starts.pop()).view_of(fusion.evaluate(first)), first.memory))
