"""The contents of tensors: stored in an array, or pending until something needs them."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.interop.launches import open_hooks
from kernelpy.interop.traces import Descriptor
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

    # Every op makes one, so what seldom changes has its default here.
    owner: weakref.ref[Any] | None = None  # the tensor that it was made for
    is_foreign = False  # whether it can be written unseen, as by another library
    was_written = False
    stands_for_numpy = False  # whether it holds a NumPy argument of a step, which `T.asarray` would have copied
    is_replaced = False  # whether its tensor has been given other memory, which a frozen step would not see
    recording: Any = None  # the token of the frozen step that made it
    _prune_at = _MIN_TO_PRUNE

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.born = nbytes, modes.clock
        self.readers: list[weakref.ref[Value]] = []  # some may have died or run since
        if (recording := modes.recording) is not None:
            self.recording = recording.token
            recording.made.add(self)
        elif open_hooks:
            captures.note(self)

    def add_reader(self, reader: Value) -> None:
        readers = self.readers
        readers.append(weakref.ref(reader))
        if len(readers) > self._prune_at:
            with _pruning:  # and in place, since other threads may be appending
                seen = readers[:]
                readers[: len(seen)] = [weakref.ref(value) for value in _pending_among(seen)]
            self._prune_at = _MIN_TO_PRUNE + 2 * len(readers)

    def pending_readers(self) -> list[Value]:
        return _pending_among(self.readers)

    @property
    def is_owned(self) -> bool:
        return self.owner is not None and self.owner() is not None

    @property
    def is_abandoned(self) -> bool:
        """Whether it was made in a recording that will never run."""
        return self.recording is not None and self.recording.is_abandoned


def _pending_among(readers: list[weakref.ref[Value]]) -> list[Value]:
    return [value for reader in readers if (value := reader()) is not None and value.array is None]


class Value:
    """While it has no `array`, its elements are `function` of those of its `operands`, broadcast to its shape."""

    __slots__ = ("__weakref__", "array", "descriptor", "function", "held", "memory", "op_count", "operands", "span")

    # Only a pending value has these.
    function: Function | Product | Norm
    op_count: int  # an upper bound on the pending ops that it is made of
    held: int  # an estimate of the bytes that it keeps alive
    span: int  # how many times its chain of ops has outlasted a launch

    def __init__(self, descriptor: Descriptor, memory: Memory, array: kp.Array | None) -> None:
        self.descriptor, self.memory, self.array = descriptor, memory, array
        self.operands: tuple[Operand, ...] = ()

    shape: Shape = property(operator.attrgetter("descriptor.shape"))  # type: ignore[assignment]
    dtype: kp.DType = property(operator.attrgetter("descriptor.dtype"))  # type: ignore[assignment]
    device: kp.Device = property(operator.attrgetter("descriptor.device"))  # type: ignore[assignment]

    def materialise(self, array: kp.Array) -> None:
        self.descriptor, self.array, self.operands = array._descriptor, array, ()


Operand = Value | np.generic


def stored(array: kp.Array, memory: Memory | None = None) -> Value:
    """Without `memory`, nothing else may have the array."""
    descriptor = array._descriptor
    return Value(descriptor, memory or Memory(descriptor.nbytes), array)


class Product(NamedTuple):
    """Stands as the function of a pending matrix product. Its two operands are stored."""

    transposes: bool = False  # the right operand
    quantized: tuple[Any, ...] = ()  # the shape, bits and axis of the matrix whose data is the right operand


class Norm(NamedTuple):
    """Stands as the function of a pending norm, whose kernel can also do a cast. Its operands are stored."""

    function: Function  # of `kp.lib`
    eps: float
    names: tuple[str, ...]  # of the operands

    def compute(self, dtype: kp.DType, *arrays: kp.Array) -> Any:
        return self.function(eps=self.eps, dtype=dtype, **dict(zip(self.names, arrays, strict=True)))
