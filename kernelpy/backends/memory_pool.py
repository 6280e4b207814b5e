"""Keeps freed allocations for reuse, since asking a driver or the system for memory is slow."""

from __future__ import annotations

import itertools
import weakref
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


class Pool(Usage):
    """Any thread may allocate and collect at any moment, so each step here is one atomic operation."""

    def __init__(
        self, create: Callable[[int], Block], largest: int, on_evict: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__()
        self._create = create
        self._largest = largest
        self._on_evict = on_evict
        self._idle: defaultdict[int, list[_Held]] = defaultdict(list)  # by size class, oldest first
        self.idle_bytes = self._idle_blocks = 0
        self._clock = itertools.count()
        # If a block in use were part of a garbage cycle, the collector would run the finaliser of the backend's
        # memory too, and the pool would get back a block that is already freed.
        self._all: set[_Held] = set()
        self._on_free: Callable[[Any], None] = self._freed.append
        self._all_bytes = 0

    def allocate(self, nbytes: int) -> Storage:
        freed = self._freed
        try:
            user = freed.pop() if freed else None
        except IndexError:  # another thread was first
            user = None
        if user is None:
            held = self._take(nbytes)
        elif (held := user.held).nbytes != nbytes or held.is_disowned:  # otherwise no count changes, as in most loops
            freed.append(user)
            held = self._take(nbytes)
        storage = Storage(held.memory, held.address, nbytes)
        held.user = user = _User(storage, self._on_free)
        user.held = held
        return storage

    def _take(self, nbytes: int) -> _Held:
        if self._freed:
            self.collect()
        spare, size = None if self.limit is None else self.spare(nbytes), _size_class(nbytes)
        try:
            held: _Held | None = self._idle[size].pop()
        except IndexError:
            held = None
        else:
            self.idle_bytes -= size
            self._idle_blocks -= 1
        if spare is not None:
            self.trim(spare)
        held = held or self._new(size)
        held.nbytes = nbytes
        self.nbytes += nbytes
        if self.nbytes > self.peak:
            self.note_peak()
        return held

    def _new(self, size: int) -> _Held:
        try:
            block = self._create(min(size, self._largest))
        except MemoryError:
            self._evict(0, 0)
            block = self._create(min(size, self._largest))
        self._all.add(held := _Held(*block, size))
        self._resize(size)
        return held

    def _resize(self, change: int) -> None:
        """A pool that could exceed its idle limit must not wait for the next allocation to notice."""
        self._all_bytes += change
        self._on_free = self._collect_now if self._all_bytes > _MAX_IDLE_BYTES else self._freed.append

    def _collect_now(self, user: _User) -> None:
        self._freed.append(user)
        self.collect()

    def collect(self) -> None:
        freed = self._freed
        while freed:
            try:
                held = freed.pop().held
            except IndexError:  # another thread was first
                break
            self.nbytes -= held.nbytes
            held.user = None
            if held.is_disowned:
                self._forget(held)
                continue
            held.idle_since = next(self._clock)
            self.idle_bytes += held.size
            self._idle_blocks += 1
            self._idle[held.size].append(held)
        if self.idle_bytes > _MAX_IDLE_BYTES or self._idle_blocks > _MAX_IDLE_BLOCKS:
            self._evict(_MAX_IDLE_BYTES, _MAX_IDLE_BLOCKS * 3 // 4)

    def trim(self, most_bytes: int) -> None:
        self.collect()
        if self.idle_bytes > most_bytes:
            self._evict(most_bytes, _MAX_IDLE_BLOCKS)

    def disown(self, memory: Any) -> None:
        """This block is in use, and will not come back, since someone else may go on using it."""
        for held in self._all.copy():
            held.is_disowned |= held.memory is memory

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
                self._forget(held)
        self._on_evict()

    def _forget(self, held: _Held) -> None:
        self._all.remove(held)
        self._resize(-held.size)


@dataclass(eq=False, slots=True)
class _Held:
    memory: Any
    address: int
    size: int
    nbytes: int = 0  # that its storage has
    user: _User | None = None
    idle_since: int = 0
    is_disowned: bool = False


class _User(weakref.ref[Storage]):
    """A weak reference to the storage that has a block."""

    __slots__ = ("held",)
    held: _Held


@lru_cache(4096)
def _size_class(nbytes: int) -> int:
    step = max(_SMALLEST, 2 ** (nbytes.bit_length() - 1) // _CLASSES_PER_DOUBLING if nbytes else 0)
    return max(1, -(-nbytes // step)) * step
