"""The rows for the norms and cross-entropy of `T.nn`, forward and backward, against eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensor as T
from benchmarks.data import check, random
from benchmarks.row import Row, by_shape
from benchmarks.targets import Faster
from benchmarks.tensors import torch_beside, torch_device, torch_wait
from benchmarks.timing import Times, compare, wall_clock

_CHECKED_ROWS = 64
_TOLERANCE = 2e-2  # two roundings to bf16
_BATCH = 10


def nn_rows() -> list[Row]:
    def row(name: str, device: str, measure: Callable[..., Times], *shapes: tuple[int, int]) -> Row:
        return Row(name, device, "PyTorch", Faster(1.2), by_shape(partial(measure, device), *shapes))

    return [
        row("nn-layer-norm", "cpu", partial(_norm, "layer_norm"), (4096, 1024), (4001, 777)),
        row("cuda-nn-layer-norm", "cuda", partial(_norm, "layer_norm"), (16384, 4096), (65536, 768)),
        row("cuda-nn-rms-norm", "cuda", partial(_norm, "rms_norm"), (16384, 4096)),
        row("cuda-nn-cross-entropy", "cuda", _cross_entropy, (8192, 50257)),
    ]


def _norm(function: str, name: str, rows: int, width: int) -> Times:
    ours, theirs = getattr(T.nn, function), getattr(torch_beside(name)[0].nn.functional, function)
    leaves = random(rows, width), random(width)
    return _both_passes(name, ours, lambda x, weight: theirs(x, (width,), weight), leaves, random(rows, width))


def _cross_entropy(name: str, rows: int, classes: int) -> Times:
    """The loss is scaled by the number of rows, so that the gradient is large enough for its check to fail."""
    torch, labels = torch_beside(name)[0], np.random.default_rng().integers(classes, size=rows)
    ours = partial(T.nn.cross_entropy, labels=T.asarray(labels, dtype=T.int32, device=name))
    theirs = partial(torch.nn.functional.cross_entropy, target=torch.from_numpy(labels).to(torch_device(name)))
    return _both_passes(name, ours, theirs, [random(rows, classes)], np.array(rows, np.float32))


def _both_passes(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], leaves: Any, seed: Any) -> Times:
    """In f32 on the CPU, and in bf16 on a GPU. The first leaf's gradient is checked."""
    (torch, device), dtype = torch_beside(name), "float32" if name == "cpu" else "bfloat16"
    *our_leaves, our_seed = (T.asarray(x, device=name).astype(getattr(T, dtype)) for x in (*leaves, seed))
    *their_leaves, their_seed = (
        torch.from_numpy(x).to(torch_device(name), getattr(torch, dtype)) for x in (*leaves, seed)
    )
    T.evaluate(*our_leaves, our_seed)
    for leaf in (*our_leaves, *their_leaves):
        leaf.requires_grad_()

    def our_gradient() -> Any:
        for leaf in our_leaves:
            leaf.grad = None
        ours(*our_leaves).backward(our_seed)
        return our_leaves[0].grad

    def their_gradient() -> Any:
        return torch.autograd.grad(theirs(*their_leaves), their_leaves, their_seed)[0]

    found, expected = our_gradient()[:_CHECKED_ROWS], their_gradient()[:_CHECKED_ROWS]
    check(found.astype(T.float32).numpy(), expected.float().cpu().numpy(), _TOLERANCE)
    batch = 1 if name == "cpu" else _BATCH
    return compare(
        wall_clock(our_gradient, batch, device.synchronize), wall_clock(their_gradient, batch, torch_wait(torch, name))
    )
