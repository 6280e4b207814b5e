"""Finds the `k`th key of each row one byte at a time, from the highest, and copies the `k` keys that win.

A histogram of the keys that match the known bytes shows the next byte. One workgroup does all of that for a row, unless
the rows are few and long. Several then share a row, with a launch for each step, and add their histograms together.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.along_axes.ordering import DIGIT_BITS, DIGITS, digit_of, directed_key
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.schedules import ceil_div, next_power_of_two, unsigned

_ITEMS = 8  # that a thread loads at a time
_MAX_THREADS = 512
_LONG_ROW = 1 << 15  # one workgroup is done with a shorter one in the time of the extra launches
_MIN_SEGMENT = _ITEMS * _MAX_THREADS
_SEGMENTS_PER_CORE = 8
_USUAL_CORES = 32
_TIE = 1 << 16  # a tile's ties are counted in the high half of a word, so that one scan also counts the keys below


class _Threshold(NamedTuple):
    """Keys below `prefix` win, and so do the first `ties` of those that match it in the bits of `mask`."""

    prefix: Any
    mask: Any
    ties: Any
    is_final: Any  # every match wins, so that further bytes decide nothing


def select(
    place: Place, rows: Operand, origins: Operand | None, k: int, descending: bool, index: kp.DType
) -> tuple[Operand, Operand]:
    """The `k` least keys of each row in their order, and their positions, or what `origins` has there."""
    (count, length), capabilities, word, on = rows.shape, place.capabilities, dtype_of(rows).unsigned, place.device
    threads, cores = capabilities.subgroup_size, capabilities.cores or _USUAL_CORES
    if capabilities.hides_latency:
        most = min(_MAX_THREADS, capabilities.workgroup_threads)
        threads = most if length > _MIN_SEGMENT // 2 else max(threads, next_power_of_two(length) // (2 * _ITEMS))
    whole, count_digits, count_winners, copy_winners = _kernels(threads, word, index, origins is not None)
    results = keys, positions = place.empty((count, k), word), place.empty((count, k), index)
    origins = rows if origins is None else origins
    if length <= _LONG_ROW or count >= cores:
        whole[count, threads](rows, descending, k, origins, keys, positions, device=on)
        return results
    segments = min(ceil_div(_SEGMENTS_PER_CORE * cores, count), length // _MIN_SEGMENT)
    histograms, winners = kp.zeros((count, word.itemsize, DIGITS), index, on), place.empty((count, 2, segments), index)
    grid, given = (count, segments * threads), (rows, descending, k, histograms)
    for byte in range(word.itemsize):
        count_digits[grid](*given, byte, device=on)
    count_winners[grid](*given, winners, device=on)
    copy_winners[grid](*given, winners, origins, keys, positions, device=on)
    return results


class _Segment(NamedTuple):
    """A workgroup's part of a row. Its methods run in kernels."""

    elements: Any
    start: Any
    descending: Any
    threads: int

    @staticmethod
    def of(rows: Any, descending: Any, threads: int) -> _Segment:
        span = ceil_div(rows.shape[1], kp.num_groups(1))
        start = kp.group_id(1) * span
        return _Segment(rows[kp.group_id(0), start : start + span], start, descending, threads)

    def keys_at(self, places: Any) -> Any:
        last = len(self.elements) - 1
        return tuple(directed_key(self.elements[unsigned(min(at, last))], self.descending) for at in places)

    def fold(self, add: Callable[[Any, Any], Any], total: Any) -> Any:
        """`total = add(total, key)` for each of this thread's keys, with several loads in flight."""
        for first in range(kp.local_id(1), len(self.elements), _ITEMS * self.threads):
            places = tuple(first + item * self.threads for item in range(_ITEMS))
            keys = self.keys_at(places)
            for item in kp.unroll(range(_ITEMS)):
                if places[item] < len(self.elements):
                    total = add(total, keys[item])
        return total

    def count_digits(self, known: _Threshold, byte: Any, histogram: Any) -> None:
        def count(unused: Any, key: Any) -> Any:
            if key & known.mask == known.prefix:
                histogram[digit_of(key, _shift(key.dtype, byte))] += 1
            return unused

        for digit in range(kp.local_id(1), DIGITS, self.threads):
            histogram[digit] = 0
        kp.barrier()
        self.fold(count, 0)

    def copy_winners(self, known: _Threshold, below: Any, tied: Any, put: Callable[[Any, Any, Any], None]) -> None:
        """Calls `put(rank, key, position)`. Earlier segments have `below` keys below the prefix, and `tied` matches."""
        for first in range(0, len(self.elements), _ITEMS * self.threads):
            places = tuple(first + kp.local_id(1) * _ITEMS + item for item in range(_ITEMS))
            keys = self.keys_at(places)
            marks = tuple(_mark(known, keys[n]) if places[n] < len(self.elements) else 0 for n in range(_ITEMS))
            if (total := kp.group_sum(sum(marks))) != 0:
                before = kp.group_scan(sum(marks)) - sum(marks)
                for item in kp.unroll(range(_ITEMS)):
                    ties = tied + before // _TIE
                    if marks[item] == 1 or (marks[item] == _TIE and ties < known.ties):
                        put(below + before % _TIE + min(ties, known.ties), keys[item], self.start + places[item])
                    before += marks[item]
                below, tied = below + total % _TIE, tied + total // _TIE


def _shift(word: kp.DType, byte: Any) -> Any:
    return word.bits - DIGIT_BITS * (byte + 1)


def _mark(known: _Threshold, key: Any) -> Any:
    return kp.i32(1 if key < known.prefix else _TIE if key & known.mask == known.prefix else 0)


def _with_next_byte(known: _Threshold, byte: Any, histogram: Any, threads: int) -> _Threshold:
    word, own, found = known.prefix.dtype, ceil_div(DIGITS, threads), kp.shared(3, known.ties.dtype)
    digits, total = range(kp.local_id(1) * own, min((kp.local_id(1) + 1) * own, DIGITS)), found.dtype(0)
    kp.barrier()
    for digit in digits:
        total += histogram[digit]
    before = kp.group_scan(total) - total
    for digit in digits:
        if before < known.ties <= before + histogram[digit]:
            found[0], found[1], found[2] = digit, known.ties - before, histogram[digit]
        before += histogram[digit]
    kp.barrier()
    shift = word(_shift(word, byte))
    prefix, mask = known.prefix | word(found[0]) << shift, known.mask | word(DIGITS - 1) << shift
    return _Threshold(prefix, mask, found[1], found[1] == found[2])


@cache
def _kernels(threads: int, word: kp.DType, index: kp.DType, has_origins: bool) -> list[kp.Kernel]:
    def threshold(k: Any, bytes: Any, histogram_of: Callable[[_Threshold, Any], Any]) -> _Threshold:
        known = _Threshold(word(0), word(0), index(k), False)
        for byte in range(bytes):
            known = _with_next_byte(known, byte, histogram_of(known, byte), threads)
            if known.is_final:
                break
        return known

    def shared_threshold(k: Any, bytes: Any, histograms: Any) -> _Threshold:
        return threshold(k, bytes, lambda _, byte: histograms[kp.group_id(0), byte])

    def writer(origins: Any, keys: Any, positions: Any) -> Callable[[Any, Any, Any], None]:
        def put(rank: Any, key: Any, position: Any) -> None:
            keys[kp.group_id(0), unsigned(rank)] = key
            origin = origins[kp.group_id(0), unsigned(position)] if has_origins else position
            positions[kp.group_id(0), unsigned(rank)] = origin

        return put

    def select_in_workgroup(rows: Any, descending: Any, k: Any, origins: Any, keys: Any, positions: Any) -> None:
        row, histogram = _Segment(rows[kp.group_id(0)], 0, descending, threads), kp.shared(DIGITS, index)

        def counted(known: _Threshold, byte: Any) -> Any:
            row.count_digits(known, byte, histogram)
            return histogram

        row.copy_winners(threshold(k, word.itemsize, counted), index(0), index(0), writer(origins, keys, positions))

    def count_digits(rows: Any, descending: Any, k: Any, histograms: Any, byte: Any) -> None:
        known, histogram = shared_threshold(k, byte, histograms), kp.shared(DIGITS, kp.i32)
        if not known.is_final:
            _Segment.of(rows, descending, threads).count_digits(known, byte, histogram)
            kp.barrier()
            for digit in range(kp.local_id(1), DIGITS, threads):
                if histogram[digit] != 0:
                    kp.atomic_add(histograms, (kp.group_id(0), byte, digit), histogram[digit])

    def count_winners(rows: Any, descending: Any, k: Any, histograms: Any, winners: Any) -> None:
        known = shared_threshold(k, word.itemsize, histograms)

        def count(counts: Any, key: Any) -> Any:
            return counts[0] + (key < known.prefix), counts[1] + (key & known.mask == known.prefix)

        below, tied = _Segment.of(rows, descending, threads).fold(count, (kp.i32(0), kp.i32(0)))
        below, tied = kp.group_sum(below), kp.group_sum(tied)
        if kp.local_id(1) == 0:
            winners[kp.group_id(0), 0, kp.group_id(1)], winners[kp.group_id(0), 1, kp.group_id(1)] = below, tied

    def copy_winners(rows: Any, descending: Any, k: Any, histograms: Any, winners: Any, *arrays: Any) -> None:
        known, below, tied = shared_threshold(k, word.itemsize, histograms), index(0), index(0)
        for earlier in range(kp.local_id(1), kp.group_id(1), threads):
            below, tied = below + winners[kp.group_id(0), 0, earlier], tied + winners[kp.group_id(0), 1, earlier]
        segment = _Segment.of(rows, descending, threads)
        segment.copy_winners(known, kp.group_sum(below), kp.group_sum(tied), writer(*arrays))

    functions = select_in_workgroup, count_digits, count_winners, copy_winners
    return [kp.kernel(function, workgroup=(1, threads), checked=False) for function in functions]
