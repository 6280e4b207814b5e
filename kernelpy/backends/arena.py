"""Lets the arrays of a capture reuse the memory of those that it has dropped, and of other captures."""

from __future__ import annotations

import bisect
import weakref
from operator import attrgetter
from typing import Any

from kernelpy.backends.device import Device, Step, Storage

_MAX_OVERSIZE = 2  # or a small array that stays could take a large block out of use
_MIN_SPLIT = 64 << 10  # or small arrays would break up the large blocks
_ALIGNMENT = 512
_MAX_ROOM = 256 << 20
_size = attrgetter("nbytes")


class GraphPool:
    """Memory that several graphs share. Each replay may overwrite the arrays that any of their captures made."""

    def __init__(self) -> None:
        self._blocks: dict[Storage, Device] = {}

    def reserve(self, array: Any) -> None:
        """Keeps later captures from using the memory of this array."""
        self._blocks.pop(allocation(array._storage), None)


class Arena:
    """Steps run in the order in which they were recorded, so the memory of a dropped array is free for later ones."""

    def __init__(self, device: Device, pool: GraphPool, *, can_split: bool) -> None:
        self._device, self._pool, self._can_split = device, pool, can_split
        self._free: list[Storage] = []  # smallest first, as is the next
        self._unused: list[Storage] = []
        for block in [block for block, home in pool._blocks.items() if home is device]:
            self._add(block, self._unused)
        self._may_grow, self._largest = bool(self._unused), 0
        self._leased: dict[weakref.ref[_Lease], Storage] = {}
        self._dropped: list[weakref.ref[_Lease]] = []  # any thread may add to it at any moment

    def allocate(self, nbytes: int) -> Storage:
        while self._dropped:
            self._add(self._leased.pop(self._dropped.pop()), self._free)
        best = bisect.bisect_left(self._free, nbytes, key=_size)
        will_split = self._can_split and nbytes >= _MIN_SPLIT
        if best < len(self._free) and (will_split or self._free[best].nbytes <= _MAX_OVERSIZE * nbytes):
            block = self._free.pop(best)
        elif (unused := bisect.bisect_left(self._unused, nbytes, key=_size)) < len(self._unused):
            block = self._unused.pop(unused)
        elif self._may_grow and best < len(self._free):
            block = self._free.pop(best)
        else:
            # Blocks cannot be joined, so a large array that comes late fits only if the earlier blocks are large too.
            size = max(nbytes, min(self._largest, _MAX_ROOM)) if will_split else nbytes
            block = self._device._allocate(with_room(self._device, nbytes) if self._may_grow else size)
            self._largest = max(self._largest, nbytes)
            self._pool._blocks[block] = self._device
        return _Lease(self._split(block, aligned(nbytes)), nbytes, self)

    def _split(self, block: Storage, nbytes: int) -> Storage:
        """Gives its start, and frees the rest."""
        if not self._can_split or block.nbytes - nbytes < _MIN_SPLIT or block not in self._pool._blocks:
            return block
        head, tail = span(self._device, block, 0, nbytes), span(self._device, block, nbytes, block.nbytes - nbytes)
        self._replace([block], [head, tail])
        self._add(tail, self._free)
        return head

    def _add(self, block: Storage, free: list[Storage]) -> None:
        """It is joined to its free neighbours."""
        if isinstance(block, _Span):
            parts, whole = [block, *filter(block.touches, free)], block.whole
            if len(parts) > 1 and all(part in self._pool._blocks for part in parts):
                start = min(part.address for part in parts) - whole.address
                self._replace(parts, [block := span(self._device, whole, start, sum(map(_size, parts)))])
                free[:] = [other for other in free if other not in parts]
        bisect.insort(free, block, key=_size)

    def _replace(self, old: list[Storage], new: list[Storage]) -> None:
        for block in old:
            del self._pool._blocks[block]
        self._pool._blocks |= dict.fromkeys(new, self._device)

    def detached(self, step: Step) -> Step:
        """The same step, which keeps its blocks without keeping them from later arrays."""
        return step.using(tuple(map(self._detached, step.storages)))

    def _detached(self, storage: Storage) -> Storage:
        is_leased = isinstance(storage, _Lease) and storage.arena is self
        return Part(allocation(storage), storage.nbytes) if is_leased else storage

    def close(self) -> None:
        """From now on, a block lasts only as long as the steps and the array that use it."""
        self._leased, self._free, self._unused, self._dropped, self._pool = {}, [], [], [], GraphPool()


def allocation(storage: Storage) -> Storage:
    """The block that `storage` is the start of, or itself."""
    return allocation(storage.block) if isinstance(storage, Part) else storage


class Part(Storage):
    """The start of a block."""

    __slots__ = ("block",)

    def __init__(self, block: Storage, nbytes: int) -> None:
        super().__init__(block.memory, block.address, nbytes)
        self.block = block


class _Lease(Part):
    __slots__ = ("arena",)

    def __init__(self, block: Storage, nbytes: int, arena: Arena) -> None:
        super().__init__(block, nbytes)
        self.arena = arena
        arena._leased[weakref.ref(self, arena._dropped.append)] = block  # `__del__` would swallow Ctrl-C


class _Span(Storage):
    """A piece of an allocation, which counts as a block of its own."""

    __slots__ = ("whole",)
    whole: Storage

    def touches(self, other: Storage) -> bool:
        is_next = other.address == self.address + self.nbytes or self.address == other.address + other.nbytes
        return is_next and isinstance(other, _Span) and other.whole is self.whole


def span(device: Device, block: Storage, offset: int, nbytes: int) -> Storage:
    """For a device that has pointers."""
    piece = _Span(block.memory[offset:] if device._in_host_memory else block.memory, block.address + offset, nbytes)
    piece.whole = block.whole if isinstance(block, _Span) else block
    return piece


def aligned(nbytes: Any) -> Any:
    """Rounded up, so that an array that starts there is as well aligned as any that a device allocates."""
    return nbytes + -nbytes % _ALIGNMENT


def with_room(device: Device, nbytes: int) -> int:
    """Where shapes keep growing, each recording would otherwise need new blocks."""
    roomy = min(1 << (nbytes - 1).bit_length(), nbytes + _MAX_ROOM)
    return max(nbytes, min(roomy, device.info["limits"].get("buffer_bytes", roomy)))
