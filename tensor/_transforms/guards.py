"""Tells whether the Python state that a recorded step read is still as it was."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container

from tensor._core.recording import Recording, items_of
from tensor._transforms.reach import UNBOUND, State


class Guards:
    def __init__(self, state: State, recording: Recording) -> None:
        self._variables = state.variables
        collections = [(name, functools.partial(items_of, x), was) for name, x, was in recording.collections]
        self._named = state.attributes + collections
        self._required = list(recording.required.values())
        self._attributes = list(recording.attributes.values())
        self._grads = list(recording.grads_read.items())
        self._memories = list(recording.read)
        self._has_side_effects = self._python_change() is not None  # which a replay would not repeat

    def can_hold(self) -> bool:
        return not self._has_side_effects and self._are_tensors_alive()

    def change(self, ignoring: Container[str] = ()) -> str | None:
        """What is no longer as it was, if anything but the attributes in `ignoring`."""
        if change := self._python_change(ignoring):
            return change
        for tensor, grad in self._grads:
            if tensor._grad is not grad:
                return "a .grad was replaced"
        return None if self._are_tensors_alive() else "a tensor that it read was replaced"

    def _python_change(self, ignoring: Container[str] = ()) -> str | None:
        for name, read, before in self._variables:
            if (now := read()) is not before and not _is_equal(now, before):
                return f"the variable {name} changed"
        for name, read, before in self._named:
            if (now := read()) is not before and not _is_equal(now, before) and name not in ignoring:
                return f"the attribute {name} changed"
        for attributes, earlier in self._attributes:
            if len(attributes) != len(earlier) or not all(map(operator.is_, attributes.values(), earlier.values())):
                for name in attributes.keys() | earlier.keys():
                    now, before = attributes.get(name, UNBOUND), earlier.get(name, UNBOUND)
                    if name not in ignoring and not _is_equal(now, before):
                        return f"the attribute {name} changed"
        for reference, was_required in self._required:
            if (tensor := reference()) is not None and tensor.requires_grad is not was_required:
                return "the requires_grad of a tensor changed"
        return None

    def _are_tensors_alive(self) -> bool:
        return all(map(operator.call, self._memories))


def _is_equal(a: object, b: object) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_equal, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))
