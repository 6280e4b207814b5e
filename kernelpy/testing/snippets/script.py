"""One namespace of a snippet: gives each value a name, and writes what defines it."""

from __future__ import annotations

import ast
import builtins
import enum
import functools
import itertools
import keyword
import re
from collections import deque, namedtuple
from collections.abc import Set
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

import kernelpy
from kernelpy.lang.vectors import Compound
from kernelpy.runtime.arrays.array import ArrayAnnotation
from kernelpy.runtime.kernel import Kernel
from kernelpy.testing.snippets import functions
from kernelpy.testing.snippets.arrays import is_writable, write_arrays
from kernelpy.testing.snippets.imports import import_statement, is_installed
from kernelpy.testing.snippets.literals import literal

_BEHAVIOUR = {"__call__", "__getitem__", "__iter__", "__bool__", "__len__", "__float__", "__index__", "__add__"}


class Script:
    """The compiler reads source text, which a pasted function may lack. So the script of a snippet holds a second,
    `compiled`, in a string for `kernel_from_source`; and that one defines the `main` kernel."""

    def __init__(self, *, compiled: Script | None = None, main: Kernel | None = None) -> None:
        self.imports: list[str] = []
        self.statements: list[str] = []
        self._constants: list[str] = []
        self._compiled, self._main = compiled, main
        self._values: dict[str, Any] = {**vars(builtins), "np": np, "kp": kernelpy}
        self._defined: dict[int, str] = {}
        self._pending: deque[str] = deque()  # names that function bodies mention, which can be bound at any time
        self._missing: list[str] = []
        self._attributes: set[str] = set()  # all that function bodies mention
        self._namespaces: dict[str, set[str]] = {}  # the attributes that each has so far
        if compiled is not None and compiled._main is not None:
            self._kernel = self._claim(compiled.name(compiled._main, compiled._main.__name__), compiled._main)

    def reserve(self, hint: str) -> str:
        """A name for the caller to define."""
        return self._claim(hint, object())

    def expression(self, value: Any, hint: str) -> str:
        with suppress(Exception):  # such as a list that holds itself
            if text := self._inline(value, hint):
                return text
        return self.name(value, hint)

    def for_compiler(self, value: Any, hint: str) -> str:
        """An expression for a value whose functions the compiler can read."""
        assert self._compiled is not None
        if value is self._compiled._main:
            return self._kernel
        if _is_sourceless(value):
            return self.expression(value, hint)
        return f"{self._kernel}.python_function.__globals__[{self._compiled.name(value, hint)!r}]"

    def name(self, value: Any, hint: str) -> str:
        if id(value) not in self._defined:
            own = getattr(value, "__name__", None) if isinstance(value, FunctionType | type) else None
            self._define(self._claim(own if own and own.isidentifier() else hint, value))
        return self._defined[id(value)]

    def text(self) -> str:
        self._finish()
        rebuild = self._rebuild(self._compiled) if self._compiled else ""
        notes = [
            f"# Define {name} first: this {type(self._values[name]).__name__} could not be written out."
            for name in self._missing
            if self._compiled
        ]
        sections = [self.imports, notes, [rebuild], self._constants, self.statements]
        text = "\n\n".join(filter(None, map("\n".join, sections)))
        return re.sub(r"\n{3,}", "\n\n", text).lstrip("\n")

    def _rebuild(self, compiled: Script) -> str:
        text = compiled.text().strip("\n")
        outer = {name: self._claim(name, compiled._values[name]) for name in compiled._missing}
        self._missing += [name for name in outer.values() if name not in self._missing]
        if self._kernel in self._missing:
            return ""
        quoted = repr(text) if '"""' in text else "r" * ("\\" in text) + f'"""\n{text}\n"""'
        namespace = f", dict({', '.join(map('='.join, outer.items()))})" * bool(outer)
        return f"{self._kernel} = kp.kernel_from_source({quoted}{namespace})"

    def _claim(self, hint: str, value: object, avoid: Set[str] = frozenset()) -> str:
        """The first name like `hint` that is free, or that stands for `value` already."""
        stem = hint if hint.isidentifier() and not keyword.iskeyword(hint) else "function"
        candidates = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        return next(name for name in candidates if name not in avoid and self._values.setdefault(name, value) is value)

    def _inline(self, value: Any, hint: str) -> str | None:
        def items(values: Any) -> list[str]:
            return [self._inline(item, hint) or self.name(item, f"{hint}_item") for item in values]

        def call(function: Any, *args: Any, **keywords: Any) -> str:
            named = (f"{name}={self.expression(item, name)}" for name, item in keywords.items())
            return f"{self.expression(function, function.__name__)}({', '.join([*items(args), *named])})"

        match value:
            case tuple() if hasattr(value, "_fields"):
                return f"{call(namedtuple, type(value).__name__, value._fields)}({', '.join(items(value))})"
            case Compound():
                return call(type(value), *value.flat)
            case tuple():
                return f"({', '.join(items(value))}{',' * (len(value) == 1)})"
            case list():
                return f"[{', '.join(items(value))}]"
            case set() | frozenset():
                return call(type(value), list(value))
            case dict():
                return "{" + ", ".join(map("{}: {}".format, items(value), items(value.values()))) + "}"
            case functools.partial():
                return call(functools.partial, value.func, *value.args, **value.keywords)
            case MethodType():
                return call(functools.partial, value.__func__, value.__self__)
            case BuiltinMethodType() if isinstance(value.__self__, np.ufunc):
                return f"{self.expression(value.__self__, hint)}.{value.__name__}"
            case enum.Enum():
                return f"{self.expression(type(value), hint)}({self.expression(value.value, hint)})"
            case ArrayAnnotation(dtype, ndim):
                return "kp.Array" + f"[{literal(dtype)}{f', {ndim}' * (ndim is not None)}]" * (dtype is not None)
            case Kernel() if self._compiled:
                return self.for_compiler(value, hint)
        return literal(value)

    def _define(self, name: str) -> None:
        value = self._values[name]
        first = self._defined.setdefault(id(value), name)
        with suppress(Exception):  # the report matters more than one value in its snippet
            if constant := literal(value):
                return self._constants.append(f"{name} = {constant}")
            if first != name:
                return self.statements.append(f"{name} = {first}")
            if self._write(name, value):
                return None
        with suppress(Exception):
            if statement := import_statement(value, name, installed_only=False):
                return self.imports.append(statement)
        self._missing.append(name)

    def _write(self, name: str, value: Any) -> bool:
        if text := self._inline(value, name):
            self.statements.append(f"{name} = {text}")
        elif isinstance(value, Kernel):
            self._write_kernel(name, value)
        elif statement := import_statement(value, name, installed_only=True):
            self.imports.append(statement)
        elif is_writable(value):
            self.statements += list(write_arrays({name: value}, self))
        elif isinstance(value, FunctionType):
            self._add_function(self._definition(name, value))
        elif _is_record(value):
            self.statements.append(f"{name} = {self.expression(SimpleNamespace, 'SimpleNamespace')}()")
            self._namespaces[name] = set()
        else:
            return False
        return True

    def _write_kernel(self, name: str, kernel: Kernel) -> None:
        given = {"workgroup": kernel._workgroup, **kernel._options}
        usual = {"workgroup": None, "checked": True, "fast_math": False}
        options = ", ".join(f"{option}={value!r}" for option, value in given.items() if value != usual.get(option))
        decorator = ("kp.raw_kernel" if kernel._is_raw else "kp.kernel") + f"({options})" * bool(options)
        # kernel_from_source returns the last `def` that is a kernel, so only the main one is decorated.
        node = self._definition(name if kernel is self._main else self.reserve(name), kernel.python_function)
        parameters = [*node.args.posonlyargs, *node.args.args, node.args.vararg, *node.args.kwonlyargs]
        for parameter, (_, annotation) in zip(filter(None, parameters), kernel._parameters.declared, strict=True):
            if annotation is not None:
                parameter.annotation = ast.Name(self.expression(annotation, parameter.arg))
        node.decorator_list = [ast.Name(decorator)] if kernel is self._main else []
        self._add_function(node)
        if kernel is not self._main:
            self.statements.append(f"{name} = {decorator}({node.name})")

    def _definition(self, name: str, function: FunctionType) -> ast.FunctionDef:
        node = functions.definition(function, name)
        used, renamed = functions.identifiers(node), {}
        for old, value in functions.captured(node, function).items():
            claimed = len(self._values)
            renamed[old] = self._claim(old, value, avoid=used - {old})
            if len(self._values) > claimed:
                self._pending.append(renamed[old])
        functions.rename(node, renamed)
        functions.set_defaults(node, function, self.expression)
        self._attributes |= {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
        return node

    def _add_function(self, node: ast.FunctionDef) -> None:
        lines = filter(None, ast.unparse(node).split("\n"))  # in the REPL, a blank line ends a function
        self.statements += ["", *lines, ""]

    def _finish(self) -> None:
        """Defines what the functions mention, which may be more functions."""
        while self._pending or any(has != self._attributes for has in self._namespaces.values()):
            if self._pending and (name := self._pending.popleft()) != self._defined.get(id(self._values[name])):
                self._define(name)
            for name, has in list(self._namespaces.items()):
                for attribute in sorted(self._attributes - has):
                    has.add(attribute)
                    with suppress(Exception):  # most are attributes of something else
                        member = self.expression(getattr(self._values[name], attribute), attribute)
                        self.statements.append(f"{name}.{attribute} = {member}")


def _is_sourceless(value: Any) -> bool:
    """Whether the compiler needs no text from the snippet to use this value."""
    if isinstance(value, tuple):
        return all(map(_is_sourceless, value))
    with suppress(Exception):
        return bool(literal(value) or import_statement(value, "", installed_only=True))
    return False


def _is_record(value: object) -> bool:
    """Whether attributes are all there is to it, so that a namespace can stand in for it."""
    if isinstance(value, ModuleType | SimpleNamespace):
        return True
    kind = type(value)
    if kind is object or _BEHAVIOUR & set(dir(kind)):
        return False
    return not any(is_installed(base.__module__) for base in kind.__mro__[:-1])
