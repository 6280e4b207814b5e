"""In a kernel: the roots of the secular equation, `1 + sum(weights / (poles - x)) == 0`.

The poles ascend between -4 and 4, and the weights are positive, so there is a root above each pole and below the next.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.linalg.scalars import EPSILON, TINY

_INTERPOLATIONS = 24  # a few are usual; after these, bisection is sure to end
_SPAN = 8  # more than the distance between two poles


class _Sums(NamedTuple):
    value: Any
    slope: Any


def root(poles: Any, weights: Any, i: Any) -> tuple[Any, Any]:
    """The root above pole `i`, as the nearer pole and an offset, so that its distance from each pole is accurate.

    The search is in the distance `x` from that pole, with the sign of the function chosen so that it rises.
    """
    dtype, is_last = poles.dtype, i == len(poles) - 1
    origin, sign, own_weight = poles[i], dtype(1), weights[i]
    gap = 2 * _total(weights) if is_last else poles[i + 1] - origin
    low, high, x = dtype(TINY[dtype]), gap, gap / 2
    previous, keeps_weight = dtype(0), False
    for iteration in range(_INTERPOLATIONS + dtype.bits):
        below, above = _sums(poles, weights, i, origin, sign * x)
        if iteration == 0 and not is_last and 1 + below.value + above.value < 0:
            origin, sign, own_weight = poles[i + 1], dtype(-1), weights[i + 1]
        f = sign * (1 + below.value + above.value)
        low, high = (x, high) if f < 0 else (low, x)
        # Each model is slow on some functions, so they take turns until one makes headway.
        keeps_weight = keeps_weight != (f * previous > 0 and abs(f) > abs(previous) / 10)
        near, far = (below.slope, above.slope) if sign > 0 else (above.slope, below.slope)
        if keeps_weight:
            own = own_weight / x / x
            near, far = own, far + max(near - own, 0)
        guess, previous = _interpolated(f, near, far, x, gap), f
        is_inside = low < guess < high and iteration < _INTERPOLATIONS
        is_root = abs(f) <= 4 * EPSILON[dtype] * (1 - below.value + above.value)
        if is_root or min(abs(guess - x), high - low) <= 2 * EPSILON[dtype] * x:
            return origin, sign * (guess if is_inside else x)
        x = guess if is_inside else (low + high) / 2 if high < 4 * low else kp.sqrt(low) * kp.sqrt(high)
    return origin, sign * x


def distance(origin: Any, offset: Any, pole: Any) -> Any:
    """From a pole up to a root. The bound never acts, but it keeps a WebGPU driver from adding the offset first."""
    return max(origin - pole, -_SPAN) + offset


def _total(weights: Any) -> Any:
    total = weights.dtype(0)
    for weight in weights:
        total += weight
    return total


def _sums(poles: Any, weights: Any, i: Any, origin: Any, offset: Any) -> tuple[_Sums, _Sums]:
    """Over the poles up to `i`, and over the rest."""
    below = above = _Sums(poles.dtype(0), poles.dtype(0))
    for j in range(len(poles)):
        reciprocal = -1 / distance(origin, offset, poles[j])
        term = weights[j] * reciprocal
        if j <= i:
            below = _Sums(below.value + term, below.slope + term * reciprocal)
        else:
            above = _Sums(above.value + term, above.slope + term * reciprocal)
    return below, above


def _interpolated(f: Any, near_slope: Any, far_slope: Any, x: Any, gap: Any) -> Any:
    """The root of `c - near / t + far / (gap - t)`, whose value is `f` at `x`, and whose terms have these slopes."""
    rest = gap - x
    c, near, far = f + near_slope * x - far_slope * rest, near_slope * x * (x / gap), far_slope * rest * (rest / gap)
    middle, radical = c + near + far, kp.sqrt((c - near + far) ** 2 + 4 * near * far)
    return gap * (2 * near / (middle + radical) if middle > 0 else (middle - radical) / (2 * c))
