"""Checks a state_dict in full, before any of it is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.interop.traces import Descriptor
from tensor import _ops as ops
from tensor._core.orders import order_of
from tensor._core.tensor import Tensor
from tensor._core.values import Shape
from tensor._ops.mapping import in_order
from tensor._ops.quantized import QuantizedTensor

_MAX_NAMED = 8


class TensorSpec(NamedTuple):
    """What a tensor in a state must be like."""

    shape: Shape
    dtype: kp.DType
    device: kp.Device

    @staticmethod
    def of(x: Tensor | Descriptor) -> TensorSpec:
        return TensorSpec(x.shape, x.dtype, x.device)

    def zeros(self) -> Tensor:
        ops.evaluate(zeros := ops.zeros(self.shape, dtype=self.dtype, device=self.device))
        return zeros

    def copy_of(self, x: Tensor) -> Tensor:
        """In the memory order of `x`."""
        moved = ops.astype(x.detach(), self.dtype, device=self.device)
        ops.evaluate(copy := in_order(moved, order_of(x._value.descriptor)))
        return copy


def require_keys(owner: object, missing: Sequence[str], unexpected: Sequence[str]) -> None:
    faults = [f"{fault} {_listed(keys)}" for fault, keys in (("missing", missing), ("unexpected", unexpected)) if keys]
    if faults:
        raise ValueError(f"the state does not fit this {type(owner).__name__}: {'; '.join(faults)}")


def packed_alike(
    owner: object, own: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both, with each quantised tensor as its data. Those of one name must be quantised in one way."""

    def layout(x: object) -> str:
        return f"quantised {x._layout()}" if isinstance(x, QuantizedTensor) else "not quantised"

    def unwrapped(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: x.data if isinstance(x, QuantizedTensor) else x for key, x in entries.items()}

    layouts = [(key, layout(state[key]), layout(x)) for key, x in own.items() if key in state]
    if faults := [
        f"{key} is {given} in the state, but {wanted} here" for key, given, wanted in layouts if given != wanted
    ]:
        raise ValueError(f"the state does not fit this {type(owner).__name__}: {_listed(faults)}")
    return unwrapped(own), unwrapped(state)


def checked(owner: object, state: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> dict[str, Tensor]:
    """The entry for each spec, as a tensor that fits it but for a cast and a move."""
    found, faults = {}, []
    for key, spec in specs.items():
        if not isinstance(given := state[key], Tensor):
            raise TypeError(f"a state holds tensors, but {key!r} is {type(given).__name__}; use T.asarray")
        if given.shape != spec.shape:
            faults.append(f"{key} has shape {given.shape} instead of {spec.shape}")
        elif given.dtype.is_complex != spec.dtype.is_complex or (
            given.dtype.is_float != spec.dtype.is_float and kp.bool not in (given.dtype, spec.dtype)
        ):
            faults.append(f"{key} has dtype {given.dtype} instead of {spec.dtype}")
        found[key] = given
    if faults:
        raise ValueError(f"the state does not fit this {type(owner).__name__}: {_listed(faults)}")
    return found


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else ""
    return ", ".join(map(str, items[:_MAX_NAMED])) + more
