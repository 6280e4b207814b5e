"""The rows that time derived backward kernels, against their forward kernels and against Warp's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from benchmarks.data import check, random
from benchmarks.gpu import LARGE_BATCH
from benchmarks.machine import require_device, require_module
from benchmarks.timing import Times, compare, wall_clock

_TOLERANCE = 1e-4
_SAMPLE = 1 << 16  # the elements whose gradients are checked


@kp.kernel
def product(x, y, out):
    i = kp.global_id()
    out[i] = x[i] * y[i]


@kp.kernel
def maths(x, y, out):
    i = kp.global_id()
    out[i] = kp.sin(x[i]) * kp.exp(-y[i]) + kp.sqrt(x[i] * y[i] + 1)


@kp.kernel
def stencil(x, y, out):
    i = kp.global_id()
    if 0 < i < len(x) - 1:
        out[i] = y[i] * (x[i - 1] - 2 * x[i] + x[i + 1])


@kp.kernel
def gather(x, y, out):
    i = kp.global_id()
    out[i] = y[i] * x[i // 2]


def _of_maths(x, y, d_out):
    root = 2 * np.sqrt(x * y + 1)
    return d_out * (np.cos(x) * np.exp(-y) + y / root), d_out * (x / root - np.sin(x) * np.exp(-y))


def _of_stencil(x, y, d_out):
    inner = np.concatenate([[0], d_out[1:]])
    return np.convolve(inner * y, [1, -2, 1], "same"), inner * np.convolve(x, [1, -2, 1], "same")


def _of_gather(x, y, d_out):
    sources = np.arange(len(x)) // 2
    return np.bincount(sources, d_out * y), d_out * x[sources]


class Work(NamedTuple):
    kernel: kp.Kernel
    gradients: Callable[..., tuple[Any, Any]]  # of x and y, in f64, for the start of the arrays


WORKS = {
    "product": Work(product, lambda x, y, d_out: (d_out * y, d_out * x)),
    "maths": Work(maths, _of_maths),
    "stencil": Work(stencil, _of_stencil),
    "gather": Work(gather, _of_gather),
}


def against_forward(device_name: str, name: str, n: int) -> Times:
    device = require_device(device_name)
    forward, backward = _launches(device, WORKS[name], random(3, n))
    batch = 1 if device == "cpu" else LARGE_BATCH
    return compare(wall_clock(backward, batch, device.synchronize), wall_clock(forward, batch, device.synchronize))


def against_warp(name: str, n: int) -> Times:
    warp_kernels, inputs = require_module("benchmarks.warp_kernels"), random(3, n)
    theirs, gradients = warp_kernels.backward(name, *inputs)
    theirs()
    _check(WORKS[name], inputs, gradients)
    return compare(wall_clock(_launches(kp.device("cpu"), WORKS[name], inputs)[1]), wall_clock(theirs))


def _launches(device: kp.Device, work: Work, inputs: Any) -> tuple[Callable[[], None], Callable[[], None]]:
    n, backward = inputs.shape[1], kp.vjp(work.kernel)
    x, y, d_out = (kp.asarray(array, device=device) for array in inputs)
    out, d_x, d_y = (kp.zeros(n, kp.f32, device) for _ in range(3))
    grads = {"out": d_out, "x": d_x, "y": d_y}
    work.kernel[n](x, y, out)
    backward[n](x, y, out, grads=grads)
    _check(work, inputs, [gradient[:_SAMPLE].numpy() for gradient in (d_x, d_y)])
    return lambda: work.kernel[n](x, y, out), lambda: backward[n](x, y, out, grads=grads)


def _check(work: Work, inputs: Any, gradients: Any) -> None:
    for actual, expected in zip(gradients, work.gradients(*inputs[:, : 2 * _SAMPLE].astype(np.float64)), strict=True):
        check(actual[:_SAMPLE], expected[:_SAMPLE], _TOLERANCE)
