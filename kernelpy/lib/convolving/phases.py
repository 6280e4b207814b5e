"""Splits a transposed convolution into ordinary ones, none of which multiplies the zeros between its inputs.

With a stride of 2 and three taps, input `i` adds to the outputs `2i`, `2i + 1` and `2i + 2`. So the even outputs are a
convolution with the taps 2 and 0, and the odd ones with tap 1. Each such set of outputs is a *phase*. Phases that read
the same windows are computed together, as more output channels.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from kernelpy.lib.convolving.geometry import Axis
from kernelpy.lib.schedules import ceil_div


class Phases(NamedTuple):
    """Some phases along one axis. Each one's taps are one further on than the last's, and its outputs a dilation."""

    axis: Axis  # of the ordinary convolution
    phases: int
    last_tap: int  # of the first phase
    tap_step: int
    first_output: int


def phases_of(forward: Axis, *, are_joined: bool) -> list[Phases]:
    """For the transpose of a convolution along this axis. No phase has the outputs that no tap reaches."""
    stride, dilation = forward.stride, forward.dilation
    step = stride // math.gcd(stride, dilation)
    each = []
    for tap in range(min(forward.taps, step)):
        taps, output = ceil_div(forward.taps - tap, step), (forward.start + tap * dilation) % stride
        last_tap = tap + (taps - 1) * step
        start = (output - forward.start - last_tap * dilation) // stride
        axis = Axis(
            forward.outputs, ceil_div(forward.length - output, stride), taps, 1, start, step * dilation // stride
        )
        if axis.outputs > 0:
            each.append(Phases(axis, 1, last_tap, step, output))
    if not are_joined:
        return each
    return [(own := list(alike))[0]._replace(phases=len(own)) for _, alike in itertools.groupby(each, lambda x: x.axis)]
