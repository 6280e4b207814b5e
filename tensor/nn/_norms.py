"""Layer norm and RMS norm. The statistics of 16-bit floats are taken in f32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced, contiguous
from tensor import _ops as ops
from tensor._core import fusion, tape
from tensor._core.dtypes import working_dtype
from tensor._core.graph import Accumulating
from tensor._core.modes import is_grad_enabled
from tensor._core.oplog import logged
from tensor._core.orders import is_dense
from tensor._core.tensor import Tensor
from tensor._core.values import Norm, stored
from tensor._ops.autocasting import autocast_f32
from tensor.nn._operands import require_floats, require_shape, widened

_MAX_FUSED_ROW = 1 << 16  # the library's backward pass gives each row to one workgroup, and longer rows are few


@autocast_f32
@logged
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis."""
    require_floats("layer_norm", x, weight, bias)
    require_shape("layer_norm", x.shape[-1:], weight=weight, bias=bias)
    out = _deferred(lib.layer_norm, eps, x=x, weight=weight, bias=bias)
    is_uniform = bias is None or bias.dtype is (x if weight is None else weight).dtype
    tape.record(out, (x, weight, bias), Accumulating(_backward, True), x, weight, eps, is_uniform)
    return out


@autocast_f32
@logged
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis. `eps` defaults to that of f32, or of f64."""
    require_floats("rms_norm", x, weight)
    require_shape("rms_norm", x.shape[-1:], weight=weight)
    eps = float(np.finfo(working_dtype(x.dtype).dtype).eps) if eps is None else eps
    out = _deferred(lib.rms_norm, eps, x=x, weight=weight)
    tape.record(out, (x, weight), Accumulating(_backward, False), x, weight, eps)
    return out


def _deferred(function: Callable[..., Any], eps: float, x: Tensor, **vectors: Tensor | None) -> Tensor:
    """In f32 it waits, since a cast to 16 bits may follow. Only in C order is the order of its result known by then."""
    if x.dtype is not kp.f32 or not x.size or not is_dense(x._value.descriptor, ()):
        return Tensor(stored(_call(function, eps, x=x, **vectors)))
    given = {name: each._value for name, each in {"x": x, **vectors}.items() if each is not None}
    for value in given.values():
        fusion.evaluate(value)
    norm = Norm(function, float(eps), tuple(given))
    return Tensor(fusion.defer(norm, tuple(given.values()), contiguous(x.shape, x.dtype, x.device)))


def _call(function: Callable[..., Any], eps: float, **tensors: Tensor | None) -> Any:
    given = {name: x._array() for name, x in tensors.items() if x is not None}
    return call_traced(_by_name, (function, float(eps), *given), list(given.values()))


def _by_name(constant: tuple[Any, ...], *arrays: kp.Array) -> Any:
    function, eps, *names = constant
    return function(eps=eps, **dict(zip(names, arrays, strict=True)))


def _backward(
    is_centred: bool,
    so_far: Tensor | None,
    grad: Tensor,
    wanted: Sequence[bool],
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    is_uniform: bool = True,  # the library rounds the bias's gradient to the dtype of the weight
) -> Sequence[Tensor | None]:
    if is_grad_enabled() or not is_uniform or x.shape[-1] > _MAX_FUSED_ROW:
        of_x, of_weight = _taped_gradients(is_centred, grad, x, weight, eps)
        return (of_x if so_far is None else of_x + so_far, of_weight, widened(grad))[: len(wanted)]
    function = lib.layer_norm_gradients if is_centred else lib.rms_norm_gradients
    return [Tensor(stored(array)) for array in _call(function, eps, x=x, d_out=grad, weight=weight, add=so_far)]


def _taped_gradients(
    is_centred: bool, grad: Tensor, x: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """That of `x`, and the terms of that of the weight."""

    def centred(rows: Tensor) -> Tensor:
        return rows - ops.mean(rows, axis=-1, keepdims=True) if is_centred else rows

    ops.evaluate(grad)
    grad, deviations = widened(grad), centred(widened(x))
    scale = ops.rsqrt(ops.mean(ops.square(deviations), axis=-1, keepdims=True) + eps)
    standard, inner = deviations * scale, grad if weight is None else grad * weight
    standard = ops.where((grad == 0) & ops.isnan(standard), 0, standard)  # a row that is not used may hold anything
    along = ops.mean(inner * standard, axis=-1, keepdims=True)
    scale = ops.where((along == 0) & ~ops.isfinite(scale), 0, scale)
    return scale * (centred(inner) - standard * along), grad * standard
