"""The autograd graph. Each node is an op, and its edges lead to the nodes that made its inputs."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from kernelpy.interop.traces import Descriptor
from tensor._core.values import Value

# Takes the result's gradient, whether each input wants one, and what was saved. It gives a gradient or None for
# each input, which is then summed over broadcast axes and cast to the input's dtype.
Backward = Callable[..., Sequence[Any]]

_clock = itertools.count()


class Node:
    """One recorded op; or a leaf, which has no inputs, and holds its tensor weakly."""

    __slots__ = ("backward", "inputs", "is_pure", "leaf", "recompute", "results", "saved", "tensors", "time")

    def __init__(self, inputs: tuple[Edge | None, ...], backward: Backward | None, results: int | None) -> None:
        self.time: float = next(_clock)
        self.inputs = inputs
        self.backward = backward
        self.results = results  # how many, if they come as a tuple
        self.is_pure = True  # whether `T.jit` may replay a backward pass that reaches it
        self.saved: tuple[Any, ...] = ()  # with a mark in place of each tensor
        # A snapshot of each, and its edge; or for a result of this node, whose edge would make a cycle, its number.
        self.tensors: list[tuple[Value, Edge | int | None]] = []
        self.recompute: Callable[[], list[Value]] | None = None  # gives the snapshots, if a checkpoint has freed them
        self.leaf: weakref.ref[Any] | None = None

    def free(self) -> None:
        self.backward, self.inputs, self.saved, self.tensors, self.recompute = None, (), (), [], None


class Postponed(functools.partial[Any]):
    """The `backward` of a node that stands for a graph. Called with the node, it makes that, and moves the edges."""


class Accumulating(functools.partial[Any]):
    """A `backward` that first takes the gradient so far of its first input, or None, and includes it in its own."""


class Edge:
    """Where the gradient of a tensor goes."""

    __slots__ = ("__weakref__", "descriptor", "node", "number")

    def __init__(self, node: Node, number: int, descriptor: Descriptor) -> None:
        self.node = node
        self.number = number  # among the node's results
        self.descriptor = descriptor  # for the shape and the dtype
