"""Runs the tape backwards."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator

import tensor as T
from tensor._core import fusion
from tensor._core.modes import Setting, modes
from tensor._core.tape import Origin, Step
from tensor._core.tensor import Tensor
from tensor._core.values import stored
from tensor._core.windows import is_contiguous

_Gradients = dict[Step, list[Tensor | None]]  # of each result of a step


def backward(root: Tensor, gradient: Tensor | None, retain_graph: bool, create_graph: bool) -> None:
    origin, seed = seeded(root, gradient)
    steps = history(origin.step)
    leaves = {step for step in steps if step.leaf is not None and step.leaf() is not None}
    # The whole pass comes first, so that an op whose gradient fails leaves each `.grad` as it was.
    for step, box in list(flow(origin, seed, steps, leaves, retain_graph, create_graph)):
        if step.leaf and (leaf := step.leaf()) is not None and leaf.requires_grad and leaf.is_leaf:
            with Setting("tracks_gradients", create_graph):
                _accumulate(leaf, box)


def seeded(root: Tensor, gradient: Tensor | None) -> tuple[Origin, Tensor]:
    """Where the backward pass starts, and with what."""
    if root._origin is None:
        raise RuntimeError(
            "this tensor has no gradient: none of its inputs has requires_grad=True, "
            "or it was made under T.no_grad, detached, or returned by T.jit"
        )
    if gradient is None:
        if root.size != 1:
            raise RuntimeError(f"a tensor of shape {root.shape} needs a gradient to start from; pass one, or sum it")
        return root._origin, T.ones_like(root)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"a gradient is a tensor, not {type(gradient).__name__}; make one with T.asarray")
    if gradient.shape != root.shape or gradient.device is not root.device:
        raise ValueError(
            f"the gradient has shape {gradient.shape} on {gradient.device}, "
            f"but the tensor has shape {root.shape} on {root.device}"
        )
    return root._origin, gradient.clone()  # it may be a `.grad` that this pass adds to


def history(last: Step, since: int = 0) -> list[Step]:
    """The steps that led to `last`, oldest first, without those before the time `since`."""
    found, frontier = {last}, [last]
    while frontier:
        step = frontier.pop()
        if step.is_freed and step.time >= since:
            raise RuntimeError(
                "a backward pass has freed part of this graph; give the first one retain_graph=True, "
                "or detach what is carried over from it"
            )
        for origin in step.inputs:
            if origin is not None and origin.step not in found and origin.step.time >= since:
                found.add(origin.step)
                frontier.append(origin.step)
    return sorted(found, key=lambda step: step.time)


def flow(
    root: Origin, seed: Tensor, steps: list[Step], targets: Collection[Step], retain_graph: bool, create_graph: bool
) -> Iterator[tuple[Step, list[Tensor | None]]]:
    """Each target that a gradient reaches, with a list of it alone, so that the caller can take the last reference."""
    wanted: set[Step] = set()
    for step in steps:
        if step in targets or any(origin is not None and origin.step in wanted for origin in step.inputs):
            wanted.add(step)
    gradients: _Gradients = {}
    with Setting("tracks_gradients", create_graph):
        _add(gradients, root, seed)
    for step in reversed(steps):
        if step in targets:
            if step in gradients:
                yield step, gradients.pop(step)
        elif step in wanted:
            if step in gradients:
                with Setting("tracks_gradients", create_graph):
                    _pass_on(gradients, step, wanted)
            if not retain_graph:
                step.free()


def _pass_on(gradients: _Gradients, step: Step, wanted: set[Step]) -> None:
    assert step.backward is not None
    arrived, wants = gradients.pop(step), [origin is not None and origin.step in wanted for origin in step.inputs]
    passed = step.backward(arrived[0] if step.results is None else tuple(arrived), wants, *step.recall())
    for origin, is_wanted, gradient in zip(step.inputs, wants, passed, strict=True):
        if origin is not None and is_wanted and gradient is not None:
            _add(gradients, origin, gradient)


def _add(gradients: _Gradients, origin: Origin, gradient: Tensor) -> None:
    if gradient.shape != origin.shape:
        gradient = _unbroadcast(gradient, origin.shape)
    if gradient.dtype is not origin.dtype:
        gradient = T.astype(gradient, origin.dtype)
    totals = gradients.setdefault(origin.step, [None] * (origin.step.results or 1))
    total = totals[origin.number]
    totals[origin.number] = gradient if total is None else total + gradient


def _unbroadcast(gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != gradient.shape[axis])
    return T.reshape(T.sum(gradient, axis=axes) if axes else gradient, shape)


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
