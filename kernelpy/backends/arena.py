"""Lets the arrays of a capture reuse the memory of those that it has dropped, and of other captures."""

from __future__ import annotations

import bisect
import weakref
from operator import attrgetter
from typing import Any

from kernelpy.backends.device import Device, Launch, Step, Storage

_MAX_OVERSIZE = 2  # or a small array that stays could take a large block out of use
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

    def __init__(self, device: Device, pool: GraphPool) -> None:
        self._device, self._pool = device, pool
        self._free: list[Storage] = []  # smallest first, as is the next
        self._unused = sorted((block for block, home in pool._blocks.items() if home is device), key=_size)
        self._may_grow = bool(self._unused)
        self._leased: dict[weakref.ref[_Lease], Storage] = {}
        self._dropped: list[weakref.ref[_Lease]] = []  # any thread may add to it at any moment

    def allocate(self, nbytes: int) -> Storage:
        while self._dropped:
            bisect.insort(self._free, self._leased.pop(self._dropped.pop()), key=_size)
        best = bisect.bisect_left(self._free, nbytes, key=_size)
        if best < len(self._free) and self._free[best].nbytes <= _MAX_OVERSIZE * nbytes:
            return _Lease(self._free.pop(best), nbytes, self)
        if (unused := bisect.bisect_left(self._unused, nbytes, key=_size)) < len(self._unused):
            return _Lease(self._unused.pop(unused), nbytes, self)
        if self._may_grow and best < len(self._free):
            return _Lease(self._free.pop(best), nbytes, self)
        block = self._device._allocate(self._with_room(nbytes) if self._may_grow else nbytes)
        self._pool._blocks[block] = self._device
        return _Lease(block, nbytes, self)

    def _with_room(self, nbytes: int) -> int:
        """Where shapes keep growing, each capture would otherwise need new blocks."""
        roomy = min(1 << (nbytes - 1).bit_length(), nbytes + _MAX_ROOM)
        return max(nbytes, min(roomy, self._device.info["limits"].get("buffer_bytes", roomy)))

    def detached(self, step: Step) -> Step:
        """The same step, which keeps its blocks without keeping them from later arrays."""
        if isinstance(step, Launch):
            return step._replace(storages=tuple(map(self._detached, step.storages)))
        return step._replace(storage=self._detached(step.storage))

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
