"""The contents of tensors: stored in an array, or pending until something needs them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.interop.launches import open_hooks
from tensor._core import captures
from tensor._core.modes import modes

Shape = tuple[int, ...]
Function = Callable[..., Any]

_MIN_TO_PRUNE = 16
_pruning = threading.Lock()


def unchanged(element: Any) -> Any:
    return element


class Memory:
    """The storage that a value and its views share. Its pending readers must run before it is written."""

    __slots__ = ("__weakref__", "_prune_at", "is_foreign", "readers", "recording")

    def __init__(self) -> None:
        self.readers: list[weakref.ref[Value]] = []  # some may have died or run since
        self.is_foreign = False  # whether another library can write to it, unseen
        self._prune_at = _MIN_TO_PRUNE
        self.recording = None if (recording := modes.recording) is None else recording.token
        if recording is not None:
            recording.made.add(self)
        elif open_hooks:
            captures.note(self)

    def add_reader(self, reader: Value) -> None:
        self.readers.append(weakref.ref(reader))
        if len(self.readers) > self._prune_at:
            with _pruning:  # and in place, since other threads may be appending
                seen = self.readers[:]
                self.readers[: len(seen)] = [weakref.ref(value) for value in _pending_among(seen)]
            self._prune_at = _MIN_TO_PRUNE + 2 * len(self.readers)

    def pending_readers(self) -> list[Value]:
        return _pending_among(self.readers)

    @property
    def is_abandoned(self) -> bool:
        """Whether it was made in a recording that will never run."""
        return self.recording is not None and self.recording.is_abandoned


def _pending_among(readers: list[weakref.ref[Value]]) -> list[Value]:
    return [value for reader in readers if (value := reader()) is not None and value.array is None]


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """While it has no `array`, its elements are `function` of those of its `operands`, broadcast to its shape."""

    shape: Shape
    dtype: kp.DType
    device: kp.Device
    memory: Memory
    array: kp.Array | None
    function: Function = unchanged
    operands: tuple[Operand, ...] = ()
    op_count: int = 0  # an upper bound on the pending ops that it is made of
    owner: weakref.ref[Any] | None = None  # the tensor, while this is pending

    def materialise(self, array: kp.Array) -> None:
        self.array, self.operands, self.op_count = array, (), 0


Operand = Value | np.generic


def stored(array: kp.Array, memory: Memory | None = None) -> Value:
    """Without `memory`, nothing else may have the array."""
    return Value(array.shape, array.dtype, array.device, memory or Memory(), array)


def product(*_: Any) -> Any:
    """Stands as the function of a pending matrix product, whose operands are stored.

    A third operand, if there is one, is the value that holds a quantised matrix's data.
    """
    raise AssertionError("a product is not computed element by element")
