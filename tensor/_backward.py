"""The backward pass. It visits the autograd graph from the newest node to the oldest, and sums the gradients."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Container

from kernelpy.interop.traces import Descriptor
from tensor import _ops as ops
from tensor._core import fusion, tape
from tensor._core.graph import Accumulating, Edge, Node, Postponed
from tensor._core.modes import Setting, modes
from tensor._core.oplog import logged, report_impure, turns
from tensor._core.orders import dense, is_dense, order_of
from tensor._core.tensor import Tensor
from tensor._core.values import stored, unchanged
from tensor._ops.parts import Part, assembled

_time = operator.attrgetter("time")


class _Sum:
    """The gradient of one tensor, as its terms arrive. Those of slices wait until there are enough to fill it."""

    __slots__ = ("_filled", "_like", "_parts", "_total")

    def __init__(self, like: Descriptor) -> None:
        self._like, self._filled = like, 0
        self._parts: list[Part] = []
        self._total: Tensor | None = None

    def add(self, term: Tensor | Part) -> None:
        if isinstance(term, Part):
            self._parts.append(term)
            self._filled += term.gradient.size
            if self._filled >= self._like.size:
                self._assemble()
            return
        if term.dtype.is_complex and not self._like.dtype.is_complex:
            term = ops.real(term)
        if term.shape != self._like.shape:
            term = _unbroadcast(term, self._like.shape)
        if term.dtype is not self._like.dtype:
            term = ops.astype(term, self._like.dtype)
        self._total = term if self._total is None else self._total + term

    def take(self) -> Tensor | None:
        if self._parts:
            self._assemble()
        total, self._total = self._total, None
        return total

    def _assemble(self) -> None:
        parts, self._parts, self._filled = self._parts, [], 0
        self.add(assembled(parts, self._like))


_Gradients = dict[Node, dict[int, _Sum]]  # by the number of each result of a node


def backward(
    root: Tensor, /, gradient: Tensor | None = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """Adds to the `.grad` of each leaf, and frees the graph. `create_graph` tapes the backward pass too."""
    retain_graph = create_graph if retain_graph is None else retain_graph
    # A log holds on to each result, so there the pass itself must find out which gradients need a copy.
    are_owned = modes.log is not None and not create_graph
    # The whole pass comes first, so that an op whose gradient fails leaves each `.grad` as it was.
    leaves, gradients = _of_leaves(root, gradient, retain_graph, create_graph, are_owned)
    with turns.lock, Setting("tracks_gradients", create_graph):
        for leaf in leaves:
            total = leaf.grad
            if create_graph:
                leaf.grad = gradients.pop().clone() if total is None else total + gradients.pop()
            elif total is not None:
                total += gradients.pop()
            else:
                leaf._set_grad(gradients.pop() if are_owned else _owned(gradients, leaf))


@logged
def _of_leaves(
    root: Tensor, seed: Tensor | None, retain_graph: bool, create_graph: bool, are_owned: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The leaves that a gradient reaches, and a stack of their gradients.

    They come in the order of the pass, and not by age, which `T.jit` does not know of the tensors that it is given.
    """
    edge = checked_start(root, seed)
    nodes = ancestors(edge)
    leaves = {
        node: x for node in nodes if node.leaf and (x := node.leaf()) is not None and x.requires_grad and x.is_leaf
    }
    if not all(node.is_pure for node in nodes):
        report_impure()
    found = propagate(edge, seed, nodes, leaves, retain_graph, create_graph)
    reached = list(found)
    gradients = [_owned([found.pop(node)], leaves[node]) if are_owned else found.pop(node) for node in reached]
    return [leaves[node] for node in reached], gradients[::-1]


def checked_start(root: Tensor, gradient: Tensor | None) -> Edge:
    """Where the backward pass starts."""
    if (edge := root._edge) is None:
        raise RuntimeError(
            "this tensor has no gradient: none of its inputs has requires_grad=True, "
            "or it was made under T.no_grad, detached, or returned by a frozen T.jit"
        )
    if gradient is None:
        if root.size != 1:
            raise RuntimeError(f"a tensor of shape {root.shape} needs a gradient to start from; pass one, or sum it")
        if root.dtype.is_complex:
            raise RuntimeError("a complex result needs a gradient to start from; pass one, or take T.real or T.abs")
        return edge
    if not isinstance(gradient, Tensor):
        raise TypeError(f"a gradient is a tensor, not {type(gradient).__name__}; make one with T.asarray")
    if gradient.dtype.is_complex and not root.dtype.is_complex:
        raise TypeError(f"a tensor of {root.dtype} cannot have a gradient of {gradient.dtype}")
    if gradient.shape != root.shape or gradient.device is not root.device:
        raise ValueError(
            f"the gradient has shape {gradient.shape} on {gradient.device}, "
            f"but the tensor has shape {root.shape} on {root.device}"
        )
    return edge


def ancestors(last: Edge, since: float = 0) -> list[Node]:
    """The nodes that led to `last`, oldest first, without those before the time `since`."""
    found, frontier = set[Node](), [last]
    while frontier:
        node = (reached := frontier.pop()).node
        if type(node.backward) is Postponed:
            node.backward(node)
            node = reached.node
        if node in found:
            continue
        found.add(node)
        if node.backward is None and node.leaf is None and node.time >= since:
            raise RuntimeError(
                "a backward pass has freed part of this graph; give the first one retain_graph=True, "
                "or detach what is carried over from it"
            )
        for edge in node.inputs:
            if edge is not None and edge.node not in found and edge.node.time >= since:
                frontier.append(edge)
    return sorted(found, key=_time)


def propagate(
    root: Edge, seed: Tensor | None, nodes: list[Node], targets: Container[Node], retain_graph: bool, create_graph: bool
) -> dict[Node, Tensor]:
    """The gradient of each target that one reaches. Without a seed, it starts from 1."""
    wanted: set[Node] = set()
    for node in nodes:
        if node in targets or any(edge is not None and edge.node in wanted for edge in node.inputs):
            wanted.add(node)
    gradients: _Gradients = {}
    with Setting("tracks_gradients", create_graph), Setting("is_backward", True):
        like = root.descriptor
        if seed is None:
            _sum_at(gradients, root).add(ops.ones(like.shape, dtype=like.dtype, device=like.device))
        else:  # the user's code might write to it
            _sum_at(gradients, root).add(seed if all(node.is_pure for node in nodes) else seed.clone())
        for node in reversed(nodes):
            if node in wanted and node not in targets:
                if node in gradients:
                    _pass_on(gradients, node, wanted, retain_graph)
                if not retain_graph:
                    node.free()
        totals = {node: sums[0].take() for node, sums in gradients.items() if node in targets and 0 in sums}
        # The seed may be a `.grad` that this pass adds to.
        shared = None if seed is None else seed._value.memory
        return {node: x.clone() if x._value.memory is shared else x for node, x in totals.items() if x is not None}


def _pass_on(gradients: _Gradients, node: Node, wanted: set[Node], retain_graph: bool) -> None:
    function, inputs = node.backward, node.inputs
    assert function is not None
    sums, wants = gradients.pop(node), [edge is not None and edge.node in wanted for edge in node.inputs]
    arrived = [sums[number].take() if number in sums else None for number in range(node.results or 1)]
    given = [arrived[0] if node.results is None else tuple(arrived), wants, *tape.unpacked(node)]
    if not retain_graph:
        node.free()  # first, so that the function may find itself the last to hold what was saved
    if type(function) is Accumulating:
        given.insert(0, _sum_at(gradients, first).take() if (first := inputs[0]) and wants[0] else None)
    for edge, is_wanted, gradient in zip(inputs, wants, function(*given), strict=True):
        if edge is not None and is_wanted and gradient is not None:
            _sum_at(gradients, edge).add(gradient)


def _sum_at(gradients: _Gradients, edge: Edge) -> _Sum:
    sums = gradients.setdefault(edge.node, {})
    return sums.get(edge.number) or sums.setdefault(edge.number, _Sum(edge.descriptor))


def _unbroadcast(gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != gradient.shape[axis])
    return ops.reshape(ops.sum(gradient, axis=axes) if axes else gradient, shape)


def _owned(box: list[Tensor], leaf: Tensor) -> Tensor:
    """Pops a gradient, and copies it unless that was the only reference, since users update `.grad` in place.

    It gets the memory order of its leaf.
    """
    gradient, order = box.pop(), order_of(leaf._value.descriptor)
    if not is_dense(gradient._value.descriptor, order):
        like = dense(gradient.shape, gradient.dtype, gradient.device, order)
        gradient = Tensor(fusion.pending(unchanged, (gradient._value,), like))
    array, memory = fusion.evaluate(gradient._value), weakref.ref(gradient._value.memory)
    is_foreign = gradient._value.memory.is_foreign
    del gradient
    value = stored(array, memory())
    if memory() is not None or is_foreign:
        fusion.evaluate(value := fusion.snapshot(value))
    value.memory.owner = None
    return Tensor(value)
