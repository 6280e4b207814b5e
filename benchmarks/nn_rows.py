"""The rows for the norms, cross-entropy and convolutions of `T.nn`, forward and backward, against eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensor as T
from benchmarks.data import check, random
from benchmarks.row import Cases, Row, by_shape
from benchmarks.targets import Faster
from benchmarks.tensors import torch_beside, torch_device, torch_wait
from benchmarks.timing import Times, compare, wall_clock

_CHECKED_ROWS = 64
_TOLERANCE = 2e-2  # two roundings to bf16
_BATCH = 10
_LAYERS = {  # inputs, outputs, the side of the image and of the window, stride, groups
    "64x64x56": (64, 64, 56, 3, 1, 1),
    "256x256x14": (256, 256, 14, 3, 1, 1),
    "128x256x28, by 2": (128, 256, 28, 3, 2, 1),
    "3x64x224, by 2": (3, 64, 224, 7, 2, 1),
    "144x56, depthwise": (144, 144, 56, 3, 1, 144),
}


def nn_rows() -> list[Row]:
    def row(name: str, device: str, measure: Callable[..., Times], *shapes: tuple[int, int]) -> Row:
        return Row(name, device, "PyTorch", Faster(1.2), by_shape(partial(measure, device), *shapes))

    return [
        row("nn-layer-norm", "cpu", partial(_norm, "layer_norm"), (4096, 1024), (4001, 777)),
        row("cuda-nn-layer-norm", "cuda", partial(_norm, "layer_norm"), (16384, 4096), (65536, 768)),
        row("cuda-nn-rms-norm", "cuda", partial(_norm, "rms_norm"), (16384, 4096)),
        row("cuda-nn-cross-entropy", "cuda", _cross_entropy, (8192, 50257)),
        *(
            Row(f"{prefix}conv{suffix}", device, peer, Faster(0.9), _layers(device, batch, is_channels_last))
            for prefix, device, peer, batch in (("", "cpu", "PyTorch", 16), ("cuda-", "cuda", "cuDNN", 64))
            for suffix, is_channels_last in (("", False), ("-channels-last", True))
        ),
    ]


def _layers(name: str, batch: int, is_channels_last: bool) -> Cases:
    return {label: partial(_convolution, name, batch, is_channels_last, *sizes) for label, sizes in _LAYERS.items()}


def _convolution(name: str, batch: int, is_channels_last: bool, *sizes: int) -> Times:
    (inputs, outputs, side, taps, stride, groups), torch = sizes, torch_beside(name)[0]
    torch.backends.cudnn.benchmark = True

    def images(channels: int, side: int) -> np.ndarray:
        x = np.moveaxis(random(batch, side, side, channels), -1, 1) - np.float32(0.5)
        return x if is_channels_last else np.ascontiguousarray(x)

    options = {"stride": stride, "padding": taps // 2, "groups": groups}
    ours, theirs = (partial(library.conv2d, **options) for library in (T.nn, torch.nn.functional))
    leaves = images(inputs, side), (random(outputs, inputs // groups, taps, taps) - np.float32(0.5)) / taps
    return _both_passes(name, ours, theirs, leaves, images(outputs, -(-side // stride)))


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
    *our_leaves, our_seed = (_in_same_order(x, name).astype(getattr(T, dtype)) for x in (*leaves, seed))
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


def _in_same_order(x: np.ndarray, name: str) -> T.Tensor:
    order = np.argsort(-np.array(x.strides), kind="stable").tolist()
    return T.permute_dims(T.asarray(x.transpose(order), device=name), tuple(np.argsort(order).tolist()))
