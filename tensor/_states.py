"""Checks a state_dict in full, before any of it is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
import tensor as T
from tensor._core.tensor import Tensor
from tensor._core.values import Shape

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
