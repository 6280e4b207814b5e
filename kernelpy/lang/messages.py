"""Text with run-time numbers in it, for `print` and `assert`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Message, Value
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.costly_calls import check_format
from kernelpy.lang.records import Records
from kernelpy.lang.scalars import Scalar
from kernelpy.lang.structs import is_struct
from kernelpy.lang.tracer import current
from kernelpy.lang.vectors import Compound


@dataclass(frozen=True, eq=False)
class Text:
    """A `str.format` template, and the values for its holes."""

    _DESCRIPTION = "a formatted string"

    template: str = ""
    values: tuple[Value, ...] = ()


def join(parts: list[Text], separator: str = "") -> Text:
    length = sum(len(part.template) + len(separator) for part in parts)
    limits.ITEMS.check(length)
    limits.MESSAGE_VALUES.check(sum(len(part.values) for part in parts))
    current().budget.spend_on_items(length)
    template = _escape(separator).join(part.template for part in parts)
    return Text(template, tuple(value for part in parts for value in part.values))


def text_of(thing: Any, spec: str = "") -> Text:
    if isinstance(thing, Text):
        return thing
    check_format(spec)
    if isinstance(thing, Scalar) and thing.dtype.is_complex:
        return _complex_text(thing, spec)
    if isinstance(thing, Scalar):
        if "{" in spec or "}" in spec:  # it would end the hole in the template
            raise CompileError("a run-time number cannot be padded with braces", "Pad it with another character.")
        format(thing.dtype(0).item(), spec)  # a bad spec is better refused now than when it prints
        return Text(f"{{:{spec}}}" if spec else "{}", (thing.value,))
    if isinstance(thing, Records):
        raise CompileError(f"a kernel cannot print {thing._DESCRIPTION}", thing._HINT)
    if isinstance(thing, Compound):
        return _called(type(thing).__name__, [text_of(item, spec) for item in thing])
    if isinstance(thing, tuple):
        items = [text_of(repr(item) if isinstance(item, str) else item) for item in thing]
        if is_struct(type(thing)):
            fields = zip(thing._fields, items, strict=True)  # type: ignore[attr-defined]
            return _called(type(thing).__name__, [join([Text(f"{name}="), item]) for name, item in fields])
        return join([Text("("), join(items, ", "), Text(",)" if len(thing) == 1 else ")")])
    if isinstance(thing, ArrayView):
        raise CompileError("a kernel cannot print a whole array", thing._HINT)
    return Text(_escape(current().guards.observe(format, thing, spec)))


def _complex_text(z: Scalar, spec: str) -> Text:
    """As in Python, the precision and the notation apply to each part, and without them there are brackets."""
    if not (given := re.fullmatch(r"[-+ ]?(z?#?[,_]?(\.\d+)?[eEfFgG]?)", spec)):
        raise CompileError(f"a complex number cannot have the format {spec!r}", "Pad its .real and .imag instead.")
    text = join([text_of(z.real, spec), text_of(z.imag, f"+{given[1]}"), Text("j")])
    return text if spec else _called("", [text])


def _called(name: str, arguments: list[Text]) -> Text:
    return join([Text(f"{_escape(name)}("), join(arguments, ", "), Text(")")])


def print_(*things: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    text = join([join([text_of(thing) for thing in things], sep), text_of(end)])
    current().emit(ops.REPORT, *text.values, target=Message(text.template))


def _escape(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
