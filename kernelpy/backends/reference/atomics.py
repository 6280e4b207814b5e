"""Applies the atomics of many threads at once, with the results of applying them in thread order."""

from __future__ import annotations

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Op
from kernelpy.ir.types import as_dtype


def apply_atomics(op: Op, memory: Array, index: tuple[Array, ...], operands: list[Array]) -> Array:
    """Updates `memory[index]` for each thread, and returns the element that each thread saw."""
    address = np.ravel_multi_index(index, memory.shape)
    order = np.argsort(address, kind="stable")
    index, operands = tuple(axis[order] for axis in index), [operand[order] for operand in operands]
    is_first = np.diff(address[order], prepend=-1) != 0
    initial = memory[index]
    if op is ops.ATOMIC_CAS:
        after = _compare_and_swap(initial, is_first, *operands)
    else:
        after = operands[0] if op.combine is None else _running(op.combine, initial, is_first, operands[0])
    is_last = np.roll(is_first, -1)
    memory[tuple(axis[is_last] for axis in index)] = after[is_last]
    seen = np.empty_like(after)
    seen[order] = np.where(is_first, initial, np.roll(after, 1))
    return seen


def _running(combine: Op, initial: Array, is_first: Array, values: Array) -> Array:
    """A prefix combination within each run of threads that share an address, in log2 steps."""
    dtype, threads = as_dtype(values.dtype), np.arange(len(values))
    rank = threads - np.maximum.accumulate(np.where(is_first, threads, 0))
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
