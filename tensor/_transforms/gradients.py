"""Gradients as functions, which nest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensor import _ops as ops
from tensor._backward import ancestors, checked_start, propagate
from tensor._core import tape
from tensor._core.graph import Edge
from tensor._core.modes import enable_grad, modes, no_grad
from tensor._core.oplog import logged, report_impure
from tensor._core.tensor import Tensor
from tensor._transforms import trees

Positions = int | tuple[int, ...]


def grad(f: Callable[..., Tensor], argnums: Positions = 0) -> Callable[..., Any]:
    """The gradient of `f`, which gives one number, with respect to the arguments at these positions.

    Each may be a tensor, or a tuple, list or dict of them, and its gradient has the same structure. No `.grad` changes.
    """
    both = value_and_grad(f, argnums)
    return functools.wraps(f, updated=())(lambda *args, **keywords: both(*args, **keywords)[1])


def value_and_grad(f: Callable[..., Tensor], argnums: Positions = 0) -> Callable[..., tuple[Tensor, Any]]:
    """As `grad`, but gives the value of `f` and then the gradient."""
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(f, updated=())
    def both(*args: Any, **keywords: Any) -> tuple[Tensor, Any]:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise TypeError(f"argnums is {argnums}, but the call has {len(args)} positional arguments")
        given: list[Any] = []
        structure = trees.flatten(tuple(args[position] for position in positions), given)
        pairs, arguments = [_variable(each) for each in given], list(args)
        for position, argument in zip(positions, trees.rebuild(structure, (x for x, _ in pairs)), strict=True):
            arguments[position] = argument
        with enable_grad():
            value = f(*arguments, **keywords)
        if not isinstance(value, Tensor) or value.size != 1 or not value.dtype.is_float:
            shown = f"a tensor {value._description()}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"a gradient needs a function that gives one float in a tensor, but this gave {shown}")
        value, flat = _differentiated(value, [original for _, original in pairs])
        gradients = trees.rebuild(structure, iter(flat))
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return both


@logged
def _variable(x: Any) -> tuple[Tensor, Tensor]:
    """`x` with a place of its own on the tape, so that nested gradients are not confused.

    The second tensor keeps that place even if `f` writes to the first.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"a gradient is taken with respect to tensors, not {type(x).__name__}; use T.asarray")
    variable = x.clone() if tape.is_tracked(x) else x.detach().requires_grad_()
    original = Tensor(variable._value, is_alias=True)
    original._own_edge = edge = variable._edge
    assert edge is not None
    edge.node.is_pure = False  # a replay of `backward()` would have no such leaf to give a `.grad`
    return variable, original


@logged
def _differentiated(value: Tensor, variables: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    edges = [edge for each in variables if (edge := each._edge)]
    is_nested = modes.tracks_gradients and _depends_on_others(value, edges)
    gradients = gradients_of(value, None, variables, edges, create_graph=is_nested)
    return value if is_nested else value.detach(), gradients


def gradients_of(
    value: Tensor,
    seed: Tensor | None,
    variables: Sequence[Tensor],
    edges: Sequence[Edge],
    *,
    create_graph: bool,
    retain_graph: bool = False,
) -> list[Tensor]:
    """Zeros for each variable that `value` does not depend on."""
    targets, found = [edge.node for edge in edges], {}
    if value.requires_grad and targets:
        edge = checked_start(value, seed)
        nodes = ancestors(edge, since=min(node.time for node in targets))
        if not all(node.is_pure or node.leaf or node in targets for node in nodes):
            report_impure()
        found = propagate(edge, seed, nodes, set(targets), retain_graph or create_graph, create_graph)
    gradients = list(map(found.get, targets))
    with enable_grad() if create_graph else no_grad():  # copies, since one gradient may reach several variables
        return [ops.zeros_like(x) if g is None else g.clone() for g, x in zip(gradients, variables, strict=True)]


def _depends_on_others(value: Tensor, edges: Sequence[Edge]) -> bool:
    """Whether a gradient of the gradient may yet be asked for."""
    own = {edge.node for edge in edges}
    if value._edge is None or not own:
        return False
    nodes = ancestors(value._edge, since=min(node.time for node in own))
    reached = {edge.node for node in nodes for edge in node.inputs if edge} | {value._edge.node}
    return not reached <= set(nodes) or any(node.leaf is not None and node not in own for node in nodes)
