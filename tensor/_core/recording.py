"""What `T.jit` must learn of a function while its launches are captured."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import kernelpy as kp
import tensor as T
from tensor._core.modes import Setting, modes

if TYPE_CHECKING:
    from tensor._core.tensor import Tensor
    from tensor._core.values import Memory


class Token:
    """Marks the memory and the tensors made in one recording, without keeping the graph alive."""

    is_abandoned = False


class Recording:
    def __init__(self, graph: kp.Graph) -> None:
        self.graph = graph
        self.token = Token()
        self.made: weakref.WeakSet[Memory] = weakref.WeakSet()
        self.read: set[weakref.ref[Memory]] = set()  # of the memory that was made before
        self.written: weakref.WeakSet[Memory] = weakref.WeakSet()
        self.constants: list[Memory] = []
        self.attributes: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # each as it is, and as it was
        self.collections: list[tuple[str, Any, tuple[Any, ...]]] = []  # in modules: a name, the object, its items
        self.required: dict[int, tuple[weakref.ref[Tensor], bool]] = {}  # whether each required gradients, by its id
        self.grads_read: dict[Tensor, Tensor | None] = {}  # as they were, where that mattered
        self.grads_before: dict[Tensor, Tensor | None] = {}  # of those that it set

    def note_new(self, memory: Memory) -> Token:
        self.made.add(memory)
        return self.token

    def note_read(self, memory: Memory) -> None:
        self.read.add(weakref.ref(memory))

    def note_write(self, memory: Memory) -> None:
        self.written.add(memory)

    def note_origin_read(self, tensor: Tensor) -> None:
        if tensor._recording is not self.token:
            self.required.setdefault(id(tensor), (weakref.ref(tensor), tensor._own_origin is not None))

    def note_grad_read(self, tensor: Tensor) -> None:
        if tensor not in self.grads_before and tensor._recording is not self.token:
            self.grads_read.setdefault(tensor, tensor._grad)

    def note_grad_set(self, tensor: Tensor) -> None:
        if tensor._recording is not self.token:
            self.grads_before.setdefault(tensor, tensor._grad)

    def abandon(self) -> None:
        """None of its launches will run."""
        self.token.is_abandoned = True
        for tensor, grad in self.grads_before.items():
            tensor._grad = grad

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self.graph.paused(), Setting("recording", None):
            yield


def unrecorded() -> AbstractContextManager[None]:
    """A block that runs now and once, even under `T.jit`: for making state that later steps update in place."""
    return nullcontext() if modes.recording is None else modes.recording.paused()


def watch(holder: object) -> None:
    """Under `T.jit`: the step is recorded again when an attribute of `holder` is no longer what it is now.

    So it is for the modules within a module, which the step may use without calling them.
    """
    if modes.recording is not None and id(vars(holder)) not in modes.recording.attributes:
        modes.recording.attributes[id(vars(holder))] = vars(holder), dict(vars(holder))
        if isinstance(holder, T.nn.Module):
            for name, value in vars(holder).items():
                items = items_of(value) if isinstance(value, list | dict) else ()
                if any(isinstance(item, T.nn.Module | T.Tensor) for item in items):
                    modes.recording.collections.append((name, value, items))
            for child in holder.children():
                watch(child)


def items_of(container: Sequence[Any] | dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(container.values() if isinstance(container, dict) else container)


def refuse_under_jit(action: str, way_out: str) -> None:
    if modes.recording is not None:
        raise kp.CaptureError(f"T.jit cannot record {action}, since a replay runs no Python; {way_out}")
