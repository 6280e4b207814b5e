"""The window that a convolution or a pooling slides over one, two or three axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from tensor._core.values import Shape

Sizes = int | Sequence[int]


class Window(NamedTuple):
    """Each field has a number for each axis that the window moves along."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def counts(self, name: str, image: Shape, ceil_mode: bool = False) -> Shape:
        """How many positions the window takes along each axis.

        With `ceil_mode` the last may pass the padding, provided that it starts before the end of the image.
        """
        counts: Shape = ()
        for length, size, stride, padding, dilation in zip(image, *self, strict=True):
            steps, rest = divmod(length + 2 * padding - dilation * (size - 1) - 1, stride)
            counts += (steps + 1 + bool(ceil_mode and rest and (steps + 1) * stride < length + padding),)
        if min(*counts, *self.size) < 1:
            raise ValueError(
                f"{name} cannot fit a window of {self.size}, dilated by {self.dilation}, "
                f"in an image of {image}, padded by {self.padding}"
            )
        return counts


def per_axis(role: str, given: Sizes, axes: int, least: int = 1) -> Shape:
    """An option that is one integer for all the axes, or one for each."""
    each = tuple(map(operator.index, given if isinstance(given, Sequence) else (given,)))
    if len(each) not in (1, axes) or min(each) < least:
        count = ("", " or two", " or three")[axes - 1]
        raise ValueError(f"{role} is one integer{count}, each at least {least}, but got {given}")
    return each * (axes // len(each))
