"""Applies the atomics of many threads at once, with the results of applying them in thread order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Op
from kernelpy.ir.types import as_dtype
from kernelpy.ir.updates import AtomicUpdate


def apply_atomics(op: Op, memory: Array, index: tuple[Array, ...], operands: list[Array]) -> Array:
    """Updates `memory[index]` for each thread, and returns the element that each thread saw."""
    address = np.ravel_multi_index(index, memory.shape)
    order = np.argsort(address, kind="stable")
    index, operands = tuple(axis[order] for axis in index), [operand[order] for operand in operands]
    is_first = np.diff(address[order], prepend=-1) != 0
    initial = memory[index]
    if op is ops.ATOMIC_CAS:
        after = _compare_and_swap(initial, is_first, *operands)
    elif isinstance(op, AtomicUpdate):
        after = _sequentially(op.compute, initial, is_first, operands)
    elif (
        op.combine is ops.ADD and (dtype := as_dtype(initial.dtype)).is_narrow_float
    ):  # a tree would hide how the sum stalls
        after = _sequentially(lambda *pair: evaluate(ops.ADD, pair, dtype), initial, is_first, operands)
    else:
        after = operands[0] if op.combine is None else _segmented_scan(op.combine, initial, is_first, operands[0])
    is_last = np.roll(is_first, -1)
    memory[tuple(axis[is_last] for axis in index)] = after[is_last]
    seen = np.empty_like(after)
    seen[order] = np.where(is_first, initial, np.roll(after, 1))
    return seen


def _ranks(is_first: Array) -> Array:
    """How many threads with the same address come before each."""
    threads = np.arange(len(is_first))
    return threads - np.maximum.accumulate(np.where(is_first, threads, 0))


def _sequentially(function: Callable[..., Array], initial: Array, is_first: Array, operands: list[Array]) -> Array:
    """Applies a function that need not be associative: in the first thread at every address, then in the second."""
    rank, after = _ranks(is_first), initial.copy()
    for turn, threads in enumerate(np.split(np.argsort(rank, kind="stable"), np.bincount(rank).cumsum()[:-1])):
        after[threads] = function(after[threads - bool(turn)], *(operand[threads] for operand in operands))
    return after


def _segmented_scan(combine: Op, initial: Array, is_first: Array, values: Array) -> Array:
    """An inclusive scan within each segment of threads that share an address, in log2 steps."""
    dtype, rank = as_dtype(values.dtype), _ranks(is_first)
    values = np.where(is_first, evaluate(combine, [initial, values], dtype), values)
    for step in (1 << power for power in range(int(rank.max()).bit_length())):
        values = np.where(rank >= step, evaluate(combine, [np.roll(values, step), values], dtype), values)
    return values


def _compare_and_swap(initial: Array, is_first: Array, expected: Array, replacement: Array) -> Array:
    bits = f"u{initial.itemsize}"
    columns = (column.view(bits).tolist() for column in (initial, expected, replacement))
    after, held = [], 0
    for first, start, wanted, new in zip(is_first.tolist(), *columns, strict=True):
        held = start if first else held
        held = new if held == wanted else held
        after.append(held)
    return np.array(after, bits).view(initial.dtype)
