"""Stable sorts. A short row takes a rank sort, and a long one an LSD radix sort, with a pass for each byte.

A pass counts the digits in each segment, scans the counts to find where each digit's elements go, and scatters them.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

import kernelpy as kp
from kernelpy.lib.along_axes.ordering import sort_key
from kernelpy.lib.along_axes.rows import RowLayout, flattened
from kernelpy.lib.along_axes.scans import scan_rows
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of, index_dtype
from kernelpy.lib.reducers import summing
from kernelpy.lib.schedules import ceil_div, unsigned

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_SHORT_ROW = 128
_CPU_SEGMENT = 1 << 16
_GPU_SEGMENT = 1 << 11


def sort(x: Any, axis: int | None = -1, *, device: DeviceOption = None) -> Any:
    """A sorted copy, with NaN last. Equal elements, such as -0 and +0, keep their order."""
    return _sort(x, axis, device, wants_positions=False)


def argsort(x: Any, axis: int | None = -1, *, device: DeviceOption = None) -> Any:
    """The position in `x` of each element of `sort(x)`."""
    return _sort(x, axis, device, wants_positions=True)


def _sort(x: Any, axis: int | None, device: DeviceOption, wants_positions: bool) -> Any:
    place = Place.of(device, x)
    x = place.to_device(x)
    if axis is None:
        x, axis = flattened(place, x), 0
    layout = RowLayout.of(x.shape, x.strides, x.dtype.itemsize, normalize_axis_index(operator.index(axis), x.ndim))
    dtype = index_dtype(x.size) if wants_positions else dtype_of(x)
    if 0 in x.shape:
        return place.to_caller(place.empty(x.shape, dtype))
    view, (outer, length, *inner) = layout.view(place, x), layout.shape
    rows = contiguous_copy(place, view.transpose(0, 2, 1)).reshape(-1, length) if inner else view
    if length <= _SHORT_ROW:
        out = place.empty(rows.shape, dtype)
        _rank[rows.shape](rows, out, wants_positions, device=place.device)
    else:
        out = _radix_sort(place, rows, wants_positions)
    if inner:
        out = contiguous_copy(place, out.reshape(outer, *inner, length).transpose(0, 2, 1))
    return place.to_caller(layout.result_layout(x.shape).restore(out))


@kp.kernel(checked=False)
def _rank(rows: Any, out: Any, wants_positions: kp.Const) -> None:
    row, position = kp.global_id(0), kp.global_id(1)
    key, rank = sort_key(rows[row, position]), 0
    for other in range(rows.shape[1]):
        other_key = sort_key(rows[row, other])
        rank += (other_key < key) | ((other_key == key) & (other < position))
    out[row, unsigned(rank)] = position if wants_positions else rows[row, position]


def _radix_sort(place: Place, rows: Operand, wants_positions: bool) -> Operand:
    (count, length), dtype, index = rows.shape, dtype_of(rows), index_dtype(rows.size)
    threads, span = (kp.subgroup_size(), _GPU_SEGMENT) if place.capabilities.hides_latency else (1, _CPU_SEGMENT)
    segments = ceil_div(length, span)
    grid, positions = (count, segments * threads), rows
    counts = place.empty((count, _DIGITS * segments), index)
    for shift in range(0, dtype.bits, _DIGIT_BITS):
        _histogram_kernel(threads, span)[grid](rows, shift, counts, device=place.device)
        ends = scan_rows(place, counts, summing(index), index)
        moved = place.empty(rows.shape, dtype)
        origins = place.empty(rows.shape, index) if wants_positions else moved
        kernel = _scatter_kernel(threads, span, wants_positions, shift == 0)
        kernel[grid](rows, positions, shift, ends, moved, origins, device=place.device)
        rows, positions = moved, origins
    return positions


def _digit(value: Any, shift: Any) -> Any:
    key = sort_key(value)
    return kp.u32(key >> key.dtype(shift)) & (_DIGITS - 1)


def _slot(digit: Any) -> Any:
    """Where this segment's count of `digit` goes. Digits vary slowest, so prefix sums are positions in the result."""
    return digit * kp.num_groups(1) + kp.group_id(1)


@cache
def _histogram_kernel(threads: int, span: int) -> kp.Kernel:
    @kp.kernel(workgroup=(1, threads), checked=False)
    def count_digits(rows: Any, shift: Any, counts: Any) -> None:
        row, start, thread = kp.group_id(0), kp.group_id(1) * span, kp.local_id(1)
        histogram = kp.shared(_DIGITS, kp.i32)
        for digit in range(thread, _DIGITS, threads):
            histogram[digit] = 0
        kp.barrier()
        for offset in range(thread, min(span, rows.shape[1] - start), threads):
            found = _digit(rows[row, unsigned(start + offset)], shift)
            histogram[found] += 1
        kp.barrier()
        for digit in range(thread, _DIGITS, threads):
            counts[row, _slot(digit)] = histogram[digit]

    return count_digits


@cache
def _scatter_kernel(threads: int, span: int, wants_positions: bool, is_first: bool) -> kp.Kernel:
    @kp.kernel(workgroup=(1, threads), checked=False)
    def scatter(rows: Any, positions: Any, shift: Any, ends: Any, moved: Any, origins: Any) -> None:
        row, start, thread = kp.group_id(0), kp.group_id(1) * span, kp.local_id(1)
        cursors = kp.shared(_DIGITS, ends.dtype)
        for digit in range(thread, _DIGITS, threads):
            cursors[digit] = ends[row, _slot(digit) - 1] if _slot(digit) > 0 else 0
        kp.barrier()
        remaining = min(span, rows.shape[1] - start)
        for done in range(0, remaining, threads):
            is_inside = threads == 1 or done + thread < remaining
            source = unsigned(start + (done + thread if is_inside else 0))
            value = rows[row, source]
            target = unsigned(_next_position(cursors, _digit(value, shift), is_inside, threads))
            if is_inside:
                moved[row, target] = value
                if wants_positions:
                    origins[row, target] = source if is_first else positions[row, source]

    return scatter


def _next_position(cursors: Any, digit: Any, is_inside: Any, threads: int) -> Any:
    """Takes the next position for `digit`. Threads with the same digit get theirs in order."""
    first = cursors[digit]
    if threads == 1:
        cursors[digit] = first + 1
        return first
    peers = kp.subgroup_ballot(is_inside)
    for bit in range(_DIGIT_BITS):
        is_set = (digit >> kp.u32(bit)) & 1 == 1
        voters = kp.subgroup_ballot(is_set)
        peers &= voters if is_set else ~voters
    earlier = kp.i32(kp.popcount(peers & ((1 << kp.u32(kp.subgroup_lane())) - 1)))
    kp.barrier()
    if is_inside and earlier == 0:
        cursors[digit] = first + kp.i32(kp.popcount(peers))
    kp.barrier()
    return first + earlier
