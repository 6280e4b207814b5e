"""Prefix sums of long rows that read each element once, for devices that promise forward progress.

It is a decoupled look-back with a fixed order of additions, so that results repeat exactly. Each workgroup scans a
block and publishes its total. The totals are the leaves of a tree, and the last block under a node publishes that
node's. With a fan-out of 4, block 9 starts from `sum(0..3) + sum(4..7)` on level 1, plus the total of block 8.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib import pairs
from kernelpy.lib.along_axes.tile_scan import exact_identity, is_plain_sum, scan_tile
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.reducers import Reducer
from kernelpy.lib.schedules import WORKGROUP_THREADS, ThreadGroup, ceil_div, unsigned, vector_width

_THREAD_ELEMENTS = 32
_BLOCK = WORKGROUP_THREADS * _THREAD_ELEMENTS
_MIN_BLOCKS = 4  # in a row, or too much of the last one is idle
_FAN_OUT = WORKGROUP_THREADS  # a thread waits for one sibling
_READY = 1 << 32  # a flag beside a total's bits, so that one atomic carries both


def suits(place: Place, rows: Operand, op: Reducer) -> bool:
    is_long = rows.ndim == 2 and rows.shape[1] >= _MIN_BLOCKS * _BLOCK
    fits_i32 = rows.size < kp.i32.max - _BLOCK
    return place.capabilities.forward_progress and is_plain_sum(op) and op.dtype.bits == 32 and is_long and fits_i32


def scan(place: Place, rows: Operand, op: Reducer, dtype: kp.DType) -> Operand:
    blocks, width = ceil_div(rows.shape[1], _BLOCK), vector_width(rows.shape, rows.strides, rows.dtype.itemsize)
    levels, lanes = next(count for count in range(1, 4) if _FAN_OUT**count >= blocks), kp.subgroup_size()
    group = ThreadGroup(lanes, width, _THREAD_ELEMENTS // width, WORKGROUP_THREADS // lanes)
    status, out = kp.zeros((len(rows), levels + 1, blocks), kp.u64, place.device), place.empty(rows.shape, dtype)
    _kernel(group, op, levels)[len(rows) * blocks * group.per_workgroup, lanes](rows, status, out, device=place.device)
    return out


@cache
def _kernel(group: ThreadGroup, op: Reducer, levels: int) -> kp.Kernel:
    zero = exact_identity(op)

    def wait_for(status: Any, index: Any) -> Any:
        word = kp.u64(0)
        while word == 0:
            word = kp.atomic_or(status, index, 0)
        return kp.bitcast(kp.u32(word), op.dtype)

    def look_back(status: Any, row: Any, node: Any, total: Any, thread: Any) -> Any:
        before, is_last = zero, thread == 0
        for level in kp.unroll(range(levels)):
            if is_last:
                kp.atomic_exchange(status, (row, level, node), kp.u64(kp.bitcast(total, kp.u32)) | _READY)
            rank = node % _FAN_OUT  # among its siblings
            earlier = kp.group_sum(wait_for(status, (row, level, node - rank + thread)) if thread < rank else zero)
            before, total = earlier + before, earlier + total
            node, is_last = node // _FAN_OUT, is_last and rank == _FAN_OUT - 1
        return before

    def cumsum(rows: Any, status: Any, out: Any) -> None:
        subgroup, totals = kp.local_id(0), kp.shared(group.per_workgroup, op.dtype)
        thread = kp.u32(subgroup * group.threads + group.thread())
        # Blocks go to workgroups in the order that they start, so none waits for one that is not running.
        ticket = kp.group_max(kp.u32(kp.atomic_add(status, (0, levels, 0), 1)) if thread == 0 else kp.u32(0))
        row, block = divmod(ticket, kp.u32(status.shape[2]))
        start = kp.i32(block) * _BLOCK + subgroup * group.tile
        remaining = rows.shape[1] - start
        values = group.each(lambda j, _: op.to_state(rows[row, unsigned(j)], j), start, remaining, zero)
        sums, total = scan_tile(group, op, zero, values)
        if group.thread() == 0:
            totals[subgroup] = total
        kp.barrier()
        carry = total = zero
        for other in kp.unroll(range(group.per_workgroup)):
            carry = total if other == subgroup else carry
            total += totals[other]
        base = look_back(status, row, block, total, thread)
        results = tuple(base + (carry + value) for value in sums)
        group.each(lambda j, slot: pairs.store(out, (row, unsigned(j)), results[slot]), start, remaining)

    return group.kernel(cumsum)
