"""The operators of `torch.library` for a kernel that makes its outputs, and their gradients."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kernelpy.interop.op import KernelOp
from kernelpy.interop.torch_calls import INPUTS, can_skip_dispatcher, unpack
from kernelpy.ir.types import as_dtype
from kernelpy.passes.vjp.memory import NarrowGradientError
from kernelpy.runtime.arrays.foreign import DroppedGradientError
from kernelpy.runtime.vjp.saving import Selection

Saved = tuple[Selection | None, Sequence[Tensor]]
_LARGE = 2**22  # elements of halves, whose gradient is worth compiling again to avoid a copy in f32
_taken: Counter[str] = Counter()


class Operators:
    """The backward pass is an operator too, so that `torch.compile` need not see into its launches."""

    def __init__(self, op: KernelOp, fingerprint: str) -> None:
        self._op = op
        self._summed_in_f32: set[int] = set()  # the positions of inputs whose elements have been found to be read twice
        stem = f"kernelpy::{re.sub(r'[^A-Za-z0-9_]', '_', op.name)}_{fingerprint}"
        _taken[stem] += 1
        self.name = name = f"{stem}_{_taken[stem]}"
        define = functools.partial(torch.library.custom_op, mutates_args=())
        self.forward = define(name, self._launch, schema=f"({INPUTS}) -> Tensor[]")
        self.forward.register_fake(self._fake)
        self.forward.register_autograd(self._differentiate_operator, setup_context=_save)
        schema = f"(Tensor[] grads, Tensor[] results, int[] wanted, {INPUTS}) -> Tensor[]"
        self._backward = define(f"{name}_backward", self._gradients, schema=schema)
        self._backward.register_fake(lambda _, __, wanted, tensors, *___: [_empty(tensors[at]) for at in wanted])
        self._backward.register_autograd(lambda *_: _refuse_second_derivative(op.name))
        # As in an operator, Dynamo is not to trace a launch, even after a graph break.
        self.forward_directly, self._backward_directly = map(torch.compiler.disable, (self._apply, self._gradients))

    def _apply(self, tensors: list[Tensor], *others: Any) -> Any:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _Direct.apply(self, others, *tensors)
        return self._launch(tensors, *others)

    def _fake(self, tensors: list[Tensor], *others: Any) -> list[Tensor]:
        return [*self._results(unpack(tensors, *others), torch.empty).values()]

    def device_of(self, inputs: Sequence[Any]) -> torch.device:
        places = list(dict.fromkeys(x.device for x in inputs if isinstance(x, Tensor)))
        if len(places) != 1:
            found = f"they are on {' and '.join(map(str, places))}" if places else "it got none"
            raise ValueError(f"the op {self._op.name} needs tensors on one device, but {found}")
        return places[0]

    def _results(self, inputs: Sequence[Any], make: Callable[..., Tensor]) -> dict[str, Tensor]:
        device = self.device_of(inputs)
        return {
            name: make(shape, dtype=_torch_dtype(dtype), device=device)
            for name, (shape, dtype) in self._op.outputs(inputs).items()
        }

    def _launch(self, tensors: list[Tensor], *others: Any) -> list[Tensor]:
        return self._launch_saving(tensors, others, saves=False)[0]

    def _launch_saving(self, tensors: list[Tensor], others: Sequence[Any], saves: bool) -> tuple[list[Tensor], Saved]:
        def allocate(shape: tuple[int, ...], dtype: Any, _: object) -> Tensor:
            return tensors[0].new_empty(shape, dtype=_torch_dtype(dtype))

        inputs = unpack(detached(tensors), *others)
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
            is_direct = not torch.is_grad_enabled() and can_skip_dispatcher([*grads, *saved])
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
        saved: Saved = (None, ()),
    ) -> list[Tensor]:
        """As the fake says: each is contiguous, has its input's dtype, and shares memory with nothing."""
        grads, results, tensors = map(detached, (grads, results, tensors))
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
        saved: Saved,
    ) -> list[Tensor]:
        inputs = unpack(tensors, *others)
        names, positions = list(self._op.outputs(inputs)), tensor_positions(inputs)
        chosen = {positions[at]: tensors[at] for at in wanted}
        seeds = {name: grad for name, grad in zip(names, grads, strict=True) if is_inexact(grad)}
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
        inputs = unpack(tensors, *others)
        given, found = self._op.run_backward(grads, results, inputs), []
        for position in map(tensor_positions(inputs).__getitem__, wanted):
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
    def forward(ctx: Any, operators: Operators, others: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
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


def is_inexact(x: Tensor) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def tensor_positions(inputs: Sequence[Any]) -> list[int]:
    return [position for position, x in enumerate(inputs) if isinstance(x, Tensor)]


def detached(tensors: list[Tensor]) -> list[Tensor]:
    return [x.detach() if x.requires_grad else x for x in tensors]


def _empty(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@functools.cache  # NumPy takes microseconds to name a dtype
def _torch_dtype(dtype: Any) -> Any:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, as_dtype(dtype).dtype.name)
