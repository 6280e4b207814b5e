"""`torch_op`: a kernel as an operator of `torch.library`."""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelpy.interop.flat import assembled, flattened
from kernelpy.interop.op import KernelOp, Outputs
from kernelpy.interop.torch_calls import INPUTS, can_skip_dispatcher, pack, unpack
from kernelpy.interop.torch_operators import Operators, Saved, detached, is_inexact, tensor_positions
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.tuning.autotune import TunedKernel

# Each takes the inputs. One calls the op, and the other gives its operator and that one's arguments.
_Calls = tuple[Callable[[Sequence[Any]], Any], Callable[[Sequence[Any]], Any]]


def torch_op(
    kernel: Kernel | TunedKernel,
    *,
    outputs: Outputs | None = None,
    grid: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    mutates_args: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """As `T.custom_op`, on PyTorch's tensors; or with `mutates_args` for `outputs`, an op that updates those in place.

    `op.lowered(*inputs)` gives the operator and its arguments.
    """
    if (outputs is None) == (not mutates_args):
        raise TypeError("torch_op takes either outputs= or mutates_args=; an op in place is passed all that it writes")
    if outputs is None:
        names = [mutates_args] if isinstance(mutates_args, str) else [*mutates_args]
        call, lowered = _in_place(KernelOp(kernel, dict, grid, backward, names))
    else:
        call, lowered = _functional(Operators(KernelOp(kernel, outputs, grid, backward), _fingerprint(outputs)))

    def op(*inputs: Any) -> Any:
        # PyTorch would drop a tangent silently.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, flattened(inputs))):
            raise RuntimeError(f"the op {op.__name__} has no forward-mode derivative; use reverse mode")
        results = call(inputs)
        return results[0] if len(results) == 1 else tuple(results)

    op.__name__ = op.__qualname__ = kernel.__name__
    op.lowered = lambda *inputs: lowered(inputs)  # type: ignore[attr-defined]
    return op


def _functional(operators: Operators) -> _Calls:
    call = _caller(operators)
    return lambda inputs: call(*pack(inputs)), lambda inputs: (operators.forward, pack(inputs))


def _caller(operators: Operators) -> Callable[..., Any]:
    operator, directly = operators.forward, operators.forward_directly
    return lambda tensors, *others: (directly if can_skip_dispatcher(tensors) else operator)(tensors, *others)


def _in_place(op: KernelOp) -> _Calls:
    """PyTorch cannot differentiate an operator that mutates. So for a gradient, copies are updated and copied back."""
    operators = _OnCopies(op, "_".join(map(str, op.updated)))
    on_copies = _caller(operators)

    def update(updated: list[Tensor], places: list[int], tensors: list[Tensor], *others: Any) -> None:
        tensors = [*tensors]
        for at, x in zip(places, updated, strict=True):
            tensors.insert(at, x)
        operators.update(tensors, *others)

    schema = f"(Tensor(a!)[] updated, int[] places, {INPUTS}) -> ()"
    operator = torch.library.custom_op(f"{operators.name}_in_place", update, mutates_args=["updated"], schema=schema)

    def fake(updated: list[Tensor], _: list[int], tensors: list[Tensor], *others: Any) -> None:
        operators.device_of([*updated, *tensors])

    operator.register_fake(fake)
    directly = torch.compiler.disable(update)

    def call(inputs: Sequence[Any]) -> Any:
        (tensors, *others), places = pack(inputs), _updated_places(op, inputs)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            (directly if can_skip_dispatcher(tensors) else operator)(*_apart(places, tensors), *others)
        else:
            # The backward pass gets copies even of what is only read, since this op or a later one may write its base.
            for at, result in zip(places, on_copies(_cloned(tensors, tensors), *others), strict=True):
                tensors[at].copy_(result)
        return [tensors[at] for at in places]

    def lowered(inputs: Sequence[Any]) -> Any:
        tensors, *others = pack(inputs)
        return operator, (*_apart(_updated_places(op, inputs), tensors), *others)

    return call, lowered


def _updated_places(op: KernelOp, inputs: Sequence[Any]) -> list[int]:
    """Among the tensors. Dynamo traces this."""
    flags = [op.is_updated(at) for at, whole in enumerate(inputs) for x in flattened([whole]) if isinstance(x, Tensor)]
    if not any(flags):
        raise TypeError(f"the op {op.name} got no tensor for its mutates_args")
    return [at for at, is_updated in enumerate(flags) if is_updated]


def _cloned(tensors: list[Tensor], chosen: list[Tensor]) -> list[Tensor]:
    """With a copy in place of each chosen one. A tensor that is passed twice stays one. Dynamo traces this."""
    copies: list[Tensor] = []
    for x in tensors:
        earlier = [copy for other, copy in zip(tensors, copies, strict=False) if other is x]
        copies.append(earlier[0] if earlier else x.clone() if any(x is each for each in chosen) else x)
    return copies


def _apart(places: list[int], tensors: list[Tensor]) -> tuple[list[Tensor], list[int], list[Tensor]]:
    return [tensors[at] for at in places], places, [x for at, x in enumerate(tensors) if at not in places]


class _OnCopies(Operators):
    """Its results are the tensors that the kernel updates, as they are afterwards."""

    def _fake(self, tensors: list[Tensor], *others: Any) -> list[Tensor]:
        places = _updated_places(self._op, assembled(unpack(tensors, *others)))
        return [torch.empty_like(tensors[at]) for at in places]

    def _launch_saving(self, tensors: list[Tensor], others: Sequence[Any], saves: bool) -> tuple[list[Tensor], Saved]:
        places = _updated_places(self._op, assembled(unpack(tensors, *others)))
        with torch.no_grad():
            tensors = _cloned(tensors, [tensors[at] for at in places])
        self.update(tensors, *others)
        return [tensors[at] for at in places], (None, ())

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
        places, positions = _updated_places(self._op, assembled(inputs)), tensor_positions(inputs)
        seeds = {at: grad for at, grad in zip(places, grads, strict=True) if is_inexact(tensors[at])}
        sums = {}
        for at in dict.fromkeys([*seeds, *wanted]):
            x = tensors[at]
            sums[at] = x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
            if at in seeds:
                sums[at].copy_(seeds[at])
        by_position, updated = {positions[at]: x for at, x in sums.items()}, [positions[at] for at in places]
        self._op.launch_vjp(self._op.grid(inputs), inputs, {}, {}, by_position, updated=updated)
        return [sums[at].to(tensors[at].dtype) for at in wanted]

    def update(self, tensors: list[Tensor], *others: Any) -> None:
        self.device_of(inputs := unpack(detached(tensors), *others))
        self._op.launch(self._op.grid(inputs), inputs, {})


def _fingerprint(outputs: Outputs) -> str:
    """It keeps that cache from serving shapes and dtypes that an earlier `outputs` gave."""
    code = getattr(outputs, "__code__", None)
    return f"{zlib.crc32(marshal.dumps(code, 2) if code else repr(outputs).encode()):08x}"


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
