"""Records ops in the autograd graph, with what their gradients need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensor._core import fusion
from tensor._core.graph import Backward, Edge, Node
from tensor._core.modes import modes
from tensor._core.tensor import Tensor
from tensor._core.values import Value


class _Saved(NamedTuple):
    snapshot: Value
    edge: Edge | None
    number: int | None  # in place of an edge, for a result of the node itself, which would make a cycle


def is_tracked(*inputs: object) -> bool:
    """Whether an op on these goes on the tape."""
    if modes.tracks_gradients:
        for each in inputs:
            if isinstance(each, Tensor) and each._edge is not None:
                return True
    return False


def record(results: Tensor | tuple[Tensor, ...], inputs: Sequence[object], backward: Backward, *saved: Any) -> None:
    """Tapes an op, whose results must be new tensors. With a tuple of them, `backward` gets a tuple of gradients.

    `backward` is passed the tensors in `saved`, or in tuples there, as they are now. It must not close over any.
    """
    if is_tracked(*inputs):
        edges = tuple([each._edge if isinstance(each, Tensor) else None for each in inputs])
        node = Node(edges, backward, len(results) if isinstance(results, tuple) else None)
        for number, result in enumerate(results if isinstance(results, tuple) else (results,)):
            if result.dtype.is_float:
                result._own_edge = Edge(node, number, result.shape, result.dtype)
        node.saved = tuple([_packed(item, node) for item in saved])


def derive(result: Tensor, *rules: tuple[Any, ...]) -> Tensor:
    """Tapes an op with a rule for each input: `(input, gradient, *saved)`, for `gradient(of_result, *saved)`.

    Only the rules of inputs that require gradients are kept, so only what those need is saved.
    """
    if result.dtype.is_float and (kept := [rule for rule in rules if is_tracked(rule[0])]):
        record(result, [rule[0] for rule in kept], _follow_rules, *[rule[1:] for rule in kept])
    return result


def _follow_rules(grad: Tensor, wanted: Sequence[bool], *rules: tuple[Any, ...]) -> list[Tensor | None]:
    return [rule[0](grad, *rule[1:]) if is_wanted else None for rule, is_wanted in zip(rules, wanted, strict=True)]


def _packed(item: Any, node: Node) -> Any:
    if isinstance(item, Tensor):
        edge, snapshot = item._edge, fusion.snapshot(item._value)
        is_result = edge is not None and edge.node is node
        return _Saved(snapshot, None, edge.number) if edge and is_result else _Saved(snapshot, edge, None)
    return tuple([_packed(part, node) for part in item]) if type(item) is tuple else item


def unpacked(item: Any, node: Node) -> Any:
    """What `node` saved, with each tensor as it was then."""
    if isinstance(item, _Saved):
        tensor = Tensor(fusion.recalled(item.snapshot), is_alias=True)
        tensor._own_edge = item.edge if item.number is None else Edge(node, item.number, tensor.shape, tensor.dtype)
        return tensor
    return tuple([unpacked(part, node) for part in item]) if type(item) is tuple else item
