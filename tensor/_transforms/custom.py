"""Makes a kernel an op on tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import kernelpy as kp
import tensor as T
from tensor._core import tape
from tensor._core.tensor import Tensor, require_tensors


def custom_op(
    kernel: kp.Kernel | kp.TunedKernel,
    *,
    outputs: Callable[..., Mapping[str, tuple[Any, Any]]],
    grid: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A function of the kernel's parameters other than its outputs, which it makes, zeroes and returns.

    `outputs(*inputs)` gives `{parameter: (shape, dtype)}`, and `grid(*inputs)` the grid.
    `backward(grad, result, *inputs)` gives a gradient, or None, for each input. With several outputs, the result and
    its gradient are tuples.
    """
    if not isinstance(kernel, kp.Kernel | kp.TunedKernel):
        raise TypeError(f"custom_op takes a @kernel, not {type(kernel).__name__}")
    name, parameters = kernel.__name__, list(inspect.signature(inspect.unwrap(kernel)).parameters)

    def op(*inputs: Any) -> Any:
        device = require_tensors(name, *(each for each in inputs if isinstance(each, Tensor)))
        wanted = outputs(*inputs)
        if not wanted or not set(wanted) <= set(parameters):
            raise ValueError(f"the outputs are {list(wanted)}, but the parameters of {name} are {parameters}")
        made = {key: T.zeros(shape, dtype=dtype, device=device) for key, (shape, dtype) in wanted.items()}
        arguments = [_Input(each, name, at) if isinstance(each, Tensor) else each for at, each in enumerate(inputs)]
        for key in sorted(made, key=parameters.index):
            if parameters.index(key) <= len(arguments):
                arguments.insert(parameters.index(key), made[key])
        by_name = {key: result for key, result in made.items() if parameters.index(key) >= len(arguments)}
        kernel[grid(*inputs)](*arguments, **by_name)
        results = tuple(made.values())
        tape.record(results, inputs, run_backward, results, inputs)
        return results[0] if len(results) == 1 else results

    def run_backward(grads: Sequence[Tensor | None], _: object, results: Any, inputs: Any) -> Sequence[Tensor | None]:
        if backward is None:
            raise RuntimeError(f"the op {name} has no gradient; give custom_op a backward=")
        full = tuple(
            T.zeros_like(result) if grad is None else grad for grad, result in zip(grads, results, strict=True)
        )
        given = backward(full[0], results[0], *inputs) if len(results) == 1 else backward(full, results, *inputs)
        return _checked(name, given if isinstance(given, tuple | list) else (given,), inputs)

    op.__name__ = op.__qualname__ = name
    return op


class _Input:
    """A kernel argument that refuses to be written, since the tape would not know."""

    def __init__(self, tensor: Tensor, op: str, position: int) -> None:
        self._tensor, self._op, self._position = tensor, op, position

    def __kernelpy_array__(self, written: bool) -> kp.Array:
        if written:
            raise ValueError(f"kernel {self._op} writes to input {self._position}; name that among the outputs")
        return self._tensor._array()


def _checked(name: str, gradients: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Tensor | None]:
    if len(gradients) != len(inputs):
        raise ValueError(f"the backward of {name} gave {len(gradients)} gradients for {len(inputs)} inputs")
    for position, (gradient, x) in enumerate(zip(gradients, inputs, strict=True)):
        if gradient is not None and isinstance(x, Tensor):
            require_tensors(f"the backward of {name}", gradient, x)
            if gradient.shape != x.shape:
                raise ValueError(
                    f"the backward of {name} gave a gradient of shape {gradient.shape} "
                    f"for input {position}, which has shape {x.shape}"
                )
            if T.is_grad_enabled() and x.requires_grad and not gradient.requires_grad:
                gradients = [*gradients[:position], _final(name, gradient, x), *gradients[position + 1 :]]
    return gradients


def _final(name: str, gradient: Tensor, x: Tensor) -> Tensor:
    """A gradient from a plain launch, whose own gradient must be an error and not zero."""

    def refuse(_: Tensor) -> Tensor:
        raise RuntimeError(f"the op {name} has no second derivative; write its backward with tensor ops or custom ops")

    return tape.derive(gradient.clone(), (x, refuse))
