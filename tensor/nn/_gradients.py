"""Changes the gradients of parameters in place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from tensor import _ops as ops
from tensor._core.dtypes import working_dtype
from tensor._core.modes import no_grad
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.mapping import cast
from tensor._ops.views import assign


def clear(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter._set_grad(None)
        elif (grad := parameter.grad) is not None:
            grad.detach()[...] = 0


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients down until their joint norm is at most `max_norm`. Gives the norm that they had."""
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"clip_grad_norm_ needs max_norm >= 0 and norm_type > 0, but got {max_norm} and {norm_type}")
    grads = _gradients("clip_grad_norm_", parameters)
    if not grads:
        return ops.zeros(())
    with no_grad():
        sizes = (ops.abs(cast(grad, working_dtype(grad.dtype))) for grad in grads if grad.size)
        zero = ops.zeros((), device=grads[0].device)
        if norm_type == math.inf:
            norm = functools.reduce(ops.maximum, map(ops.max, sizes), zero)
        else:
            norm = functools.reduce(operator.add, (ops.sum(size**norm_type) for size in sizes), zero) ** (1 / norm_type)
        ops.evaluate(norm, scale := ops.minimum(max_norm / (norm + 1e-6), 1))
        for grad in grads:
            grad *= scale
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Holds each element of the gradients between `-clip_value` and `clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_ needs clip_value >= 0, but got {clip_value}")
    with no_grad():
        for grad in _gradients("clip_grad_value_", parameters):
            assign(grad, ops.clip(grad, -clip_value, clip_value), is_last_use=True)


def _gradients(name: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    distinct = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    for parameter in distinct:
        require_tensors(name, parameter)
    return [parameter.grad for parameter in distinct if parameter.grad is not None]
