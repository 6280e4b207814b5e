"""A dictionary for facts that hold until the end of a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class ScopedDict(Generic[K, V]):
    """Undoes the changes made within a scope when it ends, in time that grows only with their number."""

    def __init__(self) -> None:
        self._entries: dict[K, V | None] = {}
        self._undo: list[tuple[K, V | None]] = []

    def get(self, key: K) -> V | None:
        return self._entries.get(key)

    def set(self, key: K, value: V | None) -> None:
        self._undo.append((key, self._entries.get(key)))
        self._entries[key] = value

    @contextmanager
    def scope(self) -> Iterator[None]:
        mark = len(self._undo)
        yield
        while len(self._undo) > mark:
            key, value = self._undo.pop()
            self._entries[key] = value
