"""What the ops share: their dtypes, their calls of `kp.lib.linalg`, and the algebra of their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.interop.launches import open_hooks
from tensor import _ops as ops
from tensor._core.dtypes import common_dtype
from tensor._core.modes import modes
from tensor._core.oplog import report_impure
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.mapping import cast, conjugated


def floats(name: str, *tensors: Tensor) -> list[Tensor]:
    """In their common dtype, or in f32 if that is an integer."""
    require_tensors(name, *tensors)
    dtype = common_dtype(x.dtype for x in tensors)
    return [cast(x, dtype if dtype.is_inexact else kp.f32) for x in tensors]


def require_matrices(name: str, x: Tensor, *, square: bool = False) -> None:
    require_tensors(name, x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise np.linalg.LinAlgError(f"{name} takes {'square ' * square}matrices, but got the shape {x.shape}")


def call(function: Callable[..., Any], *tensors: Tensor, can_fail: bool = True, **options: Any) -> Any:
    """If it can fail, it waits for the device, so that the caller can catch the error.

    A frozen step cannot wait. Nor does a step's backward pass, which would then never be replayed.
    """
    waits = can_fail and modes.recording is None and (modes.step is None or not modes.is_backward)
    if waits:
        report_impure()
    results = function(*(x._array() for x in floats(function.__name__, *tensors)), **options)
    if waits and not open_hooks:
        tensors[0].device.synchronize()
    return tuple(Tensor(stored(x)) for x in results) if isinstance(results, tuple) else Tensor(stored(results))


def adjoint(x: Tensor) -> Tensor:
    return conjugated(x.mT)


def identity_like(x: Tensor) -> Tensor:
    """One matrix, which broadcasts to the square ones of `x`."""
    return ops.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def on_diagonal(x: Tensor, diagonal: Tensor | float, elsewhere: Tensor | float) -> Tensor:
    """Chooses by position in square matrices like those of `x`."""
    return ops.where(ops.eye(x.shape[-1], dtype=kp.bool, device=x.device), diagonal, elsewhere)


def quotient(x: Tensor, divisor: Tensor) -> Tensor:
    """A gradient of 0 stays 0, even where the divisor is 0 too."""
    return x / ops.where((x == 0) & (divisor == 0), 1, divisor)
