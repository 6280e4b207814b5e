"""A GPU's workgroup sorts a *block* of elements by one digit; or a whole row by every digit, without leaving the chip.

Each subgroup holds a consecutive part of the block, and has a counter for each digit. A scan of the counters, by digit
and then by subgroup, tells each subgroup where its elements of each digit start. It then places 32 elements at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.along_axes.ordering import DIGIT_BITS, DIGITS, digit_of, directed_key
from kernelpy.lib.operands import Operand, Place, dtype_of
from kernelpy.lib.schedules import next_power_of_two, unsigned

_LANES = kp.subgroup_size()
_COUNTERS = DIGITS // _LANES  # for each thread
_SPARE_BYTES = 8 * DIGITS + 1024  # of shared memory, for a caller's table and for group operations
_ITEMS = 16  # for each thread


@dataclass(frozen=True)
class Block:
    threads: int
    items: int  # for each thread

    @staticmethod
    @cache
    def largest(capabilities: kp.Capabilities, key: kp.DType, position: kp.DType, limit: int) -> Block:
        """The largest that the device has room for, up to `limit` elements."""
        size = max(next_power_of_two(limit), DIGITS)
        while True:
            threads = max(_LANES, min(size // _ITEMS, capabilities.workgroup_threads))
            needed = size * (max(key.itemsize, 4) + position.itemsize) + threads * _COUNTERS * 4 + _SPARE_BYTES
            if needed <= capabilities.shared_bytes and size <= threads * _ITEMS:
                return Block(threads, size // threads)
            size //= 2

    @property
    def size(self) -> int:
        return self.threads * self.items

    def kernel(self, function: Callable[..., None]) -> kp.Kernel:
        return kp.kernel(function, workgroup=(1, self.threads), checked=False)

    # The rest runs in kernels.

    def offset(self, item: Any) -> Any:
        """Where in the block this thread's item is."""
        subgroup, lane = divmod(kp.local_id(1), _LANES)
        return (subgroup * self.items + item) * _LANES + lane

    def counters(self) -> Any:
        return kp.shared((self.threads // _LANES, DIGITS), kp.i32)

    def rank(self, counters: Any, digit: Callable[[Any], Any], put: Callable[[Any, Any], None]) -> None:
        """Calls `put(item, rank)` with the rank of each item in a stable sort by `digit(item)`.

        It ends with a barrier. The last row of `counters` then has the rank at which each digit ends.
        """
        own, lane = counters[kp.local_id(1) // _LANES], kp.subgroup_lane()
        for n in kp.unroll(range(_COUNTERS)):
            own[n * _LANES + lane] = 0
        kp.barrier()
        for item in range(self.items):
            own[digit(item)] += 1
        kp.barrier()
        _scan_by_digit(counters)
        kp.barrier()
        for item in range(self.items):
            put(item, unsigned(_take_rank(own, digit(item))))
        kp.barrier()


def _scan_by_digit(counters: Any) -> None:
    """Replaces each counter with the sum of those before it, in the order of the transpose."""
    cells = tuple(divmod(kp.local_id(1) * _COUNTERS + n, len(counters))[::-1] for n in range(_COUNTERS))
    counts = tuple(counters[cell] for cell in cells)
    before = kp.group_scan(sum(counts)) - sum(counts)
    for n in kp.unroll(range(_COUNTERS)):
        counters[cells[n]] = before
        before += counts[n]


def _take_rank(cursors: Any, digit: Any) -> Any:
    """Lanes with the same digit get consecutive ranks, in their order. The last of them moves the digit's cursor.

    The shuffle waits for that atomic's result, so no lane can reach the next call's atomic before it.
    """
    peers, lane = kp.u32(kp.u32.max), kp.u32(kp.subgroup_lane())
    for bit in kp.unroll(range(DIGIT_BITS)):
        as_sign = kp.i32(digit << (31 - bit))  # one shift serves both the vote and its mask
        peers &= ~(kp.subgroup_ballot(as_sign < 0) ^ kp.u32(as_sign >> 31))
    earlier, last = kp.i32(kp.popcount(peers & ((1 << lane) - 1))), _LANES - 1 - kp.clz(peers)
    first = kp.atomic_add(cursors, digit, earlier + 1) if lane == last else 0
    return kp.subgroup_shuffle(first, last) + earlier


def sort(place: Place, block: Block, rows: Operand, out: Operand, descending: bool, wants_positions: bool) -> None:
    """Each row fits in one block. `out` takes the start of the result."""
    kernel = _kernel(block, dtype_of(rows).unsigned, wants_positions)
    kernel[len(rows), block.threads](rows, descending, out, device=place.device)


@cache
def _kernel(block: Block, word: kp.DType, wants_positions: bool) -> kp.Kernel:
    def sort_in_workgroup(rows: Any, descending: Any, out: Any) -> None:
        row, counters = kp.group_id(0), block.counters()
        keys, positions = kp.local(block.items, word), kp.local(block.items, kp.i32)
        sorted_keys, sorted_positions = kp.shared(block.size, word), kp.shared(block.size, kp.i32)

        def put(item: Any, rank: Any) -> None:
            sorted_keys[rank], sorted_positions[rank] = keys[item], positions[item]

        for item in range(block.items):
            positions[item] = at = block.offset(item)
            key = directed_key(rows[row, unsigned(min(at, rows.shape[1] - 1))], descending)
            keys[item] = key if at < rows.shape[1] else word.max  # the padding stays last, since the sort is stable
        for shift in range(0, word.bits, DIGIT_BITS):
            block.rank(counters, lambda item: digit_of(keys[item], shift), put)  # noqa: B023
            for item in range(block.items):
                keys[item], positions[item] = sorted_keys[block.offset(item)], sorted_positions[block.offset(item)]
        for item in range(block.items):
            if (at := block.offset(item)) < out.shape[1]:
                out[row, at] = positions[item] if wants_positions else rows[row, unsigned(positions[item])]

    return block.kernel(sort_in_workgroup)
