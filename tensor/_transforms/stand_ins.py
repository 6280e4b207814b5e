"""The tensors on which a checkpoint's ops run again: copies of its inputs, which share memory wherever those did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import kernelpy as kp
from tensor._core import fusion
from tensor._core.graph import Edge, Node
from tensor._core.layouts import Layout
from tensor._core.tensor import Tensor
from tensor._core.values import Memory, Value, stored, unchanged
from tensor._ops.views import base_of, is_untaped, make_view_of

_MOST_GROWTH = 4  # of the copy of some views, by the memory between their elements


class Start(NamedTuple):
    """What an input was at first: a tensor with these contents, or a view of one."""

    contents: Value
    requires_grad: bool
    view: Layout | None = None


def starts_of(inputs: Sequence[Tensor], snapshots: Sequence[Tensor]) -> list[Start] | None:
    """None if the ops wrote shared memory for which there can be no stand-in, or none that would save any."""
    starts = [Start(x._value, x.requires_grad) for x in snapshots]
    sharing: defaultdict[Memory, list[int]] = defaultdict(list)
    for at, x in enumerate(inputs):
        sharing[x._value.memory].append(at)
    for memory, group in sharing.items():
        first, tensors = group[0], [inputs[at] for at in group]
        copies = [(inputs[at], snapshots[at]._value) for at in group if snapshots[at]._value.array is not None]
        if memory.is_foreign or not copies or (len(group) == 1 and tensors[0]._base is None):
            continue
        if len(group) == 1:  # the graph of a view keeps what a write replaces, so its stand-in is a view too
            starts[first] = starts[first]._replace(view=Layout.of(fusion.evaluate(copies[0][1])))
            continue
        base, spans = base_of(tensors[0]), [Layout.of(x._array()).span() for x in tensors if x.size]
        low, high = min((low for low, _ in spans), default=0), max((high for _, high in spans), default=0)
        if any(base_of(x) is not base or is_untaped(x) for x in tensors):
            return None
        if high - low > _MOST_GROWTH * sum(x.size for x in tensors):  # as for a few columns of a wide matrix
            return None
        old = _as_it_was(base, Layout((high - low,), (1,), low), copies)
        is_input = any(x is base for x in tensors)
        contents = stored(_shifted(base, low).view_of(old) if is_input else old)
        for at, x in zip(group, tensors, strict=True):
            starts[at] = Start(contents, snapshots[first].requires_grad, None if x is base else _shifted(x, low))
    return starts


def _as_it_was(base: Tensor, part: Layout, copies: Sequence[tuple[Tensor, Value]]) -> kp.Array:
    """Each write came after a snapshot of the view that it wrote, so an element's earliest one has its old value."""
    old = kp.empty(part.shape, base.dtype, base.device)
    fusion.store(stored(old), stored(part.view_of(base._array())))
    for view, snapshot in reversed(copies):
        if not (layout := _shifted(view, part.offset)).repeated_axes():  # or nothing was written through it
            fusion.store(stored(layout.view_of(old)), snapshot)
    return old


def _shifted(x: Tensor, start: int) -> Layout:
    """Its place in a copy of its memory from `start` on."""
    layout = Layout.of(x._array())
    return layout._replace(offset=layout.offset - start)


def stand_ins(starts: Sequence[Start]) -> list[Tensor]:
    """None is a leaf, since the ops may write it."""
    bases: dict[Value, Tensor] = {}
    tensors = []
    for contents, requires_grad, layout in starts:
        if (x := bases.get(contents)) is None:
            x = bases[contents] = Tensor(fusion.recalled(contents), is_alias=True)
            if requires_grad:
                x._own_edge = Edge(Node((), unchanged, None), 0, x._value.descriptor)
        if layout is not None:
            base, x = x, Tensor(stored(layout.view_of(x._array()), x._value.memory), is_alias=True)
            make_view_of(base, x)
            x._base_edge = None  # so that it gets its edge from the base's
        tensors.append(x)
    return tensors
