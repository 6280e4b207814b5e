"""Finishes the sums of `_channel_sums.py`. One launch, with a workgroup for each channel, does all the small work."""

from __future__ import annotations

from typing import Any

import kernelpy as kp

_GPU_THREADS = 256


def statistics(partials: kp.Array, count: int, eps: Any, momentum: Any, *optional: kp.Array | None) -> kp.Array:
    """Rows of the means, the inverse deviations, and those times the weight.

    `optional` is the weight, the running mean and variance, which it updates, and a counter of batches.
    """
    out, threads = kp.empty((3, len(partials)), partials.dtype, partials.device), _threads(partials.device)
    given, arrays = tuple([x is not None for x in optional]), [x for x in optional if x is not None]
    _statistics[len(partials), threads](given, partials, out, count, eps, momentum, *arrays, workgroup=(1, threads))
    return out


def gradients(partials: kp.Array, count: int, inverses: kp.Array, dtypes: Any) -> tuple[kp.Array, ...]:
    """The gradients of the weight and the bias; and rows of what that of `x` loses with `x - mean`, and throughout."""
    channels, device, threads = len(partials), partials.device, _threads(partials.device)
    results = *(kp.empty(channels, dtype, device) for dtype in dtypes), kp.empty((2, channels), partials.dtype, device)
    _gradients[channels, threads](partials, count, inverses, *results, workgroup=(1, threads))
    return results


def _threads(device: kp.Device) -> int:
    capabilities = (kp.export_target() or device).capabilities
    return _GPU_THREADS if capabilities.hides_latency else capabilities.subgroup_size


@kp.kernel(checked=False)
def _statistics(given: kp.Const, partials: Any, out: Any, count: Any, eps: Any, momentum: Any, *arrays: Any) -> None:
    weight, running_mean, running_var, batches = [arrays[sum(given[:k])] if given[k] else None for k in range(4)]
    channel, wide, first = kp.group_id(0), out.dtype, partials[kp.group_id(0), 0, 2]
    shift = _total(partials, lambda total, _, centre, size: total + size * (centre - first)) / wide(count)

    def squares_about_the_mean(total: Any, squares: Any, centre: Any, size: Any) -> Any:
        distance = centre - first - shift
        return squares + distance * (2 * total + size * distance)

    mean, squares = first + shift, max(_total(partials, squares_about_the_mean), 0)
    if kp.local_id(1) == 0:
        inverse, rate = kp.rsqrt(squares / wide(count) + eps), wide(momentum[0] if momentum.ndim else momentum)
        out[0, channel], out[1, channel] = mean, inverse
        out[2, channel] = inverse if weight is None else inverse * wide(weight[channel])
        for running, latest in ((running_mean, mean), (running_var, squares / wide(count - 1))):
            if running is not None:
                running[channel] = (1 - rate) * running[channel] + rate * latest
        if batches is not None and channel == 0:
            batches[()] += 1


@kp.kernel(checked=False)
def _gradients(partials: Any, count: Any, inverses: Any, of_weight: Any, of_bias: Any, factors: Any) -> None:
    channel, wide = kp.group_id(0), factors.dtype
    total, product = _total(partials, lambda *row: row[0]), _total(partials, lambda *row: row[1])
    if kp.local_id(1) == 0:
        inverse = wide(0) if product == 0 else inverses[channel]  # which is NaN if an element is, even an unused one
        of_weight[channel], of_bias[channel] = product * inverse, total
        factors[0, channel], factors[1, channel] = product * inverse / wide(count) * inverse, total / wide(count)


def _total(partials: Any, term: Any) -> Any:
    total = partials.dtype(0)
    for segment in range(kp.local_id(1), partials.shape[1], kp.group_size(1)):
        total += term(*[partials[kp.group_id(0), segment, k] for k in range(4)])
    return kp.group_sum(total)
