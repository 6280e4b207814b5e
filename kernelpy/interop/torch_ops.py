"""`torch_op`: a kernel as an operator of `torch.library`.

A kernel takes its types from each call, but an operator has one schema. So its inputs travel as a list for each
kind, with a token for each in `kinds`, by which they are put back in order.

The dispatcher costs several times what the launches do. So where it would only pass a call on, the call skips it.
"""

from __future__ import annotations

import functools
import itertools
import marshal
import re
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelpy.interop.flat import flattened
from kernelpy.interop.op import KernelOp, Outputs
from kernelpy.ir.types import as_dtype
from kernelpy.lang.guards import constant_key
from kernelpy.passes.vjp.memory import NarrowGradientError
from kernelpy.runtime.arrays.foreign import DroppedGradientError
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.tuning.autotune import TunedKernel
from kernelpy.runtime.vjp.saving import Selection

_INPUTS = "Tensor[] tensors, SymInt[] ints, float[] floats, str kinds"
_PLAIN = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
_PLAIN_KEYS = functools.reduce(
    or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _PLAIN)
)
_Saved = tuple[Selection | None, Sequence[Tensor]]
_LARGE = 2**22  # elements of halves, whose gradient is worth compiling again to avoid a copy in f32
_taken: Counter[str] = Counter()
_tokens: dict[Hashable, str] = {}
_constants: dict[str, Any] = {}


def torch_op(
    kernel: Kernel | TunedKernel,
    *,
    outputs: Outputs,
    grid: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """As `T.custom_op`, on PyTorch's tensors. `op.lowered(*inputs)` gives the operator and its arguments."""
    operators = _Operators(KernelOp(kernel, outputs, grid, backward), _fingerprint(outputs))
    operator, directly = operators.forward, operators.forward_directly

    def op(*inputs: Any) -> Any:
        # PyTorch would drop a tangent silently.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, flattened(inputs))):
            raise RuntimeError(f"the op {op.__name__} has no forward-mode derivative; use reverse mode")
        packed = _packed(inputs)
        results = directly(*packed) if _can_skip_dispatcher(packed[0]) else operator(*packed)
        return results[0] if len(results) == 1 else tuple(results)

    op.__name__ = op.__qualname__ = kernel.__name__
    op.lowered = lambda *inputs: (operator, _packed(inputs))  # type: ignore[attr-defined]
    return op


class _Operators:
    """The backward pass is an operator too, so that `torch.compile` need not see into its launches."""

    def __init__(self, op: KernelOp, fingerprint: str) -> None:
        self._op = op
        self._summed_in_f32: set[int] = set()  # the positions of inputs whose elements have been found to be read twice
        stem = f"kernelpy::{re.sub(r'[^A-Za-z0-9_]', '_', op.name)}_{fingerprint}"
        _taken[stem] += 1
        name, define = f"{stem}_{_taken[stem]}", functools.partial(torch.library.custom_op, mutates_args=())
        self.forward = define(name, self._launch, schema=f"({_INPUTS}) -> Tensor[]")
        self.forward.register_fake(lambda *packed: [*self._results(_unpacked(*packed), torch.empty).values()])
        self.forward.register_autograd(self._differentiate_operator, setup_context=_save)
        schema = f"(Tensor[] grads, Tensor[] results, int[] wanted, {_INPUTS}) -> Tensor[]"
        self._backward = define(f"{name}_backward", self._gradients, schema=schema)
        self._backward.register_fake(lambda _, __, wanted, tensors, *___: [_empty(tensors[at]) for at in wanted])
        self._backward.register_autograd(lambda *_: _refuse_second_derivative(op.name))
        # As in an operator, Dynamo is not to trace a launch, even after a graph break.
        self.forward_directly, self._backward_directly = map(torch.compiler.disable, (self._apply, self._gradients))

    def _apply(self, tensors: list[Tensor], *others: Any) -> Any:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _Direct.apply(self, others, *tensors)
        return self._launch(tensors, *others)

    def _results(self, inputs: Sequence[Any], make: Callable[..., Tensor]) -> dict[str, Tensor]:
        places = list(dict.fromkeys(x.device for x in inputs if isinstance(x, Tensor)))
        if len(places) != 1:
            found = f"they are on {' and '.join(map(str, places))}" if places else "it got none"
            raise ValueError(f"the op {self._op.name} needs tensors on one device, but {found}")
        return {
            name: make(shape, dtype=_torch_dtype(dtype), device=places[0])
            for name, (shape, dtype) in self._op.outputs(inputs).items()
        }

    def _launch(self, tensors: list[Tensor], *others: Any) -> list[Tensor]:
        return self._launch_saving(tensors, others, saves=False)[0]

    def _launch_saving(self, tensors: list[Tensor], others: Sequence[Any], saves: bool) -> tuple[list[Tensor], _Saved]:
        def allocate(shape: tuple[int, ...], dtype: Any, _: object) -> Tensor:
            return tensors[0].new_empty(shape, dtype=_torch_dtype(dtype))

        inputs = _unpacked(_detached(tensors), *others)
        results = self._results(inputs, torch.zeros)
        saved = self._op.launch(self._op.grid(inputs), inputs, results, allocate if saves else None)
        return [*results.values()], saved

    def _differentiate_operator(self, context: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        return self._differentiate(context, grads, context.needs_input_grad[0]), *context.nothing

    def _differentiate(self, context: Any, grads: list[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
        saved, (ints, floats, kinds) = list(context.saved_tensors), context.others
        end = len(grads) + len(needed)
        results, tensors = saved[: len(grads)], saved[len(grads) : end]
        wanted = [at for at, is_needed in enumerate(needed) if is_needed]
        found = None
        if self._op.backward and torch.is_grad_enabled():  # so that autograd follows it, for a second derivative
            with suppress(DroppedGradientError):  # it makes plain launches, so it has none
                given = self._given(grads, results, wanted, tensors, ints, floats, kinds)
                found = [x if x.requires_grad else _Final.apply(x, self._op.name, *tensors, *grads) for x in given]
        if found is None:
            is_direct = not torch.is_grad_enabled() and _can_skip_dispatcher([*grads, *saved])
            packed = grads, results, wanted, tensors, ints, floats, kinds
            if is_direct:
                found = self._backward_directly(*packed, saved=(context.selection, saved[end:]))
            else:
                found = self._backward(*packed)
        gradients = dict(zip(wanted, found, strict=True))
        return [gradients.get(at) for at in range(len(tensors))]

    def _gradients(
        self,
        grads: list[Tensor],
        results: list[Tensor],
        wanted: list[int],
        tensors: list[Tensor],
        *others: Any,
        saved: _Saved = (None, ()),
    ) -> list[Tensor]:
        """As the fake says: each is contiguous, has its input's dtype, and shares memory with nothing."""
        grads, results, tensors = map(_detached, (grads, results, tensors))
        if self._op.backward is None:
            return self._derived(grads, results, wanted, tensors, *others, saved=saved)
        taken, gradients = {x.untyped_storage().data_ptr() for x in (*grads, *results, *tensors)}, []
        for at, given in zip(wanted, self._given(grads, results, wanted, tensors, *others), strict=True):
            is_new = given.untyped_storage().data_ptr() not in taken and not given.storage_offset()
            is_plain = is_new and given.dtype == tensors[at].dtype and given.is_contiguous()
            gradients.append(given if is_plain else _empty(tensors[at]).copy_(given))
            taken.add(gradients[-1].untyped_storage().data_ptr())
        return gradients

    def _derived(
        self,
        grads: list[Tensor],
        results: list[Tensor],
        wanted: list[int],
        tensors: list[Tensor],
        *others: Any,
        saved: _Saved,
    ) -> list[Tensor]:
        inputs = _unpacked(tensors, *others)
        names, positions = list(self._op.outputs(inputs)), _tensor_positions(inputs)
        chosen = {positions[at]: tensors[at] for at in wanted}
        seeds = {name: grad for name, grad in zip(names, grads, strict=True) if grad.is_floating_point()}
        outputs = dict(zip(names, results, strict=True))
        while True:
            narrow = {at for at, x in chosen.items() if x.itemsize == 2 and x.numel() >= _LARGE} - self._summed_in_f32
            types = {at: x.dtype if at in narrow or x.itemsize >= 4 else torch.float32 for at, x in chosen.items()}
            sums = {at: x.new_zeros(x.shape, dtype=types[at]) for at, x in chosen.items()}
            try:
                self._op.launch_vjp(self._op.grid(inputs), inputs, outputs, seeds, sums, *saved)
            except NarrowGradientError as error:
                parameters = self._op.parameters(inputs, outputs)
                self._summed_in_f32 |= {at for at in narrow if parameters[at].name == error.argument} or narrow
            else:
                return [sums[at] if types[at] is x.dtype else sums[at].to(x.dtype) for at, x in chosen.items()]

    def _given(
        self, grads: list[Tensor], results: list[Tensor], wanted: list[int], tensors: list[Tensor], *others: Any
    ) -> list[Tensor]:
        inputs = _unpacked(tensors, *others)
        given, found = self._op.run_backward(grads, results, inputs), []
        for position in map(_tensor_positions(inputs).__getitem__, wanted):
            gradient, x = given[position], inputs[position]
            if not (gradient is None or (isinstance(gradient, Tensor) and gradient.device == x.device)):
                raise TypeError(
                    f"the backward of {self._op.name} must give None or a tensor on {x.device} for input {position}"
                )
            found.append(x.new_zeros(x.shape) if gradient is None else gradient)
        return found


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, *ctx.others = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.selection = None
    # PyTorch takes an empty list for one of tensors, and then expects a list as its gradient.
    ctx.nothing = [[] if other == [] else None for other in ctx.others]


class _Direct(torch.autograd.Function):  # type: ignore[misc]
    """The operator's autograd, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, operators: _Operators, others: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        results, (ctx.selection, saved) = operators._launch_saving(list(tensors), others, saves=True)
        ctx.operators, ctx.others = operators, others
        ctx.save_for_backward(*results, *tensors, *saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.operators._differentiate(ctx, list(grads), ctx.needs_input_grad[2:])


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """A gradient from a plain launch, whose own gradient for any of `sources` must be an error and not zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.op_name = name
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        _refuse_second_derivative(ctx.op_name)


def _refuse_second_derivative(name: str) -> None:
    raise RuntimeError(f"the op {name} has no second derivative; write its backward with torch's ops or torch_op's")


def _can_skip_dispatcher(tensors: list[Tensor]) -> bool:
    """Not if anything traces, profiles or transforms the call, or if a tensor is more than a view of memory."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        keys |= torch._C._dispatch_keys(x).raw_repr()
    return not (keys & ~_PLAIN_KEYS or torch.autograd._profiler_enabled())


def _packed(inputs: Sequence[Any]) -> tuple[list[Tensor], list[int], list[float], str]:
    """Dynamo traces this."""
    ints: list[Any] = []
    floats: list[Any] = []
    tensors, kinds = [], []
    for value in flattened(inputs):
        if isinstance(value, Tensor):
            tensors.append(value)
            kinds.append("tensor")
        elif isinstance(value, np.ndarray):
            raise TypeError("a torch_op takes tensors, not NumPy arrays; make one with torch.from_numpy")
        elif isinstance(value, np.number):
            (ints if isinstance(value, np.integer) else floats).append(value.item())
            kinds.append(value.dtype.name)
        elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            ints.append(value)
            kinds.append("int")
        elif isinstance(value, float | torch.SymFloat):
            floats.append(value)
            kinds.append("float")
        else:
            kinds.append(_token_for(value))
    return tensors, ints, floats, " ".join(kinds)


def _unpacked(tensors: list[Tensor], ints: list[int], floats: list[float], kinds: str) -> list[Any]:
    lists: dict[str, Any] = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}

    def value(kind: str) -> Any:
        if kind in _constants:
            return _constants[kind]
        if kind in lists:
            return next(lists[kind])
        return np.dtype(kind).type(next(lists["int" if "int" in kind else "float"]))

    return [value(kind) for kind in kinds.split()]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _token_for(constant: Any) -> str:
    """It shows the value, since compiled graphs are cached on disk by their text."""
    key = constant_key(constant)
    if key not in _tokens:
        stem = re.sub(r"\W+", "_", repr(constant))
        candidates = (f"{stem}.{count}" for count in itertools.count())
        _tokens[key] = next(token for token in candidates if _constants.setdefault(token, constant) is constant)
    return _tokens[key]


def _fingerprint(outputs: Outputs) -> str:
    """It keeps that cache from serving shapes and dtypes that an earlier `outputs` gave."""
    code = getattr(outputs, "__code__", None)
    return f"{zlib.crc32(marshal.dumps(code, 2) if code else repr(outputs).encode()):08x}"


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _tensor_positions(inputs: Sequence[Any]) -> list[int]:
    return [position for position, x in enumerate(inputs) if isinstance(x, Tensor)]


def _detached(tensors: list[Tensor]) -> list[Tensor]:
    return [x.detach() if x.requires_grad else x for x in tensors]


def _empty(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@functools.cache  # NumPy takes microseconds to name a dtype
def _torch_dtype(dtype: Any) -> Any:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, as_dtype(dtype).dtype.name)
