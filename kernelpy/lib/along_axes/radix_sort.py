"""Sorts rows of any length by radix, with a pass for each byte, from the lowest.

A pass counts the digits in each segment, scans the counts to find where each digit's elements go, and scatters them.
A GPU first sorts a segment by that digit in shared memory, so that neighbouring threads write neighbouring elements.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.along_axes.block_sort import Block
from kernelpy.lib.along_axes.ordering import DIGIT_BITS, DIGITS, digit_of, directed_key
from kernelpy.lib.along_axes.scans import scan_rows
from kernelpy.lib.operands import Operand, Place, dtype_of, index_dtype
from kernelpy.lib.reducers import summing
from kernelpy.lib.schedules import ceil_div, unsigned

_CPU_SEGMENT = 1 << 16
_GPU_SEGMENT = 1 << 13
_FEW_SEGMENTS = 128  # these add up each other's counts in less time than it takes to launch a scan


def sort(place: Place, rows: Operand, descending: bool, wants_positions: bool) -> Operand:
    (count, length), dtype, index = rows.shape, dtype_of(rows), index_dtype(rows.size)
    if place.capabilities.on_chip_shared_memory:
        block = Block.largest(place.capabilities, dtype, index, _GPU_SEGMENT)
    else:
        block = Block(1, _CPU_SEGMENT)
    segments, on = ceil_div(length, block.size), place.device
    is_scanned = block.threads < DIGITS or count * segments > _FEW_SEGMENTS
    if is_scanned:  # digits vary slowest, so that prefix sums are positions in the result
        counts = place.empty((count, DIGITS, segments), index)
    else:
        counts = place.empty((count, segments, DIGITS), index).transpose(0, 2, 1)
    grid, positions, ends = (count, segments * block.threads), rows, counts
    for shift in range(0, dtype.bits, DIGIT_BITS):
        _histogram(block)[grid](rows, descending, shift, counts, device=on)
        if is_scanned:
            ends = scan_rows(place, counts.reshape(count, -1), summing(index), index).reshape(counts.shape)
        moved = place.empty(rows.shape, dtype)
        origins = place.empty(rows.shape, index) if wants_positions else moved
        options = block, wants_positions, wants_positions and shift == 0
        kernel = _serial_scatter(*options) if block.threads == 1 else _staged_scatter(*options, is_scanned)
        kernel[grid](rows, positions, descending, shift, ends, moved, origins, device=on)
        rows, positions = moved, origins
    return positions


@cache
def _histogram(block: Block) -> kp.Kernel:
    def count_digits(rows: Any, descending: Any, shift: Any, counts: Any) -> None:
        row, start, thread = kp.group_id(0), kp.group_id(1) * block.size, kp.local_id(1)
        histogram, remaining = kp.shared(DIGITS, kp.i32), rows.shape[1] - start

        def count(offset: Any) -> None:
            histogram[digit_of(directed_key(rows[row, unsigned(start + offset)], descending), shift)] += 1

        for digit in range(thread, DIGITS, block.threads):
            histogram[digit] = 0
        kp.barrier()
        if remaining >= block.size:  # with a constant count, the loads are issued together
            for item in range(block.items):
                count(item * block.threads + thread)
        else:
            for offset in range(thread, remaining, block.threads):
                count(offset)
        kp.barrier()
        for digit in range(thread, DIGITS, block.threads):
            counts[row, digit, kp.group_id(1)] = histogram[digit]

    return block.kernel(count_digits)


@cache
def _serial_scatter(block: Block, wants_positions: bool, is_first: bool) -> kp.Kernel:
    def scatter(rows: Any, positions: Any, descending: Any, shift: Any, ends: Any, moved: Any, origins: Any) -> None:
        row, start, cursors = kp.group_id(0), kp.group_id(1) * block.size, kp.shared(DIGITS, ends.dtype)
        for digit in range(DIGITS):  # its elements start where those of the previous segment or digit end
            previous = divmod(digit * kp.num_groups(1) + kp.group_id(1) - 1, kp.num_groups(1))
            cursors[digit] = ends[(row, *previous)] if previous[0] >= 0 else 0
        for offset in range(min(block.size, rows.shape[1] - start)):
            source = unsigned(start + offset)
            value = rows[row, source]
            found = digit_of(directed_key(value, descending), shift)
            target = unsigned(cursors[found])
            cursors[found] = target + 1
            moved[row, target] = value
            if wants_positions:
                origins[row, target] = source if is_first else positions[row, source]

    return block.kernel(scatter)


@cache
def _staged_scatter(block: Block, wants_positions: bool, is_first: bool, is_scanned: bool) -> kp.Kernel:
    def scatter(rows: Any, positions: Any, descending: Any, shift: Any, ends: Any, moved: Any, origins: Any) -> None:
        row, start, thread = kp.group_id(0), kp.group_id(1) * block.size, kp.local_id(1)
        size, counters = min(block.size, rows.shape[1] - start), block.counters()
        values, sorted_values = kp.local(block.items, rows.dtype), kp.shared(block.size, rows.dtype)
        sources, sorted_sources = kp.local(block.items, ends.dtype), kp.shared(block.size, ends.dtype)
        bases = kp.shared(DIGITS, ends.dtype)  # from a rank in the segment to a position in the row

        def digit(value: Any) -> Any:
            return digit_of(directed_key(value, descending), shift)

        def put(item: Any, rank: Any) -> None:
            sorted_values[rank] = values[item]
            if wants_positions:
                sorted_sources[rank] = sources[item]

        for item in range(block.items):
            source = unsigned(start + min(block.offset(item), size - 1))
            values[item] = rows[row, source]
            if wants_positions:
                sources[item] = source if is_first else positions[row, source]
        if is_scanned:
            for each in range(thread, DIGITS, block.threads):
                bases[each] = ends[row, each, kp.group_id(1)]
        else:
            _find_ends(ends[row], bases)
        block.rank(counters, lambda item: digit(values[item]) if block.offset(item) < size else DIGITS - 1, put)
        for each in range(thread, DIGITS, block.threads):
            bases[each] = bases[each] - min(counters[-1, each], size)
        kp.barrier()
        for item in range(block.items):
            if (rank := item * block.threads + thread) < size:
                value = sorted_values[rank]
                target = unsigned(bases[digit(value)] + rank)
                moved[row, target] = value
                if wants_positions:
                    origins[row, target] = sorted_sources[rank]

    return block.kernel(scatter)


def _find_ends(counts: Any, ends: Any) -> None:
    """Where this segment's elements of each digit end in the result. There is a thread for each digit."""
    digit, total, later = kp.local_id(1), counts.dtype(0), counts.dtype(0)
    for segment in range(counts.shape[1] if digit < DIGITS else 0):
        count = counts[digit, segment]
        total, later = total + count, later + (count if segment > kp.group_id(1) else 0)
    end = kp.group_scan(total) - later
    if digit < DIGITS:
        ends[digit] = end
