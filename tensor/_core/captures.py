"""Finds the memory that a user's `kp.capture` makes or writes. Replays write to it unseen, so it becomes shared."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import kernelpy as kp
from kernelpy.interop.launches import current_graph
from tensor._core.modes import modes

_memories: weakref.WeakKeyDictionary[kp.Graph, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def users_graph() -> kp.Graph | None:
    """The graph that this thread is capturing, unless that is for a frozen step, which runs pending readers."""
    return current_graph() if modes.recording is None else None


def memories_of(graph: kp.Graph) -> weakref.WeakSet[Any]:
    if graph not in _memories:
        _memories[graph] = weakref.WeakSet()
        graph._when_closed.append(partial(_share, _memories[graph]))
    return _memories[graph]


def note(memory: Any) -> None:
    if (graph := users_graph()) is not None:
        memories_of(graph).add(memory)


def _share(memories: weakref.WeakSet[Any]) -> None:
    for memory in memories:
        memory.is_foreign = True
