"""When each array was allocated and last written, in the order of translation.

An expression on arrays is computed where it is used, and not where it stands. That is the same, unless an array that it
reads is written in between. Then the kernel is translated again, and that expression is kept in a local array.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager
from typing import NamedTuple

from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Buffer, Space

_BARRIER = "barrier"  # after which the writes of other threads show


class CopyNeeded(Exception):
    """Starts translation again. `reasons` says, by their sites, why some expressions must be kept."""

    def __init__(self, reasons: dict[Hashable, str]) -> None:
        self.reasons = reasons


class Origin(NamedTuple):
    """Where and when an expression stands, and what it reads."""

    site: Hashable
    time: int
    buffers: Set[Buffer]


class History:
    def __init__(self, copied: dict[Hashable, str], uses_vectors: bool = True) -> None:
        self.copied = copied
        self.uses_vectors = uses_vectors  # for the small arrays that NumPy's functions make
        self.has_made_vectors = False
        self.now = itertools.count().__next__
        self.allocated: dict[Buffer, int] = {}
        self.read_only: dict[Buffer, str] = {}  # with the reason
        self._written: dict[Hashable, int] = {}
        self._used: list[Origin] = []
        self._held: set[Hashable] | None = None

    def note_write(self, buffer: Buffer | None) -> None:
        """None is a barrier."""
        if buffer in self.read_only:
            reason = f"this array cannot be changed in place, since {self.read_only[buffer]}"
            raise CompileError(reason, "Give each name a .copy() of its own.")
        key = memory_of(buffer) if buffer else _BARRIER
        if self._held is None:
            self._written[key] = self.now()
        else:
            self._held.add(key)

    def note_use(self, origin: Origin) -> None:
        self._require_unchanged(origin)
        self._used.append(origin)

    def written_since(self, time: int, buffers: Set[Buffer]) -> Buffer | None:
        for buffer in sorted(buffers, key=lambda buffer: buffer.name):
            barrier = -1 if buffer.space is Space.LOCAL else self._written.get(_BARRIER, -1)
            if max(self._written.get(memory_of(buffer), -1), barrier) > time:
                return buffer
        return None

    @contextmanager
    def loop(self) -> Iterator[int]:
        """Gives the time of its start. A write anywhere in it comes before the uses of the next iteration."""
        start, first = self.now(), len(self._used)
        yield start
        for origin in self._used[first:]:
            if origin.time < start:
                self._require_unchanged(origin)

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """The writes count as coming after all the reads, as in an assignment to a whole row."""
        outer, self._held = self._held, set()
        try:
            yield
        finally:
            held, self._held = self._held, outer
        if outer is None:
            self._written |= dict.fromkeys(held, self.now())
        else:
            outer |= held

    def _require_unchanged(self, origin: Origin) -> None:
        if buffer := self.written_since(origin.time, origin.buffers):
            raise CopyNeeded({origin.site: f"{buffer.name} may be written before it is used"})


def memory_of(buffer: Buffer) -> Hashable:
    """Under `kp.vjp`, an array that is passed twice has two buffers."""
    return buffer.slot if buffer.space is Space.GLOBAL else buffer
