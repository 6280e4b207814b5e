"""The kernels of a matrix product: batching, split-K and the epilogue, around a main loop that computes one block.

Split-K computes `a[:, :h] @ b[:h]` and `a[:, h:] @ b[h:]` in different workgroups, and a second launch adds them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.products.gemm import Gemm, Problem, Store
from kernelpy.lib.products.matrices import matrix_at
from kernelpy.lib.schedules import ceil_div

Epilogue = Callable[..., Any]

_MAX_KERNELS = 256
_MAX_SPLIT_K = 1 << 15  # a split is summed in sequence, so this bounds the rounding error


class MainLoop(Protocol):
    """Computes one block of the result over a range of K. Kernels are cached by it."""

    def __hash__(self) -> int: ...

    @property
    def workgroup(self) -> tuple[int, ...] | None: ...

    @property
    def block_k(self) -> int:
        """The length of a split is a multiple of this."""

    @property
    def min_split_k(self) -> int:
        """A shorter split does not pay for the launch that adds the splits."""

    def blocks(self, m: int, n: int) -> tuple[int, int]: ...

    def multiply(self, a: Any, b: Any, start: Any, split_k: Any, shape: Any, store: Store) -> None:
        """In a kernel: calls `store(position, accumulator)` with a tile, or with each element of the block."""


def plan_splits(problem: Problem, main_loop: MainLoop) -> tuple[int, int]:
    """How many splits of K there are, and the length of each. A long K needs several, as do too few blocks."""
    down, across = main_loop.blocks(problem.m, problem.n)
    splits = max(1, min(problem.parallelism // (problem.batch * down * across), problem.k // main_loop.min_split_k))
    if problem.dtype is not kp.f64:
        splits = max(splits, ceil_div(problem.k, _MAX_SPLIT_K))
    split_k = max(1, ceil_div(ceil_div(problem.k, splits), main_loop.block_k)) * main_loop.block_k
    return max(1, ceil_div(problem.k, split_k)), split_k


@lru_cache(_MAX_KERNELS)
def matmul_kernel(main_loop: MainLoop, is_split: bool, epilogue: Epilogue | None, others: int = 0) -> kp.Kernel:
    """The epilogue may have `others` results beside its first. Their arrays come before its operands."""

    @kp.kernel(workgroup=main_loop.workgroup, checked=isinstance(main_loop, Gemm))
    def matmul(a: Any, b: Any, results: Any, split_k: int, *operands: Any) -> None:
        """The first axis of the grid counts the splits of K, and within each the batch."""
        split, number = divmod(kp.global_id(0), kp.grid_size(0) // len(results)) if is_split else (0, kp.global_id(0))
        out = results[split] if is_split else results
        batch = out.shape[:-2]

        def store(position: Any, acc: Any) -> None:
            _finish(
                acc if is_split else product_dtype(a.dtype)(acc),
                epilogue,
                operands[others:],
                (out, *operands[:others]),
                number,
                position,
            )

        left, right = matrix_at(a, batch, number), matrix_at(b, batch, number)
        main_loop.multiply(left, right, split * split_k, split_k, out.shape[-2:], store)

    return matmul


@lru_cache(_MAX_KERNELS)
def add_splits_kernel(dtype: kp.DType, epilogue: Epilogue | None, others: int = 0) -> kp.Kernel:
    @kp.kernel
    def add_splits(partials: Any, out: Any, *operands: Any) -> None:
        batch, number, position = out.shape[:-2], kp.global_id(0), (kp.global_id(1), kp.global_id(2))
        acc = partials.dtype(0)
        for split in partials:
            acc += matrix_at(split, batch, number)[position]
        _finish(product_dtype(dtype)(acc), epilogue, operands[others:], (out, *operands[:others]), number, position)

    return add_splits


def product_dtype(dtype: kp.DType) -> kp.DType:
    """Few sums of products would fit in 8 bits."""
    return kp.f32 if dtype.bits == 8 else dtype


def _finish(product: Any, epilogue: Epilogue | None, operands: Any, outs: Any, number: Any, position: Any) -> None:
    """Stores a tile or one element, at this position in the matrix with this number."""
    batch, shape = outs[0].shape[:-2], product.shape

    def read(x: Any) -> Any:
        if x.ndim == 1:  # one row, for all
            return tile.load(x, position[1], shape[1]) if shape else x[position[1]]
        return (
            tile.load(matrix_at(x, batch, number), position, shape) if shape else matrix_at(x, batch, number)[position]
        )

    values = [read(x) if x.ndim else x for x in operands]
    results = product if epilogue is None else epilogue(product, *values)
    for out, result in zip(outs, results if len(outs) > 1 else (results,), strict=True):
        matrix, value = matrix_at(out, batch, number), out.dtype(result)
        if shape:
            tile.store(matrix, position, _spread(value, shape))
        else:
            matrix[position] = value


def _spread(value: Any, shape: Any) -> Any:
    """An epilogue that ignores the product gives a number or a row."""
    return value if value.shape == shape else kp.where(tile.full(shape, True), value, value)
