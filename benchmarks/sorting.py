"""The rows for sorts, the top k, and the gradients of gathers, beside eager PyTorch. Both sides allocate results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import kernelpy as kp
import tensor as T
from benchmarks.data import check
from benchmarks.machine import require_device, require_module
from benchmarks.row import M, Row, by_length, by_shape
from benchmarks.targets import Faster
from benchmarks.timing import Times, compare, wall_clock

_GPU_BATCH = 20
_TOLERANCE = 1e-2  # a rounding to bf16


def sort(device: str, length: int) -> Times:
    theirs, ours = _normal(device, "float32", length)
    check(T.sort(ours).numpy(), np.sort(ours.numpy()))
    return _compare(device, lambda: T.sort(ours), theirs.sort)


def argsort(device: str, *shape: int) -> Times:
    theirs, ours = _normal(device, "float32", *shape)
    check(T.argsort(ours).numpy(), theirs.argsort(stable=True).cpu().numpy())
    return _compare(device, lambda: T.argsort(ours), lambda: theirs.argsort(stable=True))


def topk(device: str, rows: int, length: int, k: int) -> Times:
    theirs, ours = _normal(device, "float32", rows, length)
    check(T.topk(ours, k).values.numpy(), theirs.topk(k).values.cpu().numpy())
    return _compare(device, lambda: T.topk(ours, k), lambda: theirs.topk(k))


def embedding(device: str, dtype: str, share_of_one_word: float, tokens: int, words: int, width: int) -> Times:
    torch = require_module("torch")
    indices = torch.randint(words, (tokens,)).where(torch.rand(tokens) >= share_of_one_word, words // 2)
    table = _normal(device, dtype, words, width)
    return _both_ways(device, dtype, table, indices, T.nn.embedding, torch.nn.functional.embedding)


def take_along_axis(device: str, rows: int, length: int, taken: int) -> Times:
    indices, x = require_module("torch").randint(length, (rows, taken)), _normal(device, "float32", rows, length)
    return _both_ways(device, "float32", x, indices, lambda i, x: T.take_along_axis(x, i), lambda i, x: x.gather(1, i))


def _both_ways(
    device: str, dtype: str, source: tuple[Any, T.Tensor], indices: Any, ours: Callable[..., Any], peer: Any
) -> Times:
    """A gather and its gradient."""
    torch, (their_x, our_x) = require_module("torch"), (x.requires_grad_() for x in source)
    their_indices, our_indices = indices.to(device), T.asarray(indices.int().numpy(), device=device)
    their_grad, our_grad = _normal(device, dtype, *peer(their_indices, their_x).shape)

    def our_gradient() -> Any:
        our_x.grad = None
        ours(our_indices, our_x).backward(our_grad)
        T.evaluate(our_x.grad)
        return our_x.grad

    exact = their_x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(peer(their_indices, exact), exact, their_grad.double())
    check(our_gradient().numpy().astype(np.float32), expected.cpu().numpy(), _TOLERANCE)
    return _compare(
        device, our_gradient, lambda: torch.autograd.grad(peer(their_indices, their_x), their_x, their_grad)
    )


def _normal(device: str, dtype: str, *shape: int) -> tuple[Any, T.Tensor]:
    """The same numbers, as PyTorch's tensor and as ours."""
    torch, _ = require_module("torch"), require_device(device)
    theirs = torch.randn(shape, device=device, dtype=getattr(torch, dtype))
    return theirs, T.asarray(kp.from_dlpack(theirs).numpy(), device=device, copy=True)


def _compare(device: str, ours: Callable[[], object], peer: Callable[[], object]) -> Times:
    if device == "cpu":
        return compare(wall_clock(ours), wall_clock(peer))
    our_wait, their_wait = kp.device(device).synchronize, require_module("torch").cuda.synchronize
    return compare(wall_clock(ours, _GPU_BATCH, our_wait), wall_clock(peer, _GPU_BATCH, their_wait))


def sorting_rows() -> list[Row]:
    rows, words = [], (16384, 50304, 768)
    for device, scale in (("cpu", 4), ("cuda", 1)):
        matrices = [(4096 // scale, 4096), (20_011 // scale, 777), (200_003 // scale, 31)]
        top = [(1, 131072, 50), (64, 50257, 50), (16384, 64, 8), (64, 131072, 4096)]
        along = [(4096, 4096, 4096), (2047 // scale, 50257, 3)]
        cases = {
            "sort": by_length(partial(sort, device), 32 * M // scale, 1_000_003),
            "argsort": by_shape(partial(argsort, device), *matrices),
            "topk": by_shape(partial(topk, device), *top),
            "embedding": {
                name: partial(embedding, device, dtype, share, *words)
                for name, dtype, share in [("bf16", "bfloat16", 0), ("f32", "float32", 0), ("skewed", "bfloat16", 0.5)]
            },
            "take-along-axis": by_shape(partial(take_along_axis, device), *along),
        }
        for name, sizes in cases.items():
            rows.append(Row(f"{device}-{name}".removeprefix("cpu-"), device, "PyTorch", Faster(0.9), sizes))
    return rows
