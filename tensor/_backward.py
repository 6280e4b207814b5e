"""The backward pass. It visits the autograd graph from the newest node to the oldest, and sums the gradients."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator

from tensor import _ops as ops
from tensor._core import fusion, tape
from tensor._core.graph import Edge, Node
from tensor._core.layouts import is_contiguous
from tensor._core.modes import Setting, modes
from tensor._core.tensor import Tensor
from tensor._core.values import stored

_Gradients = dict[Node, list[Tensor | None]]  # of each result of a node


def backward(
    root: Tensor, /, gradient: Tensor | None = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """Adds to the `.grad` of each leaf, and frees the graph. `create_graph` tapes the backward pass too."""
    retain_graph = create_graph if retain_graph is None else retain_graph
    edge, seed = seeded(root, gradient)
    nodes = ancestors(edge.node)
    leaves = {node for node in nodes if node.leaf is not None and node.leaf() is not None}
    # The whole pass comes first, so that an op whose gradient fails leaves each `.grad` as it was.
    for node, box in list(propagate(edge, seed, nodes, leaves, retain_graph, create_graph)):
        if node.leaf and (leaf := node.leaf()) is not None and leaf.requires_grad and leaf.is_leaf:
            with node.lock, Setting("tracks_gradients", create_graph):
                _accumulate(leaf, box)


def seeded(root: Tensor, gradient: Tensor | None) -> tuple[Edge, Tensor]:
    """Where the backward pass starts, and with what."""
    if root._edge is None:
        raise RuntimeError(
            "this tensor has no gradient: none of its inputs has requires_grad=True, "
            "or it was made under T.no_grad, detached, or returned by T.jit"
        )
    if gradient is None:
        if root.size != 1:
            raise RuntimeError(f"a tensor of shape {root.shape} needs a gradient to start from; pass one, or sum it")
        return root._edge, ops.ones_like(root)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"a gradient is a tensor, not {type(gradient).__name__}; make one with T.asarray")
    if gradient.shape != root.shape or gradient.device is not root.device:
        raise ValueError(
            f"the gradient has shape {gradient.shape} on {gradient.device}, "
            f"but the tensor has shape {root.shape} on {root.device}"
        )
    return root._edge, gradient.clone()  # it may be a `.grad` that this pass adds to


def ancestors(last: Node, since: int = 0) -> list[Node]:
    """The nodes that led to `last`, oldest first, without those before the time `since`."""
    found, frontier = {last}, [last]
    while frontier:
        node = frontier.pop()
        if node.backward is None and node.leaf is None and node.time >= since:
            raise RuntimeError(
                "a backward pass has freed part of this graph; give the first one retain_graph=True, "
                "or detach what is carried over from it"
            )
        for edge in node.inputs:
            if edge is not None and edge.node not in found and edge.node.time >= since:
                found.add(edge.node)
                frontier.append(edge.node)
    return sorted(found, key=lambda node: node.time)


def propagate(
    root: Edge, seed: Tensor, nodes: list[Node], targets: Collection[Node], retain_graph: bool, create_graph: bool
) -> Iterator[tuple[Node, list[Tensor | None]]]:
    """Each target that a gradient reaches, with that in a list, from which the caller can pop the last reference."""
    wanted: set[Node] = set()
    for node in nodes:
        if node in targets or any(edge is not None and edge.node in wanted for edge in node.inputs):
            wanted.add(node)
    gradients: _Gradients = {}
    with Setting("tracks_gradients", create_graph):
        _add(gradients, root, seed)
    for node in reversed(nodes):
        if node in targets:
            if node in gradients:
                yield node, gradients.pop(node)
        elif node in wanted:
            if node in gradients:
                with Setting("tracks_gradients", create_graph):
                    _pass_on(gradients, node, wanted)
            if not retain_graph:
                node.inputs, node.backward, node.saved = (), None, ()


def _pass_on(gradients: _Gradients, node: Node, wanted: set[Node]) -> None:
    assert node.backward is not None
    arrived, wants = gradients.pop(node), [edge is not None and edge.node in wanted for edge in node.inputs]
    passed = node.backward(
        arrived[0] if node.results is None else tuple(arrived), wants, *tape.unpacked(node.saved, node)
    )
    for edge, is_wanted, gradient in zip(node.inputs, wants, passed, strict=True):
        if edge is not None and is_wanted and gradient is not None:
            _add(gradients, edge, gradient)


def _add(gradients: _Gradients, edge: Edge, gradient: Tensor) -> None:
    if gradient.shape != edge.shape:
        gradient = _unbroadcast(gradient, edge.shape)
    if gradient.dtype is not edge.dtype:
        gradient = ops.astype(gradient, edge.dtype)
    totals = gradients.setdefault(edge.node, [None] * (edge.node.results or 1))
    total = totals[edge.number]
    totals[edge.number] = gradient if total is None else total + gradient


def _unbroadcast(gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != gradient.shape[axis])
    return ops.reshape(ops.sum(gradient, axis=axes) if axes else gradient, shape)


def _accumulate(leaf: Tensor, box: list[Tensor | None]) -> None:
    gradient, total = box.pop(), leaf.grad
    assert gradient is not None
    if modes.tracks_gradients:
        leaf.grad = gradient.clone() if total is None else total + gradient
    elif total is not None:
        total += gradient
    else:
        # Users update `.grad` in place, so it is copied unless this is the only reference to it.
        array, memory = fusion.evaluate(gradient._value), weakref.ref(gradient._value.memory)
        can_be_kept = is_contiguous(array) and not gradient._value.memory.is_foreign
        del gradient
        value = stored(array, memory())
        if memory() is not None or not can_be_kept:
            fusion.evaluate(value := fusion.snapshot(value))
        leaf.grad = Tensor(value)
