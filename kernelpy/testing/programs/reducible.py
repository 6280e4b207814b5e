"""Source text in which parts are marked as optional, so that a program can shrink and stay well formed.

`«replacement¦part»` marks a part, and gives simpler text for it: `y = «0¦a * b»` can shrink to `y = 0`. Marks nest.
"""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelpy.testing.programs.program import Program

_OPENING = re.compile("«([^¦]*)¦")
_MARK = re.compile(f"{_OPENING.pattern}|»")
_NAME = re.compile(r"\w+")
_DEFINITION = re.compile(r"^ +(\w+) = .*\n|^def (?!generated)(\w+).*\n(?: .*\n)+\n", re.MULTILINE)


def optional(text: str, replacement: str = "pass") -> str:
    return f"«{replacement}¦{text}»"


def lines(*statements: str) -> str:
    return "\n".join(statements)


def suite(header: str, *statements: str) -> str:
    return f"{header}:\n{textwrap.indent(lines(*statements), '    ')}"


class Part(NamedTuple):
    start: int
    stop: int
    replacement: str


@dataclass(frozen=True)
class ReducibleProgram:
    """A program with marks in its source, and `...` for its parameters."""

    marked: Program

    def program(self) -> Program:
        source = _without_unused_definitions(_MARK.sub("", self.marked.source))
        names = set(_NAME.findall(source))
        # Numbers stay even if unused, since they decide the default float.
        unused = self.marked.arrays.keys() - names
        arguments = {name: value for name, value in self.marked.arguments.items() if name not in unused}
        return replace(self.marked, source=source.replace("...", ", ".join(arguments)), arguments=arguments)

    def parts(self) -> list[Part]:
        """In order of their starts, so each comes before those that it holds."""
        opened, parts = [], []
        for mark in _MARK.finditer(self.marked.source):
            if mark[1] is not None:
                opened.append(mark)
            else:
                opening = opened.pop()
                parts.append(Part(opening.start(), mark.end(), opening[1]))
        return sorted(parts)

    def without(self, part: Part) -> ReducibleProgram:
        return self._replacing(part, part.replacement)

    def hoisting(self, part: Part) -> Iterator[ReducibleProgram]:
        """The programs in which `part` is replaced by a part of the same kind within it. They may be ill formed."""
        source, reached = self.marked.source, part.start + 1
        for inner in self.parts():
            if reached <= inner.start < part.stop and inner.replacement == part.replacement:
                reached = inner.stop
                old, new = ("\n" + " " * _indentation(source, start) for start in (inner.start, part.start))
                yield self._replacing(part, source[inner.start : inner.stop].replace(old, new))

    def _replacing(self, part: Part, text: str) -> ReducibleProgram:
        source = self.marked.source
        return ReducibleProgram(replace(self.marked, source=source[: part.start] + text + source[part.stop :]))


def _indentation(source: str, position: int) -> int:
    line = source[source.rfind("\n", 0, position) + 1 :]
    return len(line) - len(line.lstrip(" "))


def _without_unused_definitions(source: str) -> str:
    uses = Counter(_NAME.findall(source))

    def if_used(definition: re.Match[str]) -> str:
        if uses[definition[1] or definition[2]] > 1:
            return definition[0]
        return definition[0][: definition.start(1) - definition.start()] + "pass\n" if definition[1] else ""

    shorter = _DEFINITION.sub(if_used, source)
    if shorter != source:
        return _without_unused_definitions(shorter)
    source = re.sub(r"^( +)pass\n(?=\1\S)", "", source, flags=re.MULTILINE)
    return re.sub(r"(?<!:)\n +pass$", "", source, flags=re.MULTILINE)
