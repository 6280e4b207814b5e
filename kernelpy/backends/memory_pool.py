"""Keeps freed allocations for reuse, since asking a driver or the system for memory is slow."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kernelpy.backends.device import Storage, Usage

_SMALLEST = 256
_CLASSES_PER_DOUBLING = 8
_MAX_IDLE_BYTES = 2 << 30
_MAX_IDLE_BLOCKS = 4096

Block = tuple[Any, int]  # the backend's memory, and its address


class Pool:
    """A storage can be freed in any thread at any moment, so every step here is one atomic operation."""

    def __init__(
        self, create: Callable[[int], Block], largest: int, on_evict: Callable[[], None] = lambda: None
    ) -> None:
        self._create = create
        self._largest = largest
        self._on_evict = on_evict
        self._idle: defaultdict[int, list[_Held]] = defaultdict(list)  # by size class, oldest first
        self.idle_bytes = self._idle_blocks = 0
        self._clock = itertools.count()
        # If a block in use were part of a garbage cycle, the collector would run the finaliser of the backend's
        # memory too, and the pool would get back a block that is already freed.
        self._all: set[_Held] = set()

    def allocate(self, nbytes: int, usage: Usage) -> Storage:
        spare = None if usage.limit is None else usage.spare(nbytes)
        try:
            held = self._idle[_size_class(nbytes)].pop()
        except IndexError:
            held = None
        if held:
            self.idle_bytes -= held.size
            self._idle_blocks -= 1
        if spare is not None:
            self.trim(spare)
        held = held or self._new(_size_class(nbytes))
        usage.add(nbytes)
        return _Pooled(self, held, nbytes, usage)

    def _new(self, size: int) -> _Held:
        try:
            block = self._create(min(size, self._largest))
        except MemoryError:
            self._evict(0, 0)
            block = self._create(min(size, self._largest))
        self._all.add(held := _Held(*block, size))
        return held

    def trim(self, most_bytes: int) -> None:
        if self.idle_bytes > most_bytes:
            self._evict(most_bytes, _MAX_IDLE_BLOCKS)

    def disown(self, memory: Any) -> None:
        """This block is in use, and will not come back, since someone else may go on using it."""
        self._all.difference_update([held for held in self._all.copy() if held.memory is memory])

    def release(self, held: _Held) -> None:
        if held not in self._all:
            return
        held.idle_since = next(self._clock)
        self.idle_bytes += held.size
        self._idle_blocks += 1
        self._idle[held.size].append(held)
        if self.idle_bytes > _MAX_IDLE_BYTES or self._idle_blocks > _MAX_IDLE_BLOCKS:
            self._evict(_MAX_IDLE_BYTES, _MAX_IDLE_BLOCKS * 3 // 4)

    def _evict(self, most_bytes: int, most_blocks: int) -> None:
        """Frees the oldest blocks until no more than these are idle."""
        idle = [held for alike in self._idle.copy().values() for held in alike]
        for held in sorted(idle, key=lambda held: held.idle_since):
            if self.idle_bytes <= most_bytes and self._idle_blocks <= most_blocks:
                break
            with suppress(ValueError):  # another thread was first
                self._idle[held.size].remove(held)
                self.idle_bytes -= held.size
                self._idle_blocks -= 1
                self._all.remove(held)
        self._on_evict()


@dataclass(eq=False, slots=True)
class _Held:
    memory: Any
    address: int
    size: int
    idle_since: int = 0


class _Pooled(Storage):
    __slots__ = ("_held", "_pool", "_usage")

    def __init__(self, pool: Pool, held: _Held, nbytes: int, usage: Usage) -> None:
        self.memory, self.address, self.nbytes = held.memory, held.address, nbytes
        self._pool, self._held, self._usage = pool, held, usage

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Bound early: at exit, this module's names may be gone before the last array is.
        if not _is_finalizing():
            self._usage.nbytes -= self.nbytes
            self._pool.release(self._held)


@lru_cache(4096)
def _size_class(nbytes: int) -> int:
    step = max(_SMALLEST, 2 ** (nbytes.bit_length() - 1) // _CLASSES_PER_DOUBLING if nbytes else 0)
    return max(1, -(-nbytes // step)) * step
