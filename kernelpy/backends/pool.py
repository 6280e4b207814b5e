"""Keeps freed allocations for reuse, since asking a driver or the system for memory is slow."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from kernelpy.backends.device import Storage

_SMALLEST = 256
_CLASSES_PER_DOUBLING = 8
_MAX_IDLE_BYTES = 2 << 30
_MAX_IDLE_BLOCKS = 256

Block = tuple[Any, int]  # the backend's memory, and its address


class Pool:
    """A storage can be freed in any thread at any moment, so every step here is one atomic operation."""

    def __init__(
        self, create: Callable[[int], Block], largest: int, on_evict: Callable[[], None] = lambda: None
    ) -> None:
        self._create = create
        self._largest = largest
        self._on_evict = on_evict
        self._idle: deque[_Held] = deque()  # oldest first
        # If a lent block were part of a garbage cycle, the collector would run the finaliser of the backend's
        # memory too, and the pool would get back a block that is already freed.
        self._lent: set[_Held] = set()

    def allocate(self, nbytes: int) -> Storage:
        size = min(_size_class(nbytes), self._largest)
        for held in reversed(self._idle.copy()):
            if held.size == size and self._take(held):
                return self._lend(held, nbytes)
        try:
            block = self._create(size)
        except MemoryError:
            self._idle.clear()
            self._on_evict()
            block = self._create(size)
        return self._lend(_Held(block, size), nbytes)

    def _lend(self, held: _Held, nbytes: int) -> Storage:
        self._lent.add(held)
        return _Pooled(self, held, nbytes)

    def release(self, held: _Held) -> None:
        self._lent.remove(held)
        self._idle.append(held)
        idle = self._idle.copy()
        excess = sum(other.size for other in idle) - _MAX_IDLE_BYTES
        while excess > 0 or len(idle) > _MAX_IDLE_BLOCKS:
            oldest = idle.popleft()
            excess -= oldest.size
            self._take(oldest)
            self._on_evict()

    def _take(self, held: _Held) -> bool:
        try:
            self._idle.remove(held)
        except ValueError:  # another thread was first
            return False
        return True


class _Held:
    __slots__ = ("block", "size")

    def __init__(self, block: Block, size: int) -> None:
        self.block = block
        self.size = size


class _Pooled(Storage):
    __slots__ = ("_held", "_pool")

    def __init__(self, pool: Pool, held: _Held, nbytes: int) -> None:
        super().__init__(*held.block, nbytes)
        self._pool = pool
        self._held = held

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Bound early: at exit, this module's names may be gone before the last array is.
        if not _is_finalizing():
            self._pool.release(self._held)


def _size_class(nbytes: int) -> int:
    step = max(_SMALLEST, 2 ** (nbytes.bit_length() - 1) // _CLASSES_PER_DOUBLING if nbytes else 0)
    return max(1, -(-nbytes // step)) * step
