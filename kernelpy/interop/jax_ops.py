"""`jax_op`: a kernel as a function of JAX, which a buffer callback launches on XLA's own memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from kernelpy.backends.device import Device
from kernelpy.backends.hooks import using_hook
from kernelpy.interop.op import KernelOp, Outputs
from kernelpy.ir.types import DType, as_dtype
from kernelpy.lang.components import frozen
from kernelpy.lang.guards import constant_key
from kernelpy.runtime.arrays import dlpack
from kernelpy.runtime.arrays.array import Array, ArrayAnnotation, viewing
from kernelpy.runtime.arrays.descriptors import Access
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Const
from kernelpy.runtime.tuning.autotune import TunedKernel


def jax_op(
    kernel: Kernel | TunedKernel,
    *,
    outputs: Outputs,
    grid: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """As `T.custom_op`, on JAX's arrays. It works under `jax.jit`, `jax.grad` and `jax.vmap`."""
    shared = KernelOp(kernel, outputs, grid, backward)

    def op(*given: Any) -> Any:
        inputs = shared.flattened(given)
        arrays = {at: x for at, x in enumerate(inputs) if isinstance(x, jax.Array | np.ndarray)}
        others = {at: frozen(x) for at, x in enumerate(inputs) if at not in arrays}
        key = len(inputs), *((at, constant_key(x)) for at, x in others.items())
        results = _jitted(_Call(shared, key, others, tuple(arrays)), *arrays.values())
        return results[0] if len(results) == 1 else results

    op.__name__ = op.__qualname__ = shared.name
    return op


@dataclass(frozen=True)
class _Call:
    """What JAX holds static: the inputs that are not arrays, by position, and the positions of those that are."""

    op: KernelOp
    key: Hashable
    others: Mapping[int, Any] = field(compare=False)
    positions: tuple[int, ...] = field(compare=False)

    def inputs(self, arrays: Sequence[Any]) -> list[Any]:
        by_position = {**self.others, **dict(zip(self.positions, arrays, strict=True))}
        return [by_position[at] for at in sorted(by_position)]


class _Launches:
    """The launches of one call, as JAX traces it."""

    def __init__(self, call: _Call, arrays: Sequence[jax.Array]) -> None:
        self._call, self._op, inputs = call, call.op, call.inputs(arrays)
        self._grid = self._op.grid(inputs)
        self._results = {name: self._described(name, *each) for name, each in self._op.outputs(inputs).items()}
        parameters = self._op.parameters(inputs, self._results)
        is_double = any(
            x.dtype in (np.float64, np.complex128) and not x.weak_type for x in (*arrays, *self._results.values())
        )
        self._arrays, self._are_numbers = [], []
        for x, (name, annotation) in zip(arrays, map(parameters.__getitem__, call.positions), strict=True):
            if annotation is Const:
                raise TypeError(f"{name} is a kp.Const of {self._op.name}; pass a Python value, static under jax.jit")
            # JAX traces a Python number as a 0-d array whose type is weak.
            is_number = not x.ndim and not isinstance(annotation, ArrayAnnotation) and bool(annotation or x.weak_type)
            if is_number and x.weak_type and isinstance(annotation, DType) and annotation.is_inexact:
                x = x.astype(annotation.dtype)
            elif is_number and x.weak_type and (jnp.iscomplexobj(x) or annotation is complex):
                x = x.astype(np.complex128 if is_double else np.complex64)
            elif is_number and x.weak_type and (_is_float(x) or annotation is float):
                x = x.astype(np.float64 if is_double else np.float32)
            self._arrays.append(x)
            self._are_numbers.append(is_number)

    def _described(self, name: str, shape: Any, dtype: Any) -> jax.ShapeDtypeStruct:
        dtype = as_dtype(dtype).dtype
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"the output {name} of {self._op.name} is {dtype}, which needs jax_enable_x64")
        return jax.ShapeDtypeStruct(tuple(shape) if isinstance(shape, Sequence) else (shape,), dtype)

    def forward(self) -> tuple[jax.Array, ...]:
        def launch(inputs: list[Any], made: list[Array]) -> None:
            op.launch(grid, inputs, dict(zip(names, made, strict=True)))

        op, grid, names = self._op, self._grid, list(self._results)
        return tuple(self._callback(launch, list(self._results.values())))

    def backward(self, seeds: Sequence[Any], results: Sequence[Any], wanted: Sequence[int]) -> list[jax.Array]:
        """The gradients of the arrays that are `wanted`. A result that has no gradient has None as its seed."""

        def launch(inputs: list[Any], made: list[Array], results: dict[str, Array], seeds: dict[str, Array]) -> None:
            op.launch_vjp(grid, inputs, results, seeds, dict(zip(positions, made, strict=True)))

        op, grid, positions = self._op, self._grid, [self._call.positions[at] for at in wanted]
        chosen = [self._arrays[at] for at in wanted]
        sums = [jax.ShapeDtypeStruct(x.shape, x.dtype if x.dtype.itemsize > 4 else np.float32) for x in chosen]
        # JAX's complex gradients are the conjugates of ours.
        given = {name: jnp.conj(seed) for name, seed in zip(self._results, seeds, strict=True) if seed is not None}
        return [*map(jnp.conj, self._callback(launch, sums, dict(zip(self._results, results, strict=True)), given))]

    def _callback(self, launch: Callable[..., None], made: list[jax.ShapeDtypeStruct], *extras: Any) -> list[jax.Array]:
        """XLA keeps the callback, so it must hold no tracer, and so not `self`."""

        def callback(context: Any, *buffers: Any) -> None:
            made, arrays, *extras = jax.tree.map(_viewed, buffers)
            with using_hook(None), _in_order(made[0].device, context):
                for array in made:
                    if array.size:
                        array.device._zero(array._storage)
                values = [
                    _number(x, weak) if is_number else x for x, (is_number, weak) in zip(arrays, kinds, strict=True)
                ]
                launch(call.inputs(values), made, *extras)

        call = self._call
        kinds = [(is_number, x.weak_type) for is_number, x in zip(self._are_numbers, self._arrays, strict=True)]
        run = jax.custom_jvp(buffer_callback(callback, made, vmap_method="sequential"))
        run.defjvp(functools.partial(_refuse_second_derivative, self._op.name))
        return list(run(self._arrays, *extras))


def _viewed(buffer: Any) -> Array:
    """An input that a kernel writes is refused by the op, whose message is the more useful."""
    descriptor, storage, address = dlpack.take(buffer)
    return viewing(descriptor.device, storage, descriptor.dtype, descriptor.view.at(address), Access.IMPORTED)


def _number(array: Array, is_weak: bool) -> Any:
    return array.numpy().item() if is_weak else array.numpy()[()]


@contextmanager
def _in_order(device: Device, context: Any) -> Iterator[None]:
    """On a GPU, the launches follow what XLA has sent to its stream, and precede what it will send."""
    if device._in_host_memory:
        yield
        return
    device._wait_for(context.stream)
    try:
        yield
    finally:
        device._hand_over(context.stream or None)


def _refuse_second_derivative(name: str, *_: Any) -> Any:
    raise RuntimeError(f"the op {name} has no second derivative; write its backward with JAX's functions or jax_op's")


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(call: _Call, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    return _Launches(call, [jnp.asarray(x) for x in arrays]).forward()


def _apply_and_save(call: _Call, *primals: Any) -> tuple[Any, Any]:
    arrays = [primal.value for primal in primals]
    wanted = {at: () for at, primal in enumerate(primals) if primal.perturbed and _is_float(primal.value)}
    results = _apply(call, *arrays)
    return results, (arrays, results, wanted)  # the keys of a dict stay static


def _differentiate(call: _Call, saved: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    arrays, results, wanted = saved
    arrays = [jnp.asarray(x) for x in arrays]
    seeds = [
        None if isinstance(grad, jax.custom_derivatives.SymbolicZero) or not _is_float(result) else grad
        for grad, result in zip(grads, results, strict=True)
    ]
    if not wanted or all(seed is None for seed in seeds):
        return (None,) * len(arrays)
    if call.op.backward is None:
        found = dict(zip(wanted, _Launches(call, arrays).backward(seeds, results, list(wanted)), strict=True))
    else:
        full = [jnp.zeros_like(result) if seed is None else seed for seed, result in zip(seeds, results, strict=True)]
        given = call.op.run_backward(full, results, call.inputs(arrays))
        found = {at: given[call.positions[at]] for at in wanted}
    return tuple(None if found.get(at) is None else _like(found[at], x) for at, x in enumerate(arrays))


def _like(gradient: Any, x: jax.Array) -> jax.Array:
    """A real number may have been passed for a complex parameter."""
    return jnp.asarray(gradient if jnp.iscomplexobj(x) else jnp.real(gradient), x.dtype)


_apply.defvjp(_apply_and_save, _differentiate, symbolic_zeros=True)
_jitted = jax.jit(_apply, static_argnums=0)  # or each call outside `jax.jit` would compile
