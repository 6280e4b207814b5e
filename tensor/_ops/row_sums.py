"""Adds up in shared memory what was gathered along the last axis: the gradient of `take_along_axis`, on a GPU.

A workgroup owns a block of the result. It reads the indices of the rows that the block meets, and adds the values that
fall inside. The result is then written once, in its own dtype, and needs neither zeroing nor atomics.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import kernelpy as kp
from tensor._ops.gather_kernels import GatherSpec

_THREADS, _VECTOR = 512, 8
_BLOCK = 8192
_STEPS = tuple(at + n for at in range(0, _BLOCK, _THREADS * _VECTOR) for n in range(_VECTOR))  # to a thread's elements
_MAX_TERMS = 4 * _BLOCK  # in a row, since each of its blocks reads them all


def suits(spec: GatherSpec, capabilities: kp.Capabilities, working: kp.DType) -> bool:
    has_room = capabilities.shared_bytes >= _BLOCK * working.itemsize and capabilities.workgroup_threads >= _THREADS
    can_add = capabilities.on_chip_shared_memory and (working is not kp.f64 or capabilities.adds_doubles)
    is_along_rows = spec.axis_map[2] == (*range(len(spec.shape) - 1), ~0) and spec.trailing_axes == 0
    is_spread = math.prod(spec.lengths) <= min(2 * spec.shape[-1], _MAX_TERMS)
    return has_room and can_add and is_along_rows and is_spread


def add_along_rows(spec: GatherSpec, values: kp.Array, indices: kp.Array, working: kp.DType) -> kp.Array:
    """`values` and `indices` are matrices of one shape."""
    out = kp.empty(spec.shape, values.dtype, values.device)
    _kernel(working)[-(-out.size // _BLOCK) * _THREADS](values, indices, spec.shape[-1], out.reshape(-1))
    return out


@cache
def _kernel(working: kp.DType) -> kp.Kernel:
    @kp.kernel(workgroup=_THREADS, checked=False)  # the gather has reported any bad index
    def add_in_block(values: Any, indices: Any, length: Any, flat: Any) -> None:
        start, thread, sums = kp.group_id() * _BLOCK, kp.local_id(), kp.shared(_BLOCK, working)
        terms, size, unsigned = values.shape[1], min(_BLOCK, len(flat) - start), start.dtype.unsigned
        for step in kp.unroll(_STEPS):
            sums[thread * _VECTOR + step] = 0
        kp.barrier()
        for number in range(start // length * terms + thread, ((start + size - 1) // length + 1) * terms, _THREADS):
            row, column = divmod(unsigned(number), unsigned(terms))
            index, value = int(indices[row, column]), values[row, column]
            offset = int(row) * length - start + index + (length if index < 0 else 0)
            if 0 <= offset < size:
                kp.atomic_add(sums, offset, working(value))
        kp.barrier()
        if size == _BLOCK:
            for step in kp.unroll(_STEPS):
                flat[unsigned(start + thread * _VECTOR + step)] = flat.dtype(sums[thread * _VECTOR + step])
        else:
            for offset in range(thread, size, _THREADS):
                flat[start + offset] = flat.dtype(sums[offset])

    return add_in_block
