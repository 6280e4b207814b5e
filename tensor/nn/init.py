"""Fills tensors in place, as `torch.nn.init` does. Each function gives its tensor back, and none is taped."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor import linalg, random
from tensor._core.dtypes import working_dtype
from tensor._core.modes import no_grad
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.mapping import mapped
from tensor.nn._operands import require_floats
from tensor.random import Generator

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "orthogonal_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

_LINEAR = "linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_HALF_STEP = 2.0**-25  # of a uniform f32
_LEAST_MASS = 1e-28  # so that half a step of it is still a normal f32


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor of the weights that keeps the variance through this function. `param` is leaky_relu's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"there is no gain for {nonlinearity!r}; choose from leaky_relu, {', '.join(_GAINS)}")
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    """`val` throughout."""
    return _fill(tensor, ops.full_like(tensor, val))


def zeros_(tensor: Tensor) -> Tensor:
    """0 throughout."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """1 throughout."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    device = require_tensors("eye_", tensor)
    if tensor.ndim != 2:
        raise ValueError(f"eye_ takes a matrix, but got shape {tensor.shape}")
    return _fill(tensor, ops.eye(*tensor.shape, dtype=tensor.dtype, device=device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The weight of a convolution that passes on as many channels of each group as it can."""
    device = require_tensors("dirac_", tensor)
    if tensor.ndim not in (3, 4, 5) or groups < 1 or len(tensor) % groups:
        raise ValueError(f"dirac_ takes the weight of a convolution in {groups} groups, but got shape {tensor.shape}")
    identity = ops.eye(len(tensor) // groups, tensor.shape[1], dtype=tensor.dtype, device=device)
    with no_grad():
        zeros_(tensor)[..., *(length // 2 for length in tensor.shape[2:])] = ops.tile(identity, (groups, 1))
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform from `a` up to `b`."""
    device = require_floats("uniform_", tensor)
    return _fill(tensor, random.uniform(tensor.shape, a, b, dtype=tensor.dtype, device=device, generator=generator))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal."""
    device = require_floats("normal_", tensor)
    return _fill(tensor, random.normal(tensor.shape, mean, std, dtype=tensor.dtype, device=device, generator=generator))


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, given that it lies from `a` to `b`. Those are values, and not multiples of `std`."""
    device = require_floats("trunc_normal_", tensor)
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_ needs std > 0 and a < b, but got {std}, {a} and {b}")
    low, high = (a - mean) / std, (b - mean) / std
    below, above = _tail(-low), _tail(high)
    if not (mass := _tail(low) - above if low > 0 else _tail(-high) - below) > _LEAST_MASS:
        raise ValueError(f"a normal distribution of mean {mean} and std {std} has next to nothing from {a} to {b}")
    dtype, fractions = working_dtype(tensor.dtype), random.uniform(tensor.shape, device=device, generator=generator)
    fractions = ops.astype(fractions, dtype)
    # Each side's probability is found apart, since floats are sparse near 1.
    sides = below + mass * (fractions + _HALF_STEP), above + mass * (1 - fractions - _HALF_STEP)
    return _fill(tensor, ops.clip(mean + std * mapped("trunc_normal_", _quantile, sides, dtype), a, b))


def _tail(z: float) -> float:
    return math.erfc(z * math.sqrt(0.5)) / 2


def _quantile(below: Any, above: Any) -> Any:
    """The standard normal value with these probabilities on each side, by Newton's method on a logarithm."""
    target = kp.log(kp.min(below, above))
    z = kp.sqrt(kp.max(-2 * target - math.log(4), 0))  # which is never too small, so the steps only descend
    for _ in kp.unroll(range(5)):
        tail = kp.erfc(z * math.sqrt(0.5)) / 2
        z += (kp.log(tail) - target) * tail * math.sqrt(2 * math.pi) * kp.exp(z * z / 2)
    return kp.where(below < above, -z, z)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform, with the variance `gain**2` over the mean of the fan-in and the fan-out."""
    bound = math.sqrt(3) * _deviation("xavier_uniform_", tensor, gain, None)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with the variance of `xavier_uniform_`."""
    return normal_(tensor, 0.0, _deviation("xavier_normal_", tensor, gain, None), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with the variance `calculate_gain(nonlinearity, a)**2` over the "fan_in" or the "fan_out"."""
    bound = math.sqrt(3) * _deviation("kaiming_uniform_", tensor, calculate_gain(nonlinearity, a), mode)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with the variance of `kaiming_uniform_`."""
    return normal_(tensor, 0.0, _deviation("kaiming_normal_", tensor, calculate_gain(nonlinearity, a), mode), generator)


def _deviation(name: str, weight: Tensor, gain: float, mode: str | None) -> float:
    _require_weight(name, weight)
    window = math.prod(weight.shape[2:])
    fans = {"fan_in": weight.shape[1] * window, "fan_out": weight.shape[0] * window}
    if mode is not None and mode not in fans:
        raise ValueError(f"the mode of {name} is 'fan_in' or 'fan_out', not {mode!r}")
    return gain / math.sqrt((sum(fans.values()) / 2 if mode is None else fans[mode]) or 1)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows or columns, times `gain`, with the axes after the first as one."""
    device = _require_weight("orthogonal_", tensor)
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    tall = random.normal((max(rows, columns), min(rows, columns)), device=device, generator=generator)
    q, r = linalg.qr(tall.astype(ops.result_type(tensor.dtype, tall.dtype)))
    q = q * ops.where(linalg.diagonal(r) < 0, -1, 1) * gain  # or the signs would be biased
    return _fill(tensor, ops.reshape(q.T if rows < columns else q, tensor.shape))


def _require_weight(name: str, tensor: Tensor) -> kp.Device:
    device = require_floats(name, tensor)
    if tensor.ndim < 2:
        raise ValueError(f"{name} takes a weight with at least two axes, but got shape {tensor.shape}")
    return device


def _fill(tensor: Tensor, values: Tensor) -> Tensor:
    with no_grad():
        tensor[...] = values
    return tensor
