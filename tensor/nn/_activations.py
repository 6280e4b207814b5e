"""Activations. Each elementwise one, and its gradient, fuses with the ops around it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops import elements
from tensor._ops.autocasting import autocast_f32
from tensor._ops.elementwise import chain, sigmoid
from tensor._ops.mapping import FLOATS, NUMBERS, unary
from tensor.nn._operands import widened


def _relu(x: Any) -> Any:
    return kp.max(x, 0)


def _silu(x: Any) -> Any:
    return x * elements.sigmoid(x)


def _softplus(x: Any) -> Any:
    return kp.max(x, 0) + kp.log1p(kp.exp(-abs(x)))


def _silu_slope(x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


# Only its result is saved, so the product before it is never stored.
relu = unary("relu", _relu, NUMBERS, lambda g, out: ops.where(out <= 0, 0, g))
silu = unary("silu", _silu, FLOATS, lambda g, x: g * _silu_slope(widened(x)))
softplus = autocast_f32(unary("softplus", _softplus, FLOATS, lambda g, x: g * sigmoid(widened(x))))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    require_tensors("leaky_relu", x)
    return ops.where(x > 0, x, x * negative_slope)


@autocast_f32
@logged
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    require_tensors("softmax", x)
    out = Tensor(stored(call_traced(_along, (lib.softmax, operator.index(axis)), [x._array()])))
    return tape.derive(out, (x, _softmax_gradient, out, axis))


def _along(constant: tuple[Callable[..., Any], int], x: kp.Array) -> Any:
    function, axis = constant
    return function(x, axis)


def _softmax_gradient(grad: Tensor, out: Tensor, axis: int) -> Tensor:
    return chain(grad - ops.sum(chain(widened(grad), out), axis=axis, keepdims=True), out)


@autocast_f32
@logged
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, which does not underflow."""
    require_tensors("log_softmax", x)
    out = Tensor(stored(call_traced(_along, (lib.log_softmax, operator.index(axis)), [x._array()])))
    return tape_log_softmax(out, x, axis)


def tape_log_softmax(out: Tensor, x: Tensor, axis: int) -> Tensor:
    return tape.derive(out, (x, _log_softmax_gradient, out, axis))


def _log_softmax_gradient(grad: Tensor, out: Tensor, axis: int) -> Tensor:
    total, probs = ops.sum(widened(grad), axis=axis, keepdims=True), ops.exp(widened(out))
    return grad - total * ops.where((grad == 0) & (total == 0) & ops.isnan(probs), 0, probs)
