"""Layers that normalise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import DEFAULT_FLOAT, as_dtype, working_dtype
from tensor._core.layouts import as_shape
from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor._core.values import Shape
from tensor.nn._batch_norm import counted_batch_norm
from tensor.nn._module import Module, Parameter
from tensor.nn._norms import layer_norm, rms_norm
from tensor.nn._operands import require_floats


class LayerNorm(Module):
    """`layer_norm` over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.weight = _filled(elementwise_affine, self.normalized_shape, 1, device, dtype)
        self.bias = _filled(elementwise_affine and bias, self.normalized_shape, 0, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _over_last_axes(layer_norm, self.normalized_shape, x, (self.weight, self.bias), self.eps)


class RMSNorm(Module):
    """`rms_norm` over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.weight = _filled(elementwise_affine, self.normalized_shape, 1, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _over_last_axes(rms_norm, self.normalized_shape, x, (self.weight,), self.eps)


def _over_last_axes(
    norm: Callable[..., Tensor], shape: Shape, x: Tensor, affine: Sequence[Tensor | None], eps: float | None
) -> Tensor:
    if not isinstance(x, Tensor) or x.shape[-1:] == shape:
        return norm(x, *affine, eps)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{norm.__name__} is over last axes of shape {shape} here, but got shape {x.shape}")
    vectors = [None if each is None else each.flatten() for each in affine]
    return ops.reshape(norm(x.flatten(-len(shape)), *vectors, eps), x.shape)


class _BatchNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight, self.bias = (_filled(affine, (num_features,), fill, device, dtype) for fill in (1, 0))
        wide = self._buffer_dtype(DEFAULT_FLOAT if dtype is None else as_dtype(dtype))
        for name, start in (
            ("running_mean", ops.zeros(num_features, dtype=wide, device=device)),
            ("running_var", ops.ones(num_features, dtype=wide, device=device)),
            ("num_batches_tracked", ops.zeros((), dtype=kp.i32, device=device)),
        ):
            self.register_buffer(name, start if track_running_stats else None)

    def _buffer_dtype(self, of_parameters: kp.DType) -> kp.DType:
        return working_dtype(of_parameters)

    def forward(self, x: Tensor) -> Tensor:
        require_floats(name := type(self).__name__, x)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"this {name} takes {ranks} axes, with {self.num_features} on axis 1, but got {x.shape}")
        count, uses_batch = self.num_batches_tracked, self.training or self.running_mean is None
        momentum = self.momentum if self.momentum is not None else 0.0 if count is None else 1 / (count + 1)
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        return counted_batch_norm(x, *vectors, uses_batch, momentum, self.eps, count if self.training else None)


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of `(batch, channels)` or `(batch, channels, length)`. With no momentum, batches count equally."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of `(batch, channels, height, width)`. With no momentum, batches count equally."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`batch_norm` of `(batch, channels, depth, height, width)`. With no momentum, batches count equally."""

    _ranks = (5,)


def _filled(is_wanted: bool, shape: Shape, fill: float, device: DeviceLike | None, dtype: Any) -> Parameter | None:
    return Parameter(ops.full(shape, float(fill), dtype=dtype, device=device)) if is_wanted else None
