"""The rows for a transformer's small layers, written as thread kernels on bf16, and for a histogram.

The peer is the faster of eager PyTorch and `torch.compile`. Both sides allocate their results.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from benchmarks.data import check
from benchmarks.gpu import require_torch, require_torchs_card
from benchmarks.thread_kernels import images
from benchmarks.timing import Times, compare, wall_clock

_GROUP, _WIDE_GROUP = 256, 1024
_EPSILON = 1e-6
_TOLERANCE = 2e-2  # two roundings to bf16
_BATCH = 20
_CHECKED_ROWS = 64


@kp.kernel(workgroup=(1, _GROUP))
def normalise(x, weight, out):
    row, width = kp.global_id(0), x.shape[1]
    energy = 0.0
    for column in range(kp.local_id(1), width, _GROUP):
        value = kp.f32(x[row, column])
        energy += value * value
    scale = kp.rsqrt(kp.group_sum(energy) / width + _EPSILON)
    for column in range(kp.local_id(1), width, _GROUP):
        out[row, column] = scale * x[row, column] * weight[column]


@kp.kernel(workgroup=(1, _WIDE_GROUP), fast_math=True)
def loss_and_gradient(scores, targets, losses, gradient):
    row, classes = kp.global_id(0), scores.shape[1]
    peak, mass = -1e30, 0.0
    for column in range(kp.local_id(1), classes, _WIDE_GROUP):
        score = kp.f32(scores[row, column])
        higher = max(peak, score)
        peak, mass = higher, mass * kp.exp(peak - higher) + kp.exp(score - higher)
    highest = kp.group_max(peak)
    log_mass = highest + kp.log(kp.group_sum(mass * kp.exp(peak - highest)))
    for column in range(kp.local_id(1), classes, _WIDE_GROUP):
        gradient[row, column] = kp.exp(scores[row, column] - log_mass) - (column == targets[row])
    if kp.local_id(1) == 0:
        losses[row] = log_mass - scores[row, targets[row]]


@kp.kernel
def rotate(x, cosines, sines, places, out):
    token, head, low = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    high, place = low + cosines.shape[1], places[token]
    real, imaginary = kp.f32(x[token, head, low]), kp.f32(x[token, head, high])
    out[token, head, low] = real * cosines[place, low] - imaginary * sines[place, low]
    out[token, head, high] = real * sines[place, low] + imaginary * cosines[place, low]


@kp.kernel(fast_math=True)
def gate(gates, values, out):
    at = kp.global_id(0), kp.global_id(1)
    opening = kp.f32(gates[at])
    out[at] = opening / (1 + kp.exp(-opening)) * values[at]


class Layer(NamedTuple):
    """Each side takes the inputs as its own arrays, and returns a tuple."""

    inputs: Sequence[Any]
    ours: Callable[..., tuple[kp.Array, ...]]
    peer: Callable[..., tuple[Any, ...]]


def rms_norm(torch: ModuleType, rows: int, width: int) -> Layer:
    def ours(x: kp.Array, weight: kp.Array) -> tuple[kp.Array, ...]:
        normalise[rows, _GROUP](x, weight, out := _like(x))
        return (out,)

    def peer(x: Any, weight: Any) -> tuple[Any, ...]:
        return (torch.nn.functional.rms_norm(x, (width,), weight, _EPSILON),)

    return Layer([_normal(torch, rows, width), _normal(torch, width)], ours, peer)


def rms_norm_backward(torch: ModuleType, rows: int, width: int) -> Layer:
    """Ours is derived. It adds to f32 gradients, which it has to clear first and round afterwards."""

    def ours(d_out: kp.Array, x: kp.Array, weight: kp.Array, _: kp.Array) -> tuple[kp.Array, ...]:
        grads = {"x": kp.zeros(x.shape, kp.f32, x.device), "weight": kp.zeros(width, kp.f32, x.device)}
        kp.vjp(normalise)[rows, _GROUP](x, weight, _like(x), grads={"out": d_out, **grads})
        return tuple(kp.lib.map(_unchanged, gradient, dtype=kp.bf16) for gradient in grads.values())

    def peer(d_out: Any, x: Any, weight: Any, scales: Any) -> tuple[Any, ...]:
        unit, d_unit = x * scales, d_out.float() * weight
        d_x = (d_unit - unit * (d_unit * unit).mean(1, keepdim=True)) * scales
        return d_x.bfloat16(), (d_out * unit).sum(0).bfloat16()

    x = _normal(torch, rows, width)
    scales = (x.float().square().mean(1, keepdim=True) + _EPSILON).rsqrt()
    return Layer([_normal(torch, rows, width), x, _normal(torch, width), scales], ours, peer)


def cross_entropy(torch: ModuleType, rows: int, classes: int) -> Layer:
    def ours(scores: kp.Array, targets: kp.Array) -> tuple[kp.Array, ...]:
        losses, gradient = kp.empty(rows, kp.f32, scores.device), _like(scores)
        loss_and_gradient[rows, _WIDE_GROUP](scores, targets, losses, gradient)
        return losses, gradient

    def peer(scores: Any, targets: Any) -> tuple[Any, ...]:
        logs = scores.float().log_softmax(1)
        is_target = torch.arange(classes, device=scores.device) == targets[:, None]
        return -logs.gather(1, targets[:, None].long())[:, 0], (logs.exp() - is_target.float()).bfloat16()

    return Layer([3 * _normal(torch, rows, classes), torch.randint(classes, (rows,), device="cuda").int()], ours, peer)


def rope(torch: ModuleType, tokens: int, heads: int, dim: int) -> Layer:
    def ours(x: kp.Array, *tables: kp.Array) -> tuple[kp.Array, ...]:
        rotate[tokens, heads, dim // 2](x, *tables, out := _like(x))
        return (out,)

    def peer(x: Any, cosines: Any, sines: Any, places: Any) -> tuple[Any, ...]:
        real, imaginary, cos, sin = *x.float().chunk(2, 2), cosines[places, None], sines[places, None]
        halves = real * cos - imaginary * sin, real * sin + imaginary * cos
        return (torch.cat([half.bfloat16() for half in halves], 2),)

    angles, places = 7 * torch.rand(4096, dim // 2, device="cuda"), torch.arange(tokens, device="cuda").int() % 4096
    return Layer([_normal(torch, tokens, heads, dim), angles.cos(), angles.sin(), places], ours, peer)


def swiglu_backward(torch: ModuleType, rows: int, width: int) -> Layer:
    """Ours is derived. It adds to its gradients, which it has to clear first."""

    def ours(d_out: kp.Array, gates: kp.Array, values: kp.Array) -> tuple[kp.Array, ...]:
        grads = {name: kp.zeros(gates.shape, kp.bf16, gates.device) for name in ("gates", "values")}
        kp.vjp(gate)[rows, width](gates, values, _like(gates), grads={"out": d_out, **grads})
        return tuple(grads.values())

    def peer(d_out: Any, gates: Any, values: Any) -> tuple[Any, ...]:
        share = gates.float().sigmoid()
        return (share * (1 + gates * (1 - share)) * values * d_out).bfloat16(), (share * gates * d_out).bfloat16()

    return Layer([_normal(torch, rows, width) for _ in range(3)], ours, peer)


def against_pytorch(name: str, make: Callable[..., Layer], *size: int) -> Times:
    torch, device = require_torch(), require_torchs_card(name)
    theirs, ours, peer = make(torch, *size)
    mine = [kp.asarray(kp.from_dlpack(x).numpy(), device=device) for x in theirs]
    for got, expected in zip(ours(*mine), peer(*theirs), strict=True):
        check(
            got[:_CHECKED_ROWS].numpy().astype(np.float32), expected[:_CHECKED_ROWS].float().cpu().numpy(), _TOLERANCE
        )
    timer = wall_clock(lambda: ours(*mine), _BATCH, device.synchronize)
    peers = [
        wall_clock(lambda f=f: f(*theirs), _BATCH, torch.cuda.synchronize)
        for f in (peer, torch.compile(peer, dynamic=False))
    ]
    return compare(timer, min(peers, key=lambda each: min(each(), each())))


def histogram(name: str, height: int, width: int) -> Times:
    torch, device, case = require_torch(), require_torchs_card(name), images.histogram(height, width)
    ours, pixels = case.ours(device), torch.from_numpy(case.inputs[0]).cuda()
    check(ours().numpy(), torch.bincount(pixels, minlength=images.BINS).cpu().numpy())
    peer = wall_clock(lambda: torch.bincount(pixels, minlength=images.BINS), _BATCH, torch.cuda.synchronize)
    return compare(wall_clock(ours, _BATCH, device.synchronize), peer)


def _normal(torch: ModuleType, *shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _like(x: kp.Array) -> kp.Array:
    return kp.empty(x.shape, x.dtype, x.device)


def _unchanged(x: Any) -> Any:
    return x
