"""The contents of tensors: stored in an array, or pending until something needs them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

import kernelpy as kp
from tensor._core.modes import modes

Shape = tuple[int, ...]
Function = Callable[..., Any]

_FEWEST_TO_SWEEP = 16
_sweeping = threading.Lock()


class Memory:
    """What a value and its views have in common."""

    __slots__ = ("__weakref__", "_sweep_at", "is_foreign", "readers", "recording")

    def __init__(self) -> None:
        self.readers: list[weakref.ref[Value]] = []  # some may have died or run since
        self.is_foreign = False  # whether another library can write to it, unseen
        self._sweep_at = _FEWEST_TO_SWEEP
        recording = modes.recording
        self.recording = None if recording is None else recording.note_new(self)

    def add_reader(self, reader: Value) -> None:
        self.readers.append(weakref.ref(reader))
        if len(self.readers) > self._sweep_at:
            with _sweeping:  # and in place, since other threads may be appending
                seen = self.readers[:]
                self.readers[: len(seen)] = [weakref.ref(value) for value in _pending_among(seen)]
            self._sweep_at = _FEWEST_TO_SWEEP + 2 * len(self.readers)

    def pending_readers(self) -> list[Value]:
        return _pending_among(self.readers)

    @property
    def is_abandoned(self) -> bool:
        """Whether it was made in a recording that will never run."""
        return self.recording is not None and self.recording.is_abandoned


def _pending_among(readers: list[weakref.ref[Value]]) -> list[Value]:
    return [value for reader in readers if (value := reader()) is not None and value.array is None]


class Value:
    """While it has no `array`, its elements are `function` of those of its `operands`, broadcast to its shape."""

    __slots__ = ("__weakref__", "array", "device", "dtype", "function", "memory", "operands", "owner", "shape", "steps")

    def __init__(self, shape: Shape, dtype: kp.DType, device: kp.Device, memory: Memory) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.memory = memory
        self.array: kp.Array | None = None
        self.function: Function = unchanged
        self.operands: tuple[Operand, ...] = ()
        self.steps = 0  # no fewer than the pending values that it is made of
        self.owner: weakref.ref[Any] | None = None  # the tensor, while this is pending

    def settle(self, array: kp.Array) -> None:
        self.array, self.operands, self.steps = array, (), 0


Operand = Value | np.generic


def stored(array: kp.Array, memory: Memory | None = None) -> Value:
    """Without `memory`, nothing else may have the array."""
    value = Value(array.shape, array.dtype, array.device, memory or Memory())
    value.array = array
    return value


def unchanged(element: Any) -> Any:
    return element


def product(*_: Any) -> Any:
    """Stands as the function of a pending matrix product, whose factors are stored.

    They are its first two operands. A third is the value that holds a quantised factor's data.
    """
    raise AssertionError("a product is not computed element by element")
