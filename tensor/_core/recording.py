"""What a frozen `T.jit` must learn of a function while its launches are captured."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import kernelpy as kp


class Token:
    """Marks the memory and the tensors made in one recording, without keeping the graph alive."""

    is_abandoned = False
    thread: int | None = None  # that is still recording


class Recording:
    """Memories and tensors report to it as they are used. It holds them only as keys, for `jit/replays.py`."""

    def __init__(self, graph: kp.Graph) -> None:
        self.graph = graph
        self.token = Token()
        self.token.thread = threading.get_ident()
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()  # memories, as are the next two
        self.read: set[weakref.ref[Any]] = set()  # of those that were made before
        self.written: weakref.WeakSet[Any] = weakref.WeakSet()
        self.constants: list[Any] = []
        self.preparations: dict[Hashable, Callable[[], object]] = {}  # each is called before every replay
        self.required: dict[int, tuple[weakref.ref[Any], bool]] = {}  # whether each tensor required gradients, by id
        self.settings: list[tuple[dict[str, Any], dict[str, Any]]] = []  # of optimisers, each with a copy of it as used
        self.grads_read: dict[Any, Any] = {}  # each tensor's `.grad` as it was, where that mattered
        self.grads_before: dict[Any, Any] = {}  # the same, for the tensors whose `.grad` was set
