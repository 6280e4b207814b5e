"""Layers for images."""

from __future__ import annotations

from typing import Any

from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor.nn._images import conv2d
from tensor.nn._layers import weight_and_bias
from tensor.nn._module import Module
from tensor.nn._patches import PairLike, pair
from tensor.nn._pool_layers import AvgPool2d as AvgPool2d
from tensor.nn._pool_layers import MaxPool2d as MaxPool2d


class Conv2d(Module):
    """`conv2d` with a weight and a bias of its own."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PairLike,
        stride: PairLike = 1,
        padding: PairLike | str = 0,
        dilation: PairLike = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding = pair("kernel_size", kernel_size), pair("stride", stride), padding
        self.dilation, self.groups = pair("dilation", dilation), groups
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight, self.bias = weight_and_bias(shape, bias, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
