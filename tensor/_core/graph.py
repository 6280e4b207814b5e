"""The autograd graph. Each node is an op, and its edges lead to the nodes that made its inputs."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core.values import Shape

# Takes the result's gradient, whether each input wants one, and what was saved. It gives a gradient or None for
# each input, which is then summed over broadcast axes and cast to the input's dtype.
Backward = Callable[..., Sequence[Any]]

_clock = itertools.count()


class Node:
    """One recorded op; or a leaf, which has no inputs, and holds its tensor weakly."""

    __slots__ = ("backward", "inputs", "leaf", "lock", "results", "saved", "time")
    lock: threading.Lock  # of a leaf, held while a thread adds to its `.grad`

    def __init__(self, inputs: tuple[Edge | None, ...], backward: Backward | None, results: int | None) -> None:
        self.time = next(_clock)
        self.inputs = inputs
        self.backward = backward
        self.results = results  # how many, if they come as a tuple
        self.saved: tuple[Any, ...] = ()
        self.leaf: weakref.ref[Any] | None = None


class Edge(NamedTuple):
    """Where the gradient of a tensor goes."""

    node: Node
    number: int  # among the node's results
    shape: Shape
    dtype: kp.DType
