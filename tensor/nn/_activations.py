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
from tensor._ops.mapping import FLOATS, REALS, cast, unary
from tensor._ops.views import assign
from tensor.nn._operands import require_floats, widened


def _relu(x: Any) -> Any:
    return kp.max(x, 0)


def _silu(x: Any) -> Any:
    return x * elements.sigmoid(x)


def _softplus(x: Any) -> Any:
    return kp.max(x, 0) + kp.log1p(kp.exp(-abs(x)))


def _relu6(x: Any) -> Any:
    return kp.min(kp.max(x, 0), 6)


def _hardsigmoid(x: Any) -> Any:
    return _relu6(x + 3) / 6


def _hardswish_slope(x: Tensor) -> Tensor:
    return ops.where(x <= -3, 0, ops.where(x >= 3, 1, x / 3 + 0.5))


def _mish_slope(x: Tensor) -> Tensor:
    gate = ops.tanh(softplus(x))
    return gate + x * sigmoid(x) * (1 - ops.square(gate))


def _silu_slope(x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


# Only the result of a ReLU is saved, so the product before it is never stored.
_RELU = unary("relu", _relu, REALS, lambda g, out: ops.where(out <= 0, 0, g))
_RELU6 = unary("relu6", _relu6, REALS, lambda g, out: ops.where((out <= 0) | (out >= 6), 0, g))
_HARDSIGMOID = unary("hardsigmoid", _hardsigmoid, FLOATS, lambda g, x: ops.where(abs(x) < 3, g / 6, 0))
_HARDSWISH = unary("hardswish", lambda x: x * _hardsigmoid(x), FLOATS, lambda g, x: g * _hardswish_slope(widened(x)))
_MISH = unary("mish", lambda x: x * kp.tanh(_softplus(x)), FLOATS, lambda g, x: g * _mish_slope(widened(x)))
_SILU = unary("silu", _silu, FLOATS, lambda g, x: g * _silu_slope(widened(x)))
_SOFTPLUS = unary("softplus", _softplus, FLOATS, lambda g, x: g * sigmoid(widened(x)))


def in_place_if(inplace: bool, x: Tensor, out: Tensor) -> Tensor:
    """`out`; or `x`, with `out` written into it."""
    if not inplace or out is x:
        return out
    if out.dtype.is_float and not x.dtype.is_float:
        raise TypeError(f"inplace=True cannot write {out.dtype} into a tensor of {x.dtype}; cast with astype")
    assign(x, out, is_last_use=True)
    return x


def relu(x: Tensor, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and 0 elsewhere."""
    return in_place_if(inplace, x, _RELU(x))


def silu(x: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return in_place_if(inplace, x, _SILU(x))


@autocast_f32
def softplus(x: Tensor, beta: float = 1.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, which does not overflow."""
    if beta == 1:
        return _SOFTPLUS(x)
    require_floats("softplus", x)
    return cast(_SOFTPLUS(widened(x) * beta) / beta, x.dtype)


def leaky_relu(x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    require_tensors("leaky_relu", x)
    return in_place_if(inplace, x, ops.where(x > 0, x, x * negative_slope))


def elu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    require_floats("elu", x)
    return in_place_if(inplace, x, ops.where(x > 0, x, cast(alpha * ops.expm1(widened(x)), x.dtype)))


def mish(x: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return in_place_if(inplace, x, _MISH(x))


def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`clip`, but with no gradient on a bound."""
    require_floats("hardtanh", x)
    if not min_val <= max_val:
        raise ValueError(f"hardtanh needs min_val <= max_val, but got {min_val} and {max_val}")
    return in_place_if(inplace, x, ops.where(x <= min_val, min_val, ops.where(x >= max_val, max_val, x)))


def relu6(x: Tensor, inplace: bool = False) -> Tensor:
    """`x` held between 0 and 6."""
    return in_place_if(inplace, x, _RELU6(x))


def hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return in_place_if(inplace, x, _HARDSIGMOID(x))


def hardswish(x: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return in_place_if(inplace, x, _HARDSWISH(x))


def logsigmoid(x: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, which does not underflow."""
    require_floats("logsigmoid", x)
    return cast(-softplus(-x), x.dtype)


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
