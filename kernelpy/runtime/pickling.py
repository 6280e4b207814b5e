"""Pickles a kernel as its function would be pickled: by name, or under cloudpickle by value, with its source text.

An object is not told which pickler has it, but each pickler has its own rule for functions. So a kernel in `__main__`
sends two empty functions that are its attributes. `pickle` sends their names, by which the receiver finds its own
kernel; cloudpickle sends them whole, with the kernel's parts attached to one.
"""

from __future__ import annotations

import dis
import functools
import gc
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

from kernelpy.backends.device import Device
from kernelpy.errors import CompileError
from kernelpy.lang import source
from kernelpy.runtime.arrays.array import Array

Parts = tuple[Any, ...]


class Picklable(ABC):
    """A kernel, whose `__module__` and `__qualname__` are those of its function."""

    __qualname__: str

    @abstractmethod
    def _parts(self) -> Parts:
        """All that defines it. Nothing compiled is among it."""

    @abstractmethod
    def _assemble(self, parts: Parts) -> None: ...

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = self._name()
        if name and _is_sent_by_name(self.__module__):
            return name
        parts = self._parts()
        state: Any = parts, [*_texts(parts)]
        if name is None:
            return _blank, (type(self),), state
        vars(self._payload)["state"] = state
        return _found_or_blank, (type(self), self._label), self._payload

    def __setstate__(self, state: Any) -> None:
        """The parts come after the kernel, since they may refer to it."""
        if not vars(self):
            parts, texts = getattr(state, "state", state)
            for function, text in texts:
                source.receive(function, text)
            self._assemble(parts)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _name(self) -> str | None:
        """The kernel beneath `@kp.autotune` has its name through the tuned one."""
        names = self.__qualname__, f"{self.__qualname__}.kernel"
        return next((name for name in names if _member(self.__module__, name) is self), None)

    @functools.cached_property
    def _label(self) -> FunctionType:
        return self._empty_function("_label")

    @functools.cached_property
    def _payload(self) -> FunctionType:
        return self._empty_function("_payload")

    def _empty_function(self, attribute: str) -> FunctionType:
        function = FunctionType((lambda: None).__code__, {"__name__": self.__module__})
        function.__qualname__ = f"{self._name()}.{attribute}"
        return function


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _found_or_blank(kind: type, label: FunctionType) -> object:
    own = _member(label.__module__, label.__qualname__.rpartition(".")[0])
    return own if getattr(own, "__dict__", {}).get("_label") is label else _blank(kind)


def _member(module: str, name: str) -> object:
    try:
        return operator.attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        return None


def _is_sent_by_name(module: str) -> bool:
    cloudpickle = sys.modules.get("cloudpickle")
    by_value = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    is_registered = any(f"{module}.".startswith(f"{package}.") for package in by_value)
    return module != "__main__" and module in sys.modules and not is_registered


def _texts(root: object) -> Iterator[tuple[FunctionType, str]]:
    """Each function that goes by value with `root`, and the text that defines it. The receiver may lack the file."""
    pending, seen = [root], dict[int, object]()
    while pending:
        thing = pending.pop()
        if id(thing) in seen or _goes_by_itself(thing):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, FunctionType):
            with suppress(CompileError):  # it has no text, which matters only if the kernel calls it
                yield thing, sys.intern("\n".join(source.source_of(thing).lines))
            pending += [thing.__globals__.get(name) for name in _globals_read(thing.__code__)]
            pending += thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
        else:
            pending += gc.get_referents(thing)


def _goes_by_itself(thing: object) -> bool:
    if isinstance(thing, ModuleType):
        return thing.__name__ == "__main__" or _is_sent_by_name(thing.__name__)
    if isinstance(thing, FunctionType | type):
        return _is_sent_by_name(thing.__module__) and _member(thing.__module__, thing.__qualname__) is thing
    return isinstance(thing, Picklable | Array | Device)


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)
