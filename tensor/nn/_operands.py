"""Checks and conversions that the functions of `T.nn` share."""

from __future__ import annotations

from functools import lru_cache

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import require_real, working_dtype
from tensor._core.modes import unrecorded
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape
from tensor._ops.mapping import cast


def require_floats(name: str, x: Tensor, *optional: Tensor | None) -> kp.Device:
    """The device that they are all on. The optional ones need only be real."""
    device = require_tensors(name, *(given := [x, *[each for each in optional if each is not None]]))
    require_real(name, *[each.dtype for each in given])
    if not x.dtype.is_float:
        raise TypeError(f"{name} takes floats, not {x.dtype}; cast with astype")
    return device


def require_one_dtype(name: str, x: Tensor, *others: Tensor | None) -> None:
    """Promotion would let one stray f32 turn a 16-bit model into one of f32, unnoticed."""
    for other in others:
        if other is not None and other.dtype is not x.dtype:
            raise TypeError(f"{name} got both {x.dtype} and {other.dtype}; cast with astype, or the module with .to")


def require_shape(name: str, shape: Shape, **optional: Tensor | None) -> None:
    for role, given in optional.items():
        if given is not None and given.shape != shape:
            raise ValueError(f"the {role} of {name} must have shape {shape} here, but has {given.shape}")


def widened(x: Tensor) -> Tensor:
    """Narrow floats as f32."""
    return cast(x, working_dtype(x.dtype))


@lru_cache(64)
def positions(count: int, dtype: kp.DType, device: kp.Device) -> Tensor:
    """`arange`, made once so that it costs a step no launch. It must not be written."""
    with unrecorded():
        ops.evaluate(found := ops.arange(count, dtype=dtype, device=device))
    return found
