"""Convolutions with a weight and a bias of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor.nn._convolutions import conv, conv_transpose, padding_at_ends, transposed_lengths
from tensor.nn._layers import weight_and_bias
from tensor.nn._module import Module
from tensor.nn._padding import pad
from tensor.nn._windows import Sizes, Window, per_axis

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


class _Windowed(Module):
    _rank: ClassVar[int]

    def __init__(self, inputs: int, outputs: int, size: Sizes, stride: Sizes, dilation: Sizes, groups: int) -> None:
        super().__init__()
        if groups < 1 or inputs % groups or outputs % groups:
            raise ValueError(f"groups={groups} must divide in_channels={inputs} and out_channels={outputs}")
        self.in_channels, self.out_channels, self.groups = inputs, outputs, groups
        self.kernel_size, self.stride = (
            per_axis("kernel_size", size, self._rank),
            per_axis("stride", stride, self._rank),
        )
        self.dilation = per_axis("dilation", dilation, self._rank)


class _Conv(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode is one of {', '.join(map(repr, _PADDING_MODES))}, not {padding_mode!r}")
        self.padding, self.padding_mode = padding, padding_mode
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight, self.bias = weight_and_bias(shape, bias, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            ends = padding_at_ends(padding, self.kernel_size, self.stride, self.dilation)
            x, padding = pad(x, [width for pair in reversed(ends) for width in pair], self.padding_mode), 0
        return conv(self._rank, x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding, self.output_padding = per_axis("padding", padding, self._rank, 0), output_padding
        shape = in_channels, out_channels // groups, *self.kernel_size
        self.weight, self.bias = weight_and_bias(shape, bias, out_channels, device=device, dtype=dtype)

    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, or a shape that ends in it, takes the place of `output_padding`."""
        rank, extras = self._rank, self.output_padding
        if output_size is not None:
            window = Window(self.kernel_size, self.stride, self.padding, self.dilation)
            least = transposed_lengths(window, x.shape[-rank:])
            extras = tuple(wanted - own for wanted, own in zip(output_size[-rank:], least, strict=False))
            if len(extras) != rank or not all(0 <= n < step for n, step in zip(extras, self.stride, strict=True)):
                raise ValueError(f"output_size must be less than a stride above {least}, but is {tuple(output_size)}")
        options = self.stride, self.padding, extras, self.groups, self.dilation
        return conv_transpose(rank, x, self.weight, self.bias, *options)


class Conv1d(_Conv):
    """`conv1d` with a weight and a bias of its own."""

    _rank = 1


class Conv2d(_Conv):
    """`conv2d` with a weight and a bias of its own."""

    _rank = 2


class Conv3d(_Conv):
    """`conv3d` with a weight and a bias of its own."""

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with a weight and a bias of its own."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` with a weight and a bias of its own."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`conv_transpose3d` with a weight and a bias of its own."""

    _rank = 3
