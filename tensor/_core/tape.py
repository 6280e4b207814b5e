"""Records ops in the autograd graph, with what their gradients need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tensor._core import fusion
from tensor._core.graph import Backward, Edge, Node
from tensor._core.modes import modes
from tensor._core.tensor import Tensor

_TENSOR = object()  # marks the place of one among what a node saved


def is_tracked(*inputs: object) -> bool:
    """Whether an op on these goes on the tape."""
    if modes.tracks_gradients:
        for each in inputs:
            # `_edge` costs a call, and is the tensor's own unless it is a view or a frozen step must note it.
            if isinstance(each, Tensor) and (
                each._own_edge if each._base is None and modes.recording is None else each._edge
            ):
                return True
    return False


def record(
    results: Tensor | tuple[Tensor, ...], inputs: Sequence[object], backward: Backward, *saved: Any, pure: bool = True
) -> None:
    """Tapes an op, whose results must be new tensors. With a tuple of them, `backward` gets a tuple of gradients.

    `backward` is passed the tensors in `saved`, or in tuples there, as they are now. It must not close over any.
    It is not `pure` if it runs any code of the user's, which a replay would skip.
    """
    if modes.tracks_gradients:
        edges = tuple([each._edge if isinstance(each, Tensor) else None for each in inputs])
        if any(edges):
            node = Node(edges, backward, len(results) if isinstance(results, tuple) else None)
            for number, result in enumerate(results if isinstance(results, tuple) else (results,)):
                if (descriptor := result._value.descriptor).dtype.is_inexact:
                    result._own_edge = Edge(node, number, descriptor)
            node.saved, node.is_pure = _packed(saved, node), pure


def derive(result: Tensor, *rules: tuple[Any, ...]) -> Tensor:
    """Tapes an op with a rule for each input: `(input, gradient, *saved)`, for `gradient(of_result, *saved)`.

    Only the rules of inputs that require gradients are kept, so only what those need is saved.
    """
    if modes.tracks_gradients and (descriptor := result._value.descriptor).dtype.is_inexact:
        edges, kept = [], []
        for rule in rules:
            if isinstance(rule[0], Tensor) and (edge := rule[0]._edge) is not None:
                edges.append(edge)
                kept.append(rule[1:])
        if edges:
            node = Node(tuple(edges), _follow_rules, None)
            result._own_edge = Edge(node, 0, descriptor)
            node.saved = _packed(kept, node)
    return result


def _follow_rules(grad: Tensor, wanted: Sequence[bool], *rules: tuple[Any, ...]) -> list[Tensor | None]:
    return [rule[0](grad, *rule[1:]) if is_wanted else None for rule, is_wanted in zip(rules, wanted, strict=True)]


def _packed(items: Sequence[Any], node: Node) -> tuple[Any, ...]:
    packed = []
    for item in items:
        if isinstance(item, Tensor):
            edge = item._edge
            is_result = edge is not None and edge.node is node
            node.tensors.append((fusion.snapshot(item._value), edge.number if edge and is_result else edge))
            packed.append(_TENSOR)
        else:
            packed.append(_packed(item, node) if type(item) is tuple else item)
    return tuple(packed)


def unpacked(node: Node) -> tuple[Any, ...]:
    """What `node` saved, with each tensor as it was then."""
    if node.recompute is not None:
        node.tensors = [(value, edge) for value, (_, edge) in zip(node.recompute(), node.tensors, strict=True)]
        node.recompute = None
    tensors = []
    for snapshot, edge in node.tensors:
        tensors.append(tensor := Tensor(fusion.recalled(snapshot), is_alias=True))
        tensor._own_edge = Edge(node, edge, tensor._value.descriptor) if isinstance(edge, int) else edge
    return _filled(node.saved, iter(tensors)) if tensors else node.saved


def _filled(items: tuple[Any, ...], tensors: Iterator[Tensor]) -> tuple[Any, ...]:
    return tuple([next(tensors) if x is _TENSOR else _filled(x, tensors) if type(x) is tuple else x for x in items])
