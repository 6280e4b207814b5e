"""The variables of one inlined call, and the lookup of names that lie outside it."""

from __future__ import annotations

import ast
import builtins
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Signature
from types import FunctionType
from typing import Any

from kernelpy.errors import CompileError, Location
from kernelpy.lang.history import CopyNeeded
from kernelpy.lang.source import Source, assigned_names
from kernelpy.lang.tracer import current


@dataclass(frozen=True)
class Unreadable:
    """Stands for a variable that it would be an error to read. `problem` follows the variable's name."""

    problem: str
    hint: str
    copies: Mapping[Hashable, str] | None = (
        None  # the expressions on arrays that would make it readable, if they were kept
    )


class Stale(Unreadable):
    """It held a vector that may have been changed under another name."""


ORIGINS = itertools.count(1)  # numbers the vectors and the frames, in the order in which they are made
UNASSIGNED = Unreadable("may be unassigned here", "Give it a value on every path, before the `if` or the loop.")


@dataclass(frozen=True, eq=False)
class Closure:
    """A function that the kernel itself defines."""

    _DESCRIPTION = "a function"

    source: Source
    signature: Signature
    enclosing: Frame


@dataclass(eq=False)
class Frame:
    source: Source
    function: FunctionType  # supplies the globals and the closure cells
    variables: dict[str, Any]
    enclosing: Frame | None = None  # of the kernel code that defined this function
    caller: Frame | None = None
    call_site: Location | None = None
    is_library: bool = field(init=False)
    first_origin: int = 0  # older vectors were made by something else
    changes: list[frozenset[int]] = field(default_factory=list)  # the origins of each vector that it has changed

    def __post_init__(self) -> None:
        self.is_library = str(self.function.__module__).startswith("kernelpy.")

    def declare_locals(self) -> None:
        """As in Python, a name that is assigned anywhere in the function is local everywhere in it."""
        body, self.first_origin = self.source.node.body, next(ORIGINS)
        for part in body if isinstance(body, list) else [body]:
            for name in assigned_names(part):
                self.variables.setdefault(name, UNASSIGNED)

    def identity(self) -> tuple[object, ...]:
        """Identifies the function, to detect recursion. Two closures may share their text and still call each other."""
        return self.source.node, self.function, self.enclosing

    def locate(self, node: ast.stmt | ast.expr) -> Location:
        if self.is_library and self.call_site is not None:
            return self.call_site
        return self.source.locate(node, self.call_site)

    def snapshot(self, names: Sequence[str]) -> dict[str, Any]:
        current().budget.spend_on_items(len(names))
        return {name: self.variables.get(name, UNASSIGNED) for name in names}

    def observe(self, read: Callable[..., Any], *args: Any) -> Any:
        """Reads something outside the kernel. What our own library reads never changes."""
        return read(*args) if self.is_library else current().guards.observe(read, *args)

    def lookup(self, name: str) -> Any:
        frame: Frame | None = self
        while frame is not None:
            if name in frame.variables:
                return readable(frame.variables[name], name)
            frame = frame.enclosing
        return self._lookup_outside(name)

    def _lookup_outside(self, name: str) -> Any:
        free = self.function.__code__.co_freevars
        namespace = self.function.__globals__
        if name in free and self.function.__closure__:
            return self.observe(getattr, self.function.__closure__[free.index(name)], "cell_contents")
        if name in namespace:
            return self.observe(operator.getitem, namespace, name)
        if not hasattr(builtins, name):
            raise CompileError(f"{name} is not defined", "Assign it, import it, or pass it as an argument.")
        self.observe(operator.contains, namespace, name)
        return getattr(builtins, name)


def readable(value: Any, subject: str) -> Any:
    if isinstance(value, Unreadable):
        if value.copies:
            raise CopyNeeded(dict(value.copies))
        raise CompileError(f"{subject} {value.problem}", value.hint)
    return value
