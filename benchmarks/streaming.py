"""The rows that time the library's memory-bound functions. Both sides allocate their result."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from benchmarks.data import check, random
from benchmarks.gpu import LARGE_BATCH, require_torch, require_torchs_card, torch_timer
from benchmarks.machine import require_module
from benchmarks.timing import Timer, Times, compare, wall_clock

_TOLERANCE = 1e-5
_PERIOD = 1_000_003  # a GPU's input repeats this many random numbers, so that little crosses the bus
_SAMPLE = 8  # the results that are checked at each end of a GPU's output


class Work(NamedTuple):
    """Each function takes `x`, and a weight and a bias as long as its last axis."""

    ours: Callable[..., Any]
    torch: Callable[..., Any]  # takes the module first
    expected: Callable[..., NDArray[Any]]  # in f64
    scale: Callable[[tuple[int, ...]], float] = lambda shape: 1  # brings a typical result up to 1, for the check


def _softmax(x, weight, bias):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _layer_norm(x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


SUM = Work(lambda x, *_: kp.lib.sum(x), lambda torch, x, *_: x.sum(), lambda x, *_: x.sum())
CUMSUM = Work(lambda x, *_: kp.lib.cumsum(x), lambda torch, x, *_: x.cumsum(0), lambda x, *_: x.cumsum())
SOFTMAX = Work(lambda x, *_: kp.lib.softmax(x), lambda torch, x, *_: x.softmax(-1), _softmax, lambda shape: shape[-1])
LAYER_NORM = Work(
    kp.lib.layer_norm, lambda torch, x, *affine: torch.nn.functional.layer_norm(x, x.shape[-1:], *affine), _layer_norm
)
TRANSPOSE = Work(lambda x, *_: kp.lib.transpose(x), lambda torch, x, *_: x.T.contiguous(), lambda x, *_: x.T)


def on_cpu(work: Work, *shape: int) -> Times:
    torch = require_module("torch")
    inputs = random(*shape), *random(2, _affine_length(shape))
    tensors = [torch.from_numpy(array) for array in inputs]
    expected, scale = work.expected(inputs[0].astype(np.float64), *inputs[1:]), work.scale(shape)
    for result in (work.ours(*inputs), work.torch(torch, *tensors).numpy()):
        check(np.atleast_1d(result * scale), np.atleast_1d(expected * scale), _TOLERANCE)
    return compare(wall_clock(lambda: work.ours(*inputs)), wall_clock(lambda: work.torch(torch, *tensors)))


def on_gpu(
    device_name: str, work: Work, peer: Callable[[ModuleType, Work, Any], Callable[[], Any]], *shape: int
) -> Times:
    device, torch = require_torchs_card(device_name), require_torch()
    theirs = torch_timer(torch, peer(torch, work, torch.rand(shape, device="cuda")), LARGE_BATCH)
    return compare(our_timer(device, work, shape), theirs)


def pytorch(torch: ModuleType, work: Work, x: Any) -> Callable[[], Any]:
    affine = torch.rand((2, _affine_length(x.shape)), device="cuda")
    return lambda: work.torch(torch, x, *affine)


def device_copy(torch: ModuleType, work: Work, x: Any) -> Callable[[], Any]:
    out = torch.empty_like(x)
    return lambda: out.copy_(x)


def triton_softmax(torch: ModuleType, work: Work, x: Any) -> Callable[[], Any]:
    softmax, (rows, length), out = require_module("benchmarks.triton_kernels").softmax, x.shape, torch.empty_like(x)

    def launch() -> None:
        softmax[(rows,)](x, out, length, 1 << (length - 1).bit_length(), num_warps=8)

    launch()
    torch.testing.assert_close(out[-_SAMPLE:], x[-_SAMPLE:].softmax(-1), rtol=_TOLERANCE, atol=0)
    return launch


def our_timer(device: kp.Device, work: Work, shape: tuple[int, ...]) -> Timer:
    x, affine = kp.empty(shape, kp.f32, device), random(2, _affine_length(shape))
    _repeat[x.size](kp.asarray(_period(), device=device), x.reshape(-1))
    inputs = x, *(kp.asarray(vector, device=device) for vector in affine)
    _check_ends(work, work.ours(*inputs), shape, affine)
    return wall_clock(lambda: work.ours(*inputs), LARGE_BATCH, device.synchronize)


def _affine_length(shape: tuple[int, ...]) -> int:
    return shape[-1] if len(shape) > 1 else 1


@cache
def _period() -> NDArray[np.float32]:
    return random(_PERIOD)


@kp.kernel
def _repeat(period, x):
    i = kp.global_id()
    x[i] = period[i % len(period)]


def _check_ends(work: Work, result: kp.Array, shape: tuple[int, ...], affine: NDArray[np.float32]) -> None:
    period, scale = _period().astype(np.float64), work.scale(shape)
    if len(shape) == 1:
        laps, rest = np.divmod(np.arange(shape[0] - _SAMPLE, shape[0]), _PERIOD)
        prefix_sums, actual = laps * period.sum() + period.cumsum()[rest], result.reshape(-1)[-_SAMPLE:].numpy()
        return check(actual, prefix_sums[-len(actual) :], _TOLERANCE)
    for end in (slice(_SAMPLE), slice(-_SAMPLE, None)):
        rows, columns = np.arange(shape[0]), np.arange(shape[1])
        rows, columns = (rows, columns[end]) if work is TRANSPOSE else (rows[end], columns)
        x = period[np.add.outer(rows * shape[1], columns) % _PERIOD]
        check(result[end].numpy() * scale, work.expected(x, *affine) * scale, _TOLERANCE)
