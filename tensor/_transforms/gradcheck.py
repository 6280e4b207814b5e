"""Checks gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.modes import enable_grad
from tensor._core.tensor import Tensor
from tensor._transforms import trees
from tensor._transforms.gradients import gradients_of

Host = np.ndarray[Any, Any]

_STEPS_AND_TOLERANCES = {kp.f64: (1e-6, 1e-5), kp.f32: (2e-3, 5e-3)}


def gradcheck(
    f: Callable[..., Any], inputs: Tensor | Sequence[Any], *, eps: float | None = None, tolerance: float | None = None
) -> bool:
    """Compares the Jacobian of `f(*inputs)` with central differences, and gives True or an `AssertionError`.

    It checks the inputs that require gradients, or all the floats if none does. Use f64, and small tensors: each
    element of an input takes two calls. Errors count relative to the largest entry, or to 1 if that is less.
    A complex number counts as its two parts.
    """
    arguments = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    floats = {at: x for at, x in enumerate(arguments) if isinstance(x, Tensor) and x.dtype.is_inexact}
    checked = {at: x for at, x in floats.items() if x.requires_grad} or floats
    if not any(x.size for x in checked.values()):
        raise ValueError("gradcheck has nothing to check: no input is a tensor with floats in it")
    if paired := [at for at, x in checked.items() if x.dtype.is_complex]:
        for at in paired:
            arguments[at] = ops.view_as_real(checked[at].detach()).requires_grad_(checked[at].requires_grad)
        return gradcheck(partial(_of_parts, f, paired), arguments, eps=eps, tolerance=tolerance)
    if any(x.dtype.is_narrow_float for x in checked.values()):
        raise TypeError("finite differences of floats under 32 bits are mostly rounding; cast the inputs to f64 or f32")
    variables = {at: x.detach().clone().requires_grad_() for at, x in checked.items()}
    edges = [x._edge for x in variables.values() if x._edge]
    with enable_grad():
        outputs = _outputs(f, arguments, variables)
        rows = [
            gradients_of(outputs, seed, list(variables.values()), edges, create_graph=False, retain_graph=True)
            for seed in ops.asarray(np.eye(outputs.size), dtype=outputs.dtype, device=outputs.device)
        ]
    for number, (at, x) in enumerate(checked.items()):
        usual_step, usual_tolerance = _STEPS_AND_TOLERANCES[kp.f32 if outputs.dtype is not kp.f64 else x.dtype]
        derived = np.array([row[number].numpy().reshape(-1) for row in rows], np.float64)
        measured = _differences(f, arguments, at, usual_step if eps is None else eps).reshape(derived.T.shape).T
        _compare(derived, measured, at, x.shape, usual_tolerance if tolerance is None else tolerance)
    return True


def _of_parts(f: Callable[..., Any], paired: list[int], *arguments: Any) -> Any:
    return f(*(ops.complex(x[..., 0], x[..., 1]) if at in paired else x for at, x in enumerate(arguments)))


def _outputs(f: Callable[..., Any], arguments: list[Any], replaced: dict[int, Tensor]) -> Tensor:
    """Every float that `f` gives, in one vector."""
    leaves: list[Any] = []
    trees.flatten(f(*(replaced.get(at, each) for at, each in enumerate(arguments))), leaves)
    tensors = [ops.view_as_real(x) if x.dtype.is_complex else x for x in leaves if isinstance(x, Tensor)]
    floats = [each.reshape(-1) for each in tensors if each.dtype.is_float and each.size]
    if not floats:
        raise ValueError("gradcheck has nothing to check: the function gives no tensor with floats in it")
    return ops.concat(floats)


def _differences(f: Callable[..., Any], arguments: list[Any], at: int, step: float) -> Host:
    host, device, columns = arguments[at].numpy(), arguments[at].device, []
    for index in np.ndindex(host.shape):
        above, below = host.copy(), host.copy()
        above[index] += step * max(1, abs(host[index]))
        below[index] -= step * max(1, abs(host[index]))
        high, low = (_outputs(f, arguments, {at: ops.asarray(x, device=device)}).numpy() for x in (above, below))
        columns.append((high.astype(np.float64) - low) / (float(above[index]) - float(below[index])))
    return np.array(columns)


def _compare(derived: Host, measured: Host, at: int, shape: tuple[int, ...], tolerance: float) -> None:
    if not derived.size:
        return
    allowed = tolerance * max(1, np.abs(measured[np.isfinite(measured)]).max(initial=0))
    errors = np.nan_to_num(np.abs(derived - measured), nan=np.inf)
    output, element = np.unravel_index(errors.argmax(), errors.shape)
    if errors[output, element] > allowed:
        raise AssertionError(
            f"the gradient of output element {output} with respect to element "
            f"{tuple(map(int, np.unravel_index(element, shape)))} of input {at} is {derived[output, element]:.6g}, "
            f"but finite differences give {measured[output, element]:.6g}, and they may differ by {allowed:.2g}"
        )
