"""The sizes of a convolution. It always has three axes, of which the first may have a length of 1."""

from __future__ import annotations

import math
from typing import NamedTuple

import kernelpy as kp
from kernelpy.lib.operands import Place, Shape

AXES = 3


class Axis(NamedTuple):
    """Output `i` reads the elements `start + i * stride + tap * dilation`, or zeros where those are outside."""

    length: int = 1  # of the image
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    start: int = 0
    dilation: int = 1

    @property
    def is_pointwise(self) -> bool:
        return self == Axis(self.length, self.length, dilation=self.dilation)

    @property
    def span(self) -> int:
        """From the first position that it reads to the last."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """No position that it computes is further from 0."""
        return self.length + abs(self.start) + self.outputs * self.stride + self.taps * self.dilation


class Convolution(NamedTuple):
    place: Place
    dtype: kp.DType
    batch: int
    groups: int
    inputs: int  # channels in a group
    outputs: int
    axes: tuple[Axis, ...]

    @property
    def rank(self) -> int:
        """The axes that are left without those in front that only fill up the three."""
        return next((AXES - n for n, axis in enumerate(self.axes) if axis != Axis()), 1)

    @property
    def counts(self) -> Shape:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def window(self) -> Shape:
        return tuple(axis.taps for axis in self.axes)

    @property
    def pixels(self) -> int:
        """Of the result."""
        return self.batch * math.prod(self.counts)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def is_matrix_product(self) -> bool:
        return self.groups == 1 and all(axis.is_pointwise for axis in self.axes)

    @property
    def has_tensor_cores(self) -> bool:
        capabilities = self.place.capabilities
        return capabilities.tiles_in_registers and self.dtype in capabilities.matrix_dtypes and self.dtype is not kp.f32
