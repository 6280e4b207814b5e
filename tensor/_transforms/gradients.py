"""Gradients as functions, which nest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensor import _ops as ops
from tensor._backward import ancestors, propagate, seeded
from tensor._core import tape
from tensor._core.graph import Edge
from tensor._core.modes import enable_grad, modes, no_grad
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
        variables, arguments = [_variable(each) for each in given], list(args)
        targets = [each._edge for each in variables if each._edge]  # now, since `f` may write to them
        for position, argument in zip(positions, trees.rebuild(structure, iter(variables)), strict=True):
            arguments[position] = argument
        with enable_grad():
            value = f(*arguments, **keywords)
        if not isinstance(value, Tensor) or value.size != 1 or not value.dtype.is_float:
            shown = f"a tensor {value._description()}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"a gradient needs a function that gives one float in a tensor, but this gave {shown}")
        is_nested = modes.tracks_gradients and _depends_on_others(value, targets)
        gradients = trees.rebuild(
            structure, iter(gradients_of(value, None, variables, targets, create_graph=is_nested))
        )
        return value if is_nested else value.detach(), gradients[0] if isinstance(argnums, int) else gradients

    return both


def _variable(x: Any) -> Tensor:
    """`x` with a place of its own on the tape, so that nested gradients are not confused."""
    if not isinstance(x, Tensor):
        raise TypeError(f"a gradient is taken with respect to tensors, not {type(x).__name__}; use T.asarray")
    return x.clone() if tape.is_tracked(x) else x.detach().requires_grad_()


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
        edge, seed = seeded(value, seed)
        nodes = ancestors(edge.node, since=min(node.time for node in targets))
        found = dict(propagate(edge, seed, nodes, set(targets), retain_graph or create_graph, create_graph))
    gradients = [found.get(node, [None])[0] for node in targets]
    with enable_grad() if create_graph else no_grad():  # copies, since one gradient may reach several variables
        return [ops.zeros_like(x) if g is None else g.clone() for g, x in zip(gradients, variables, strict=True)]


def _depends_on_others(value: Tensor, edges: Sequence[Edge]) -> bool:
    """Whether a gradient of the gradient may yet be asked for."""
    own = {edge.node for edge in edges}
    if value._edge is None or not own:
        return False
    nodes = ancestors(value._edge.node, since=min(node.time for node in own))
    reached = {edge.node for node in nodes for edge in node.inputs if edge} | {value._edge.node}
    return not reached <= set(nodes) or any(node.leaf is not None and node not in own for node in nodes)
