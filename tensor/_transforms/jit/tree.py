"""What a plain step remembers from call to call, within bounds."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import kernelpy as kp
from kernelpy.interop.traces import ProgramMemory
from tensor._core.tensor import Tensor
from tensor._transforms.jit.entries import Entry
from tensor._transforms.jit.sequences import RecordedSequence

_MAX_ENTRIES = 40_000
_MAX_RECORDINGS = 256
_REFUSALS_FOR_EACH_EVICTION = 64  # a recording costs about ten calls, so a full tree changes slowly


class Tree:
    def __init__(self) -> None:
        self.root = Entry()
        self._entries = self._refusals = 0
        self._recordings: dict[Hashable, RecordedSequence | None] = {}  # the oldest first
        self.memory = ProgramMemory()

    def add(self, entry: Entry, key: Hashable) -> None:
        assert entry.parent is not None
        entry.parent.children[key] = entry
        self._entries += 1
        if self._entries > _MAX_ENTRIES:  # the step seldom repeats itself
            self.root, self._entries, self._recordings = Entry(), 0, {}

    def replay(
        self,
        last: Entry,
        inputs: dict[int, Tensor],
        numbers: list[Any],
        promises: dict[int, Tensor],
        leaves: Sequence[Tensor],
        is_last: bool,
    ) -> bool:
        """Fulfils the promises from a recording, unless the sequence can have none."""
        key = last, is_last, *promises
        if key not in self._recordings:
            if len(self._recordings) == _MAX_RECORDINGS:
                self._refusals += 1
                if self._refusals % _REFUSALS_FOR_EACH_EVICTION:
                    return False
                del self._recordings[next(iter(self._recordings))]
            grads = {leaf._grad for leaf in leaves}
            recycled = [number for number, x in promises.items() if x in grads]
            try:
                recording = RecordedSequence(last, inputs, numbers, list(promises), recycled, is_last, self.memory)
            except kp.CaptureError:
                recording = None
            self._recordings[key] = recording
        if (recording := self._recordings[key]) is None or recording.was_recomputed:
            return False
        recording.replay(inputs, numbers, list(promises.values()))
        return True
