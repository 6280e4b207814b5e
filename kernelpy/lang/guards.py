"""Records what translation read from the world outside the kernel, so that a launch can read it again."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from kernelpy.ir.types import DType
from kernelpy.lang.components import boxes_in

_VALUES = (int, str, bytes, range, type(None), DType, np.dtype, enum.Enum, frozenset)
_NUMBERS = (float, complex, np.generic)


class _Identity:
    """Compares and hashes any object by identity, and keeps it alive."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def constant_key(value: object) -> Hashable:
    """Equal for constants that compile alike. Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0."""
    kind: Any = type(value)
    if isinstance(value, _NUMBERS):
        return kind, repr(value)
    if isinstance(value, (*_VALUES, MethodType, BuiltinFunctionType)):
        return kind, value
    if isinstance(value, tuple):
        return kind, *map(constant_key, value)
    return _Identity(value)


def _is_immutable(value: object) -> bool:
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else isinstance(value, _VALUES + _NUMBERS)


class Guard(NamedTuple):
    """The compiled kernel is right for as long as `read(*args)` gives `expected`."""

    read: Callable[..., Any]
    args: tuple[Any, ...]
    expected: Any

    def holds(self) -> bool:
        try:
            value = self.read(*self.args)
        except Exception:  # translating again will report it, with its line
            return False
        return value is self.expected or constant_key(value) == constant_key(self.expected)


class Guards:
    def __init__(self) -> None:
        self._guards: dict[Hashable, Guard] = {}

    def observe(self, read: Callable[..., Any], *args: Any) -> Any:
        """Returns `read(*args)`, and guards it unless it can never change."""
        value = read(*args)
        if not _is_immutable(args):
            self._guards.setdefault((read, constant_key(args)), Guard(read, args, value))
        for box in boxes_in(value):  # a vector can change in place
            self._guards.setdefault(id(box), Guard(getattr, (box, "held"), box.held))
        return value

    def recorded(self) -> tuple[Guard, ...]:
        return tuple(self._guards.values())
