"""Prepares a value for writes that the tensor layer will not hear of."""

from __future__ import annotations

from tensor._core import captures, fusion
from tensor._core.values import Value


def share(value: Value) -> None:
    """Runs its pending readers. Later ones are never deferred."""
    prepare_for_capture(value, written=True)
    fusion.evaluate(value)
    fusion.prepare_to_write(value.memory)
    value.memory.is_foreign = True


def prepare_for_capture(value: Value, written: bool) -> None:
    """In a user's capture, runs what was pending before it, which would otherwise run at each replay."""
    if (graph := captures.users_graph()) is None:
        return
    own = captures.memories_of(graph)
    with graph.paused():
        for each in (value, *(value.memory.pending_readers() if written else ())):
            if each.memory not in own and not each.memory.is_abandoned:
                fusion.evaluate(each)
    if written:
        own.add(value.memory)
