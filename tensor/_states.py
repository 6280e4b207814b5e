"""Checks a state_dict in full, before any of it is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
import tensor as T
from tensor._core.tensor import Tensor
from tensor._core.values import Shape
from tensor._ops.quantized import QuantizedTensor

_MOST_NAMED = 8


class Slot(NamedTuple):
    """What one tensor of a state is like."""

    shape: Shape
    dtype: kp.DType
    device: kp.Device

    @staticmethod
    def of(x: Tensor) -> Slot:
        return Slot(x.shape, x.dtype, x.device)

    def zeros(self) -> Tensor:
        T.evaluate(zeros := T.zeros(self.shape, dtype=self.dtype, device=self.device))
        return zeros

    def copy_of(self, x: Tensor) -> Tensor:
        T.evaluate(copy := T.astype(x.detach(), self.dtype, device=self.device))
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


def checked(owner: object, state: Mapping[str, Any], slots: Mapping[str, Slot]) -> dict[str, Tensor]:
    """The entry for each slot, as a tensor that fits it but for a cast and a move."""
    found, faults = {}, []
    for key, slot in slots.items():
        if not isinstance(given := state[key], Tensor):
            raise TypeError(f"a state holds tensors, but {key!r} is {type(given).__name__}; use T.asarray")
        if given.shape != slot.shape:
            faults.append(f"{key} has shape {given.shape} instead of {slot.shape}")
        elif given.dtype.is_float != slot.dtype.is_float and kp.bool not in (given.dtype, slot.dtype):
            faults.append(f"{key} has dtype {given.dtype} instead of {slot.dtype}")
        found[key] = given
    if faults:
        raise ValueError(f"the state does not fit this {type(owner).__name__}: {_listed(faults)}")
    return found


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(map(str, items[:_MOST_NAMED])) + more
