"""Places the temporaries of a program in shared memory, given when each one is in use.

The largest goes first, and each takes the lowest place that nothing has at the same time. For the steps of neural
networks, that needs about as much memory as is ever in use at once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from kernelpy.backends.arena import Part, aligned, span, with_room
from kernelpy.backends.device import Device, Storage

_LARGE_BYTES = 64 << 20
_ASSUMED_CAPACITY = 4 << 30  # of a device that does not say


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int


class Place(NamedTuple):
    block: int
    offset: int


def plan(lifetimes: Sequence[Lifetime], blocks: Sequence[int], *, can_split: bool) -> tuple[list[Place], list[int]]:
    """The place of each, and the sizes of the blocks to add to those given. It adds at most one if it `can_split`."""
    sizes, firsts, lasts = np.array(lifetimes, np.int64).reshape(-1, 3).T
    # The blocks lie one after another in a space of addresses, and each starts at a multiple of `pitch`.
    pitch, capacities = 1 << 44, list(blocks)
    starts, stops = np.zeros_like(sizes), np.zeros_like(sizes)
    for at in np.argsort(-sizes, kind="stable"):
        nbytes = max(1, int(sizes[at]))
        rivals = np.flatnonzero((stops > 0) & (firsts <= lasts[at]) & (lasts >= firsts[at]))
        bases = pitch * np.arange(len(capacities) + 1)
        tries = np.sort(np.concatenate([bases, aligned(stops[rivals])])) if can_split else bases
        room = np.array([*capacities, pitch])[tries // pitch] - tries % pitch
        # As many rivals start below its end as stop before its start, unless one is in the way.
        begun = np.searchsorted(np.sort(starts[rivals]), tries + nbytes)
        ended = np.searchsorted(np.sort(stops[rivals]), tries, "right")
        start = tries[np.argmax((room >= nbytes) & (begun == ended))]
        starts[at], stops[at] = start, start + nbytes
        if start == bases[-1] and not can_split:
            capacities.append(nbytes)
    if can_split and (end := int(stops.max(initial=0)) - pitch * len(blocks)) > 0:
        capacities.append(end)
    return [Place(*divmod(start, pitch)) for start in starts.tolist()], capacities[len(blocks) :]


class Recycled:
    """A block that serves as the same result in run after run, if the last one is dropped by then."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.block = device._allocate(nbytes)
        self._user: Callable[[], Storage | None] = lambda: None

    def take(self) -> Storage | None:
        if self._user() is not None:
            return None
        self._user = weakref.ref(storage := Part(self.block, self.block.nbytes))
        return storage


class User(Protocol):
    def let_go(self) -> None: ...


class ProgramMemory:
    """What programs share if they never run at once."""

    def __init__(self) -> None:
        self._blocks: dict[Device, list[Storage]] = {}
        self._users: list[weakref.ref[User]] = []
        self._recycled: dict[Hashable, weakref.ref[Recycled]] = {}  # with no callbacks, which would swallow Ctrl-C

    def recycled(self, device: Device, nbytes: int, number: int) -> Recycled:
        """One of the blocks of this size."""
        reference = self._recycled.get(key := (device, nbytes, number))
        if reference is None or (found := reference()) is None:
            self._recycled[key] = weakref.ref(found := Recycled(device, nbytes))
        return found

    def place(self, device: Device, lifetimes: Sequence[Lifetime], user: User) -> list[Storage]:
        """The user may keep these until it is told to let go."""
        sizes = [block.nbytes for block in self._blocks.get(device, ())]
        places, more = plan(lifetimes, sizes, can_split=device._has_pointers)
        if sizes and more and device._has_pointers and _is_much(device, sum(sizes)):
            self.make_room()
            places, more = plan(lifetimes, (), can_split=True)
            more = [max(*more, sum(sizes))]  # so that the others still fit
        elif sizes:
            more = [with_room(device, nbytes) for nbytes in more]
        if sum(more) >= _LARGE_BYTES:
            device.release_memory()  # the pool has kept the same temporaries from the ops that ran one by one
        blocks = self._blocks.setdefault(device, [])
        blocks += map(device._allocate, more)
        self._users = [*(each for each in self._users if each()), weakref.ref(user)]
        piece = partial(span, device) if device._has_pointers else lambda block, _, nbytes: Part(block, nbytes)
        return [piece(blocks[at], offset, each.nbytes) for (at, offset), each in zip(places, lifetimes, strict=True)]

    def make_room(self) -> None:
        """Frees the temporaries if they take so much of a device that a second set might not fit."""
        crowded = [x for x, blocks in self._blocks.items() if _is_much(x, sum(block.nbytes for block in blocks))]
        if crowded:
            for reference in self._users:
                if user := reference():
                    user.let_go()
            self._blocks, self._users = {}, []
            for device in crowded:
                device.release_memory()


def _is_much(device: Device, nbytes: int) -> bool:
    return bool(4 * nbytes > (device.memory_limit or device.info["limits"].get("memory_bytes", _ASSUMED_CAPACITY)))
