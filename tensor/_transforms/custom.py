"""Makes a kernel an op on tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.interop.launches import frozen
from kernelpy.interop.op import KernelOp
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.dtypes import working_dtype
from tensor._core.modes import no_grad
from tensor._core.oplog import logged, report_impure, report_kernel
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
    its gradient are tuples. Without `backward`, `kp.vjp` derives the gradient.
    """
    shared = KernelOp(kernel, outputs, grid, backward)
    name = shared.name

    def op(*given: Any) -> Any:
        inputs = shared.flattened(given)
        require_tensors(name, *(each for each in inputs if isinstance(each, Tensor)))
        outputs = tuple([(key, *spec) for key, spec in shared.outputs(inputs).items()])
        results = run_logged((shared.grid(inputs), outputs), *inputs)
        return results[0] if len(results) == 1 else results

    def run(launch: tuple[Any, Any], *inputs: Any) -> tuple[Tensor, ...]:
        grid, outputs = launch
        device = next(each.device for each in inputs if isinstance(each, Tensor))
        made = {key: ops.zeros(shape, dtype=dtype, device=device) for key, shape, dtype in outputs}
        is_tracked = tape.is_tracked(*inputs)
        kept = shared.launch(grid, inputs, made, _empty if is_tracked else None)
        if isinstance(kernel, kp.Kernel):
            report_kernel(kernel)
        else:
            report_impure()  # its settings and its grid may change
        results = tuple(made.values())
        if is_tracked:  # the tape keeps only tensors as they are now
            saved = tuple(ops.asarray(x, device=device) if _is_foreign(x) else frozen(x) for x in inputs)
            tape.record(results, inputs, run_backward, grid, tuple(made), results, saved, kept, pure=backward is None)
        return results

    run_logged = logged(run, takes_numbers=not shared.has_constants)

    def run_backward(
        grads: Sequence[Tensor | None],
        wanted: Sequence[bool],
        grid: Any,
        names: Sequence[str],
        results: Any,
        inputs: Any,
        kept: Any,
    ) -> Sequence[Tensor | None]:
        if backward is None:
            given = _derived(shared, grid, dict(zip(names, grads, strict=True)), wanted, results, inputs, kept)
        else:
            full = [ops.zeros_like(out) if grad is None else grad for grad, out in zip(grads, results, strict=True)]
            given = shared.run_backward(full, results, inputs)
        return [_checked(name, gradient, x, [*inputs, *grads]) for gradient, x in zip(given, inputs, strict=True)]

    op.__name__ = op.__qualname__ = name
    return op


def _empty(shape: tuple[int, ...], dtype: Any, device: kp.Device) -> Tensor:
    return ops.empty(shape, dtype=dtype, device=device)


def _is_foreign(x: object) -> bool:
    return hasattr(type(x), "__dlpack__") and not isinstance(x, Tensor | np.generic)


def _derived(
    op: KernelOp,
    grid: Any,
    grads: Mapping[str, Tensor | None],
    wanted: Sequence[bool],
    results: Any,
    inputs: Any,
    kept: Any,
) -> Sequence[Tensor | None]:
    sums = {at: ops.zeros_like(x, dtype=working_dtype(x.dtype)) for at, x in enumerate(inputs) if wanted[at]}
    seeds = {name: grad for name, grad in grads.items() if grad is not None}
    with no_grad():
        op.launch_vjp(grid, inputs, dict(zip(grads, results, strict=True)), seeds, sums, *kept)
    return [sums.get(at) for at in range(len(inputs))]


def _checked(name: str, gradient: Tensor | None, x: object, sources: Sequence[object]) -> Tensor | None:
    """If it comes from a plain launch, its own gradient for any of `sources` must be an error, and not zero."""

    def refuse(_: Tensor) -> Tensor:
        raise RuntimeError(f"the op {name} has no second derivative; write its backward with tensor ops or custom ops")

    if gradient is None or not isinstance(x, Tensor):
        return gradient
    require_tensors(f"the backward of {name}", gradient, x)
    if gradient.requires_grad or not tape.is_tracked(x):
        return gradient
    return tape.derive(gradient.clone(), *((each, refuse) for each in sources))
