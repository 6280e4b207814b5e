"""Notes how each result was made, for the backward pass."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core import fusion
from tensor._core.modes import modes
from tensor._core.tensor import Tensor
from tensor._core.values import Shape, Value

# Takes the result's gradient, whether each input wants one, and what was saved. It gives a gradient or None for
# each input, which is then summed over broadcast axes and cast to the input's dtype.
Backward = Callable[..., Sequence[Tensor | None]]

_clock = itertools.count()


class Step:
    """One op on the tape; or a leaf, which has no inputs."""

    __slots__ = ("backward", "inputs", "leaf", "results", "saved", "time")

    def __init__(self, inputs: tuple[Origin | None, ...], backward: Backward | None, results: int | None) -> None:
        self.time = next(_clock)
        self.inputs = inputs
        self.backward = backward
        self.results = results  # how many, if they come as a tuple
        self.saved: tuple[Any, ...] = ()
        self.leaf: weakref.ref[Tensor] | None = None

    @property
    def is_freed(self) -> bool:
        return self.backward is None and self.leaf is None

    def free(self) -> None:
        self.inputs, self.backward, self.saved = (), None, ()

    def recall(self) -> tuple[Any, ...]:
        return tuple([_recalled(item, self) for item in self.saved])


class Origin(NamedTuple):
    """Where the gradient of a tensor goes."""

    step: Step
    number: int  # among the step's results
    shape: Shape
    dtype: kp.DType


class _Saved:
    __slots__ = ("number", "origin", "snapshot")

    def __init__(self, snapshot: Value, origin: Origin | None, number: int | None) -> None:
        self.snapshot = snapshot
        self.origin = origin
        self.number = number  # in place of an origin, for a result of the step itself, which would make a cycle


def new_leaf(tensor: Tensor) -> Origin:
    step = Step((), None, None)
    step.leaf = weakref.ref(tensor)
    return Origin(step, 0, tensor.shape, tensor.dtype)


def is_tracked(*inputs: object) -> bool:
    """Whether an op on these goes on the tape."""
    if modes.tracks_gradients:
        for each in inputs:
            if isinstance(each, Tensor) and each._origin is not None:
                return True
    return False


def record(results: Tensor | tuple[Tensor, ...], inputs: Sequence[object], backward: Backward, *saved: Any) -> None:
    """Tapes an op, whose results must be new tensors. With a tuple of them, `backward` gets a tuple of gradients.

    `backward` is passed the tensors in `saved`, or in tuples there, as they are now. It must not close over any.
    """
    if is_tracked(*inputs):
        origins = tuple([each._origin if isinstance(each, Tensor) else None for each in inputs])
        step = Step(origins, backward, len(results) if isinstance(results, tuple) else None)
        for number, result in enumerate(results if isinstance(results, tuple) else (results,)):
            if result.dtype.is_float:
                result._own_origin = Origin(step, number, result.shape, result.dtype)
        step.saved = tuple([_saved(item, step) for item in saved])


def derive(result: Tensor, *rules: tuple[Any, ...]) -> Tensor:
    """Tapes an op with a rule for each input: `(input, gradient, *saved)`, for `gradient(of_result, *saved)`.

    Only the rules of inputs that require gradients are kept, so only what those need is saved.
    """
    if result.dtype.is_float and (kept := [rule for rule in rules if is_tracked(rule[0])]):
        record(result, [rule[0] for rule in kept], _follow_rules, *[rule[1:] for rule in kept])
    return result


def _follow_rules(grad: Tensor, wanted: Sequence[bool], *rules: tuple[Any, ...]) -> list[Tensor | None]:
    return [rule[0](grad, *rule[1:]) if is_wanted else None for rule, is_wanted in zip(rules, wanted, strict=True)]


def _saved(item: Any, step: Step) -> Any:
    if isinstance(item, Tensor):
        origin, snapshot = item._origin, fusion.snapshot(item._value)
        is_result = origin is not None and origin.step is step
        return _Saved(snapshot, None, origin.number) if origin and is_result else _Saved(snapshot, origin, None)
    return tuple([_saved(part, step) for part in item]) if type(item) is tuple else item


def _recalled(item: Any, step: Step) -> Any:
    if isinstance(item, _Saved):
        tensor = Tensor(fusion.recalled(item.snapshot), is_alias=True)
        tensor._own_origin = (
            item.origin if item.number is None else Origin(step, item.number, tensor.shape, tensor.dtype)
        )
        return tensor
    return tuple([_recalled(part, step) for part in item]) if type(item) is tuple else item
