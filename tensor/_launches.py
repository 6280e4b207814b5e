"""Tapes a plain launch on tensors. Its gradient comes from `kp.vjp`, and any refusal waits for the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.launches import LaunchSite, frozen, launch_vjp, no_gradient, unwrapped
from tensor import _ops as ops
from tensor._core import fusion, tape
from tensor._core.dtypes import working_dtype
from tensor._core.modes import modes, no_grad
from tensor._core.oplog import logged_with_numbers, report_kernel
from tensor._core.tensor import Tensor
from tensor._core.values import stored, unchanged
from tensor._ops.views import base_of, is_untaped, track_write

_WRITES_A_LEAF = (
    "it also writes a leaf that requires gradients, as an optimiser does; "
    "update a clone() of the leaf, or launch it under T.no_grad()"
)
_WRITES_AN_UNTAPED_VIEW = "it writes a view that was made under T.no_grad(); make the view with gradients on"
_FREED = "it keeps part of an output whose graph a backward pass has freed; give it a new tensor, or a detached one"
_SECOND_DERIVATIVE = "kp.vjp gives no second derivative; make it a T.custom_op whose backward= is made of tensor ops"


class _Launch(NamedTuple):
    site: LaunchSite
    grid: Any
    device: kp.Device
    outputs: list[int]  # the positions of the float tensors that it writes
    freed: list[int]  # of those whose old contents had a graph that is gone


class _Unsaved(NamedTuple):
    """An array whose contents the backward kernel does not read, or has from an earlier argument."""

    shape: tuple[int, ...]
    dtype: Any


def deferrer() -> Callable[..., None] | None:
    """`Tensor.__kernelpy_defer__`."""
    return None if modes.log is None else _log_launch


def _log_launch(kernel: kp.Kernel, grid: Any, *call: Any) -> None:
    *arguments, device, workgroup = call
    pairs = zip(kernel._parameters.taking(len(arguments)), arguments, strict=True)
    # In a list, a constant is not taken for a number that may change.
    _launch(kernel, (grid, device, workgroup), *[[x] if p.annotation is kp.Const else x for p, x in pairs])


@logged_with_numbers
def _launch(kernel: kp.Kernel, options: tuple[Any, Any, Any], *given: Any) -> None:
    pairs = zip(kernel._parameters.taking(len(given)), given, strict=True)
    grid, device, workgroup = options
    kernel._dispatcher.launch(grid, *[x[0] if p.annotation is kp.Const else x for p, x in pairs], device, workgroup)
    report_kernel(kernel)


def tape_launch(site: LaunchSite, grid: Any, *arguments: Any) -> None:
    """`Tensor.__kernelpy_tape__`."""
    if modes.tracks_gradients:
        for x in arguments:
            if isinstance(x, Tensor) and (x._edge is not None or x._base_edge is not None):
                return _tape(site, grid, arguments)


def _tape(site: LaunchSite, grid: Any, arguments: Sequence[Any]) -> None:
    targets = {at: arguments[at] for at in site.outputs if isinstance(arguments[at], Tensor)}
    for x in targets.values():
        if (base := base_of(x)).requires_grad and (base.is_leaf or is_untaped(x)):
            reason = _WRITES_A_LEAF if base.is_leaf else _WRITES_AN_UNTAPED_VIEW
            return _tape_refusal(site.kernel.__name__, reason, list(targets.values()), arguments)

    # A loop may reuse an output. Its old graph must not be reached, unless the old contents matter.
    filled = [at for at, x in targets.items() if x.requires_grad and site.fills(at, grid, x.shape)]
    freed = [at for at, x in targets.items() if at not in filled and _is_freed(x)]
    inputs = [None if at in filled or at in freed else x for at, x in enumerate(arguments)]
    if not tape.is_tracked(*inputs):
        inputs, freed = [None if at in filled else x for at, x in enumerate(arguments)], []

    results = tuple([x if x._base is None else x.detach() for x in targets.values()])
    if tape.is_tracked(*inputs):
        launch = _Launch(site, grid, results[0].device, list(targets), freed)
        tape.record(results, inputs, _backward, launch, _saved(site, arguments))
        for x in (arguments[site.first_of(at)] for at in site.updated):
            if isinstance(x, Tensor):  # this copies what was saved, which a launcher has already done for the others
                fusion.prepare_to_write(x._value.memory)
        for x, result in zip(targets.values(), results, strict=True):
            if x._base is not None:
                track_write(x._base, x, result)
        return
    for x in (targets[at] for at in filled):
        if x._base is None and _is_freed(x):
            x._own_edge = None
        else:
            track_write(base_of(x), x, x.detach())


def _is_freed(x: Tensor) -> bool:
    return not x.is_leaf and x._edge is not None and x._edge.node.backward is None


def _saved(site: LaunchSite, arguments: Sequence[Any]) -> tuple[Any, ...]:
    saved = list(map(frozen, arguments))
    needed = {*site.unchanged, *map(site.first_of, site.updated)}
    for at in set(site.changed) - needed:
        saved[at] = _Unsaved((array := unwrapped(saved[at])).shape, array.dtype)
    for at in needed:
        if not isinstance(saved[at], Tensor):  # nothing would tell of a later write
            array = unwrapped(saved[at])
            saved[at] = array.copy() if isinstance(array, np.ndarray) else lib.map(unchanged, array, dtype=array.dtype)
    return tuple(saved)


def _backward(
    grads: Sequence[Tensor | None], wanted: Sequence[bool], launch: _Launch, saved: Sequence[Any]
) -> list[Tensor | None]:
    site, grid, device, outputs, freed = launch
    name = site.kernel.__name__
    seeds = {at: grad for at, grad in zip(outputs, grads, strict=True) if grad is not None}
    kept = [at for at in outputs if wanted[at] or at in freed]
    watched = [at for at in kept if at in seeds and at not in site.updated]
    arrays = {at: seed._array() for at, seed in seeds.items()}
    for at in seeds.keys() & site.updated:  # the backward kernel replaces it
        arrays[at] = lib.map(unchanged, arrays[at], dtype=working_dtype(arrays[at].dtype))
    # Without a gradient for such an output, `kp.vjp` would take what the kernel reads of it for a constant.
    read = [at for at, is_wanted in enumerate(wanted) if is_wanted and at not in outputs]
    for at in (at for at in (*kept, *read) if at not in seeds):
        arrays[at] = kp.zeros(saved[at].shape, working_dtype(saved[at].dtype), device)
    stores = launch_vjp(site, grid, _arguments(site, saved, device), arrays, watched, device)

    gradients: list[Tensor | None] = [None] * len(saved)
    for at in (*read, *(at for at in kept if at in site.updated)):
        gradients[at] = total = Tensor(stored(arrays[at]))
        if modes.tracks_gradients:
            tape.record(total, [*saved, *grads], _refuse, name, _SECOND_DERIVATIVE)
    for at, is_stored in zip(watched, stores, strict=True):
        gradients[at] = _where_left_alone(Tensor(stored(is_stored)) == 0, seeds[at])
    for at in freed:
        if (left := gradients[at]) is not None:
            _require_zeros(name, left)
    return gradients


def _where_left_alone(is_left: Tensor, grad: Tensor) -> Tensor:
    """For complex numbers, `is_left` has an axis for their parts."""
    if grad.dtype.is_complex:
        return ops.view_as_complex(ops.where(is_left, ops.view_as_real(grad), 0))
    return ops.where(is_left, grad, 0)


def _arguments(site: LaunchSite, saved: Sequence[Any], device: kp.Device) -> list[Any]:
    arguments: list[Any] = []
    for at, x in enumerate(saved):
        if isinstance(x, _Unsaved):
            arguments.append(arguments[first] if (first := site.first_of(at)) < at else kp.empty(*x, device))
        else:
            arguments.append(x._array() if isinstance(x, Tensor) else x)
    return arguments


def _require_zeros(name: str, gradient: Tensor) -> None:
    with no_grad():
        is_needed = ops.any(gradient != 0)
    if modes.recording is not None:  # where no value can be read
        _check_freed[1](is_needed._array())
    elif is_needed:
        raise no_gradient(name, _FREED)


@kp.kernel
def _check_freed(is_needed: Any) -> None:
    assert not is_needed[()], "a launch keeps part of an output whose graph a backward pass has freed; detach it"


def _tape_refusal(name: str, reason: str, targets: Sequence[Tensor], arguments: Sequence[Any]) -> None:
    """A leaf stays a leaf, as under `no_grad`. The other outputs have no gradient, and it is an error to ask for it."""
    inputs = [base_of(x) for x in arguments if isinstance(x, Tensor)]
    results = tuple([base for base in map(base_of, targets) if not (base.requires_grad and base.is_leaf)])
    if not all(_is_refused(result, inputs) for result in results):  # or an optimiser's state would grow a graph
        tape.record(results, inputs, _refuse, name, reason)


def _is_refused(result: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether its gradient for each of these is an error already."""
    if result._edge is None or (node := result._edge.node).backward is not _refuse:
        return False
    return all(x._edge is None or x._edge.node is node or x._edge in node.inputs for x in inputs)


def _refuse(grads: object, wanted: Sequence[bool], name: str, reason: str) -> Sequence[None]:
    raise no_gradient(name, reason)
