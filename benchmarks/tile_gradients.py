"""The backward passes of tile kernels on the CPU, in f32. Each side allocates its gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import kernelpy as kp
from benchmarks.data import random
from benchmarks.machine import require_module
from benchmarks.row import Row, by_shape
from benchmarks.targets import Faster
from benchmarks.tile_kernels.attention import attend_causally
from benchmarks.tile_kernels.case import blocks
from benchmarks.timing import Times, compare, wall_clock
from kernelpy import lib, tile

_SIDE, _DEPTH = 256, 256  # of a product's tiles
_ROWS = 8  # of a norm's
_EPSILON = 1e-6


def tile_gradient_rows() -> list[Row]:
    heads = (1, 16, 1024, 64), (3, 7, 301, 128)
    return [
        Row("attention-backward", "cpu", "PyTorch", Faster(1), by_shape(partial(attention, is_derived=False), *heads)),
        Row("vjp-attention", "cpu", "PyTorch", Faster(1), by_shape(partial(attention, is_derived=True), *heads)),
        Row("vjp-matmul", "cpu", "PyTorch", Faster(0.9), by_shape(matmul, (2048, 2048, 2048), (1000, 777, 333))),
        Row("vjp-tile-norm", "cpu", "torch.compile", Faster(0.9), by_shape(norm, (4096, 4096), (4001, 777))),
    ]


@kp.kernel
def multiply(a, b, out, rows: kp.Const, columns: kp.Const, depth: kp.Const):
    i, j = kp.global_id(0) * rows, kp.global_id(1) * columns
    total = tile.zeros((rows, columns))
    for k in range(0, a.shape[1], depth):
        total += tile.load(a, (i, k), (rows, depth)) @ tile.load(b, (k, j), (depth, columns))
    tile.store(out, (i, j), total)


@kp.kernel
def normalise(x, gain, out, width: kp.Const):
    at = kp.global_id() * _ROWS, 0
    rows = tile.load(x, at, (_ROWS, width))
    tile.store(out, at, rows * (1 / kp.sqrt(tile.sum(rows * rows, 1) / width + _EPSILON)) * tile.load(gain, 0, width))


def attention(*shape: int, is_derived: bool) -> Times:
    functional, (q, k, v) = require_module("torch").nn.functional, random(3, *shape) - 0.5
    formula = partial(functional.scaled_dot_product_attention, is_causal=True)
    if is_derived:
        grid = *shape[:2], blocks(shape[2], 128)
        return _against(formula, [q, k, v], _derived(attend_causally, grid, shape[3], q=q, k=k, v=v))
    return _against(formula, [q, k, v], lambda out, seed: lib.attention_gradients(q, k, v, out, seed, causal=True))


def matmul(m: int, k: int, n: int) -> Times:
    a, b = random(m, k) - 0.5, random(k, n) - 0.5
    grid = blocks(m, _SIDE), blocks(n, _SIDE)
    return _against(lambda a, b: a @ b, [a, b], _derived(multiply, grid, _SIDE, _SIDE, _DEPTH, a=a, b=b))


def norm(rows: int, width: int) -> Times:
    torch, x, gain = require_module("torch"), random(rows, width) - 0.5, random(width)
    ours = _derived(normalise, blocks(rows, _ROWS), width, x=x, gain=gain)
    formula = torch.compile(lambda x, gain: torch.nn.functional.rms_norm(x, (width,), gain, _EPSILON), dynamic=False)
    with require_module("torch._functorch.config").patch(donated_buffer=False):  # so that one graph serves every run
        return _against(formula, [x, gain], ours)


def _derived(kernel: kp.Kernel, grid: Any, *constants: int, **inputs: np.ndarray) -> Callable[..., Sequence[Any]]:
    def backward(out, seed):
        grads = {name: kp.zeros(x.shape) for name, x in inputs.items()}
        kp.vjp(kernel)[grid](*inputs.values(), out, *constants, grads={"out": seed, **grads})
        return list(grads.values())

    return backward


def _against(formula: Callable[..., Any], inputs: Sequence[np.ndarray], backward: Callable[..., Any]) -> Times:
    torch = require_module("torch")
    leaves = [torch.from_numpy(x).requires_grad_() for x in inputs]
    result = formula(*leaves)
    seed = torch.randn_like(result)
    ours = partial(backward, result.detach().numpy(), seed.numpy())
    theirs = partial(torch.autograd.grad, result, leaves, seed, retain_graph=True)
    for found, expected in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(np.asarray(found), expected, 0, 1e-4 * expected.abs().max().item())
    return compare(wall_clock(ours), wall_clock(theirs))
