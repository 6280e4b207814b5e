"""Layers that pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from tensor._core.tensor import Tensor
from tensor.nn import _pooling
from tensor.nn._module import Module
from tensor.nn._pooling import OutputSizes
from tensor.nn._windows import Sizes


class _MaxPool(Module):
    _pool: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, x: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return type(self)._pool(x, *window, self.ceil_mode, self.return_indices)


class _AvgPool(Module):
    _pool: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding, self.ceil_mode = kernel_size, stride, padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return type(self)._pool(x, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(Module):
    _pool: ClassVar[Callable[..., Any]]

    def __init__(self, output_size: OutputSizes, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, x: Tensor) -> Any:
        return type(self)._pool(x, self.output_size, self.return_indices)


class _AdaptiveAvgPool(Module):
    _pool: ClassVar[Callable[..., Tensor]]

    def __init__(self, output_size: OutputSizes) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return type(self)._pool(x, self.output_size)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _pool = _pooling.max_pool1d


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _pool = _pooling.max_pool2d


class MaxPool3d(_MaxPool):
    """`max_pool3d` as a layer."""

    _pool = _pooling.max_pool3d


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _pool = _pooling.avg_pool1d


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _pool = _pooling.avg_pool2d


class AvgPool3d(_AvgPool):
    """`avg_pool3d` as a layer."""

    _pool = _pooling.avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`adaptive_max_pool1d` as a layer."""

    _pool = _pooling.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`adaptive_max_pool2d` as a layer."""

    _pool = _pooling.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`adaptive_max_pool3d` as a layer."""

    _pool = _pooling.adaptive_max_pool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer."""

    _pool = _pooling.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer."""

    _pool = _pooling.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`adaptive_avg_pool3d` as a layer."""

    _pool = _pooling.adaptive_avg_pool3d
